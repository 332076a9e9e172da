"""`jaxgpt generate`."""

import argparse
import json
from collections.abc import Sequence

from jaxgpt.cli.model_arguments import add_running_model, model_from, running
from jaxgpt.errors import UserError
from jaxgpt.util.terminal import show_text

_MOST_PROMPTS = 1 << 20
_MOST_CHARACTERS = 1 << 26


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_running_model(parser)
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="give it several times for a batch")
    add("--prompt-file", metavar="FILE", help="a text file that is one prompt, or JSON Lines with one on each line")
    add("--json-key", default="text", metavar="KEY", help="the prompt's key in JSON Lines (default: text)")
    add("--max-new-tokens", type=int, default=100, metavar="N", help="(default: 100)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=int, default=0, metavar="K", help="draw from the K likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--ignore-eod", action="store_true", help="go on past the end of a document")
    add("--batch-size", type=int, metavar="N", help="prompts at once (default: 16 for each data replica)")


def run(args: argparse.Namespace) -> None:
    from jaxgpt.inference.generate import Generation, check_sizes
    from jaxgpt.inference.sampling import Sampling
    from jaxgpt.inference.text import TextStream, as_prompt, encode

    check_sizes(args.max_new_tokens, args.batch_size)
    texts, sampling = _prompts(args), Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    model = model_from(args)
    tokenizer, stop_tokens = model.prompt_tokenizer, () if args.ignore_eod else model.stop_tokens
    prompts = [as_prompt(tokenizer, encode(tokenizer, text), model.start_tokens) for text in texts]
    streams, printer = [TextStream(tokenizer, prompt) for prompt in prompts], _Printer(texts, quiet=args.json)
    with running(model, args, "--batch-size") as network:
        generation = Generation(network, prompts, args.max_new_tokens, sampling, stop_tokens, args.batch_size)
        for number, token in generation:
            streams[number].add(token)
            while printer.number in generation.finished:
                printer.end(streams[printer.number].flush())
            printer.show(streams[printer.number].text)
    for stream in streams[printer.number :]:
        printer.end(stream.flush())
    if args.json:
        results = [
            {"prompt": text, "text": s.text, "tokens": s.tokens, "ended": len(s.tokens) < args.max_new_tokens}
            for text, s in zip(texts, streams, strict=True)
        ]
        print(json.dumps({"results": results}))


def _prompts(args: argparse.Namespace) -> list[str]:
    from jaxgpt.data.documents import DocumentReader, expand

    files = [] if args.prompt_file is None else expand([args.prompt_file])
    documents = (document for file in files for document in DocumentReader([args.json_key]).read(file))
    texts, characters = list(args.prompt), 0
    for document in documents:
        blocks = []
        for block in document.blocks:
            blocks.append(block)
            characters += len(block)
            if characters > _MOST_CHARACTERS:
                break
        texts.append("".join(blocks))
        if characters > _MOST_CHARACTERS or len(texts) > _MOST_PROMPTS:
            raise UserError(
                f"{args.prompt_file} has over {_MOST_PROMPTS:,} prompts or {_MOST_CHARACTERS:,} characters. "
                "Give it in parts."
            )
    if not texts:
        raise UserError('There is no prompt. Give --prompt TEXT or --prompt-file FILE; --prompt "" starts a document.')
    return texts


class _Printer:
    """Prints each prompt and its continuation in the order given, as far as they are known."""

    def __init__(self, prompts: Sequence[str], quiet: bool) -> None:
        self._prompts, self._quiet = prompts, quiet
        self.number = self._shown = 0

    def show(self, continuation: str) -> None:
        text = self._prompts[self.number] + continuation
        self._write(text[self._shown :])
        self._shown = len(text)

    def end(self, continuation: str) -> None:
        self.show(continuation)
        self.number, self._shown = self.number + 1, 0
        self._write("\n" if self.number == len(self._prompts) else "\n\n-----\n\n")

    def _write(self, text: str) -> None:
        if text and not self._quiet:
            show_text(text, end="")
