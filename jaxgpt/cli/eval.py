"""`jaxgpt eval`: lambada and perplexity."""

import argparse
import json
from typing import Any

from jaxgpt.cli.model_arguments import add_running_model, model_from, running
from jaxgpt.errors import UserError
from jaxgpt.util.progress import show_progress
from jaxgpt.util.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tasks = parser.add_subparsers(dest="task", required=True, metavar="{lambada,perplexity}")
    lambada = tasks.add_parser("lambada", help="predict the last word of each passage")
    perplexity = tasks.add_parser("perplexity", help="the mean loss of a text's or a dataset's tokens")
    for task, data, unit in (
        (lambada, "JSON Lines, a passage on each line", "passages"),
        (perplexity, "a text file, JSON Lines, or an indexed dataset", "tokens"),
    ):
        add_running_model(task)
        task.add_argument("--data", required=True, metavar="FILE", help=data)
        task.add_argument("--json-key", default="text", metavar="KEY", help="the text's key (default: text)")
        task.add_argument("--limit", type=int, metavar="N", help=f"only the first N {unit}")
        task.add_argument("--batch-tokens", type=int, metavar="N", help="tokens that a data replica reads at once")
    lambada.add_argument(
        "--mode",
        choices=("strict", "last-token"),
        default="strict",
        type=lambda mode: mode.replace("_", "-"),
        help="whether the whole last word counts, or only its last token (default: strict)",
    )
    perplexity.add_argument("--context", type=int, metavar="N", help="tokens in a window (default: the model's)")
    perplexity.add_argument("--stride", type=int, metavar="N", help="how far the window moves (default: its length)")


def run(args: argparse.Namespace) -> None:
    from jaxgpt.inference.score import check_batch_tokens

    check_batch_tokens(args.batch_tokens)
    if args.limit is not None and args.limit < 1:
        raise UserError(f"--limit must be 1 or more, not {args.limit}.")
    if not args.data.strip("./"):
        raise UserError(f"--data must name a file, not {args.data!r}.")
    result, line = _lambada(args) if args.task == "lambada" else _perplexity(args)
    show(json.dumps(result) if args.json else line.format(**result))


def _lambada(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from jaxgpt.inference.lambada import evaluate_lambada, read_passages

    passages = read_passages(args.data, args.json_key)[: args.limit]
    model = model_from(args)
    tokenizer = model.tokenizer
    with running(model, args, "--batch-tokens") as network, show_progress(len(passages), "passages") as advance:
        modes = evaluate_lambada(network, tokenizer, passages, args.batch_tokens, advance, model.start_tokens)
    line = "LAMBADA, {mode}: {correct:,} of {total:,} correct ({accuracy:.2%}), perplexity {perplexity:.3f}"
    return {"mode": args.mode, **modes[args.mode], "modes": modes}, line


def _perplexity(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from jaxgpt.inference.perplexity import check_windows, evaluate_perplexity, open_tokens

    model = model_from(args)
    longest = model.config.max_position_embeddings
    context = longest if args.context is None else args.context
    stride = context if args.stride is None else args.stride
    with open_tokens(args.data, model.tokenizer, args.json_key) as dataset:
        tokens = min(dataset.tokens, args.limit or dataset.tokens)
        check_windows(tokens, context, stride, longest)
        with running(model, args, "--batch-tokens") as network, show_progress(tokens - 1, "tokens") as advance:
            result = evaluate_perplexity(network, dataset, tokens, context, stride, args.batch_tokens, advance)
    return (
        result,
        "perplexity {perplexity:.3f}, loss {loss:.4f} ({tokens:,} tokens, context {context}, stride {stride})",
    )
