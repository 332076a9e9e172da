"""`jaxgpt inspect`."""

import argparse
import json
import math
from typing import Any

from jaxgpt.cli.model_arguments import add_layout, running
from jaxgpt.errors import UserError, counted
from jaxgpt.util.paths import expand_home
from jaxgpt.util.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, type=expand_home, metavar="DIR", help="the run")
    parser.add_argument("--step", required=True, type=int, metavar="N", help="such as a log line's loss_max_step")
    parser.add_argument("--model", metavar="M", help="what scores it (default: the nearest checkpoint before the step)")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="samples to list, worst first (default: 10)")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every sample in its order")
    parser.add_argument("--batch-tokens", type=int, metavar="N", help="tokens that a data replica scores at once")
    add_layout(parser)


def run(args: argparse.Namespace) -> None:
    from jaxgpt.run.inspection import RunSamples, checkpoint_for
    from jaxgpt.run.models import open_to_run
    from jaxgpt.run.settings import config_of_workdir

    if args.top < 1:
        raise UserError(f"--top must be at least 1, not {args.top}.")
    run = RunSamples(config_of_workdir(args.workdir), args.workdir)
    seq_length = run.of_step(args.step)[0].seq_length
    model = open_to_run(args.model or checkpoint_for(args.workdir, args.step, seq_length))
    if not run.data.tokenizer.serves_for(model.tokenizer_for_training()):
        raise UserError(f"{model.name} has another tokenizer than this run, so it can't score the run's samples.")
    with running(model, args, "--batch-tokens") as network:
        samples = run.losses(args.step, network, args.batch_tokens)
    by_source: dict[str, list[dict[str, Any]]] = {}
    for sample in samples:
        by_source.setdefault(sample["source"], []).append(sample)
    sources = [{"source": name, **_together(own)} for name, own in by_source.items()]
    result = {"step": args.step, "model": model.name, "loss": _together(samples)["loss"]}
    if args.json:
        # JSON has no NaN, and one is what a spike may be about.
        show(json.dumps(json.loads(json.dumps(result | {"sources": sources, "samples": samples}), parse_constant=str)))
        return
    show(f"Step {args.step}: {counted(len(samples), 'sample')}, loss {_shown(result)} under {model.name}.\n")
    for source in _worst(sources)[: args.top]:
        show(f"{_shown(source):>8}  {source['source']}: {counted(source['samples'], 'sample')}")
    for sample in _worst(samples)[: args.top]:
        show(f"\n{_shown(sample):>8}  sample {sample['sample']}, from {sample['source']}")
        for document in sorted(sample["documents"], key=lambda each: -_rank(each) * each["tokens"])[:3]:
            tokens = counted(document["tokens"], "token")
            show(f"{_shown(document):>12}  {document['document']} ({tokens}): {document['text'][:60]!r}")


def _together(samples: list[dict[str, Any]]) -> dict[str, Any]:
    tokens = sum(sample["tokens"] for sample in samples)
    total = sum(sample["tokens"] * (sample["loss"] or 0) for sample in samples)
    return {"samples": len(samples), "tokens": tokens, "loss": total / tokens if tokens else None}


def _rank(entry: dict[str, Any]) -> float:
    return math.inf if math.isnan(loss := entry["loss"] or 0) else loss


def _worst(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(entries, key=_rank, reverse=True)


def _shown(entry: dict[str, Any]) -> str:
    return "-" if entry["loss"] is None else f"{entry['loss']:.4f}"
