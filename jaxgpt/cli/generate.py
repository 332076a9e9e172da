"""`jaxgpt generate`."""

import argparse
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxgpt.cli.model_arguments import add_running_model, model_from, running
from jaxgpt.errors import UserError
from jaxgpt.util.json_files import naming
from jaxgpt.util.terminal import show_text

if TYPE_CHECKING:
    from jaxgpt.checkpoint.stored_model import StoredModel
    from jaxgpt.inference.generate import Generation
    from jaxgpt.inference.sampling import Sampling
    from jaxgpt.inference.text import TextStream

_MOST_PROMPTS = 1 << 20
_MOST_CHARACTERS = 1 << 26

_Result = dict[str, Any]

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_running_model(parser)
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="give it several times for a batch")
    add("--prompt-file", metavar="FILE", help="a text file that is one prompt, or JSON Lines with one on each line")
    add("--json-key", default="text", metavar="KEY", help="the prompt's key in JSON Lines (default: text)")
    add(
        "--chat", action="store_true", help="reply to each prompt or, with none, to each line of standard input in turn"
    )
    add("--system", metavar="TEXT", help="with --chat, the system message")
    add("--max-new-tokens", type=int, default=100, metavar="N", help="(default: 100)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=int, default=0, metavar="K", help="draw from the K likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--ignore-eod", action="store_true", help="go on past the end of a document")
    add("--batch-size", type=int, metavar="N", help="prompts at once (default: 16 for each data replica)")


def run(args: argparse.Namespace) -> None:
    from jaxgpt.inference.generate import check_sizes
    from jaxgpt.inference.sampling import Sampling

    check_sizes(args.max_new_tokens, args.batch_size)
    if args.system is not None and not args.chat:
        raise UserError("--system is a conversation's first message. Give --chat too.")
    if args.prepend_bos is not None and args.chat:
        raise UserError("With --chat, the template says whether there is a start token. Leave --prepend-bos out.")
    is_dialogue = args.chat and not args.prompt and args.prompt_file is None
    texts, sampling = (
        [] if is_dialogue else _prompts(args),
        Sampling(args.temperature, args.top_k, args.top_p, args.seed),
    )
    results = (_chat if args.chat else _continue)(model_from(args), texts, sampling, args)
    if args.json:
        print(json.dumps({"results": results}))


def _continue(model: "StoredModel", texts: list[str], sampling: "Sampling", args: argparse.Namespace) -> list[_Result]:
    from jaxgpt.inference.generate import Generation
    from jaxgpt.inference.text import TextStream, as_prompt, encode

    tokenizer, stop_tokens = model.prompt_tokenizer, () if args.ignore_eod else model.stop_tokens
    prompts = [as_prompt(tokenizer, encode(tokenizer, text), model.start_tokens) for text in texts]
    with running(model, args, "--batch-size") as network:
        generation = Generation(network, prompts, args.max_new_tokens, sampling, stop_tokens, args.batch_size)
        return _follow(generation, texts, [TextStream(tokenizer, prompt) for prompt in prompts], args)


def _chat(model: "StoredModel", texts: list[str], sampling: "Sampling", args: argparse.Namespace) -> list[_Result]:
    """A reply to each text on its own or, if there are none, to each line of standard input in one conversation."""
    from jaxgpt.data.chat.template import ChatTemplate
    from jaxgpt.inference.generate import Generation
    from jaxgpt.inference.text import TextStream

    template = ChatTemplate(model.tokenizer, model.name)
    stop_tokens = () if args.ignore_eod else (*model.stop_tokens, *template.end_tokens)
    history = [] if args.system is None else [{"role": "system", "content": args.system}]

    def ask(text: str) -> list[int]:
        with naming(f"The conversation that ends with {text[:40]!a}"):
            return template.prompt([*history, {"role": "user", "content": text}], {})

    def reply(texts: list[str], prompts: list[list[int]]) -> list[_Result]:
        generation = Generation(network, prompts, args.max_new_tokens, sampling, stop_tokens, args.batch_size)
        results = _follow(generation, texts, [TextStream(model.tokenizer, []) for _ in texts], args)
        if stop_tokens and not all(result["ended"] for result in results):
            logger.warning("A reply was cut short at --max-new-tokens=%d.", args.max_new_tokens)
        return results

    prompts, results = list(map(ask, texts)), []
    with running(model, args, "--batch-size") as network:
        if texts:
            return reply(texts, prompts)
        for text in _typed_lines():
            results += reply([text], [ask(text)])
            history += [{"role": "user", "content": text}, {"role": "assistant", "content": results[-1]["text"]}]
    return results


def _typed_lines() -> Iterator[str]:
    """Each as soon as it ends, so that a person or a program can wait for the reply. Blank ones are passed over."""
    if sys.stdin.isatty():
        logger.info("Type a message on each line. Ctrl-D ends the conversation.")
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline(_MOST_CHARACTERS)):
            return
        if (text := line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")).strip():
            yield text


def _follow(
    generation: "Generation", texts: list[str], streams: list["TextStream"], args: argparse.Namespace
) -> list[_Result]:
    """Prints the text as it is made: after its prompt, unless it is a reply."""
    printer = _Printer([""] * len(texts) if args.chat else texts, quiet=args.json)
    for number, token in generation:
        streams[number].add(token)
        while printer.number in generation.finished:
            printer.end(streams[printer.number].flush())
        printer.show(streams[printer.number].text)
    for stream in streams[printer.number :]:
        printer.end(stream.flush())
    return [
        {"prompt": text, "text": s.text, "tokens": s.tokens, "ended": len(s.tokens) < args.max_new_tokens}
        for text, s in zip(texts, streams, strict=True)
    ]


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
