"""`jaxgpt average`."""

import argparse
import json

from jaxgpt.cli.numbers import positive, whole
from jaxgpt.errors import UserError, counted
from jaxgpt.util.paths import local_path
from jaxgpt.util.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        required=True,
        nargs="+",
        action="extend",
        metavar="M",
        help="each a workdir, a checkpoint in it, a Hugging Face folder, a hub name or an average",
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--last", type=whole, metavar="N", help="a workdir stands for its newest N checkpoints, the oldest first"
    )
    parser.add_argument(
        "--weights",
        type=positive,
        nargs="+",
        action="extend",
        metavar="W",
        help="one for each model; only their ratios count (default: all alike)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from jaxgpt.checkpoint.average import average_models
    from jaxgpt.run.models import open_models

    output = local_path(args.output, "--output")
    models = open_models(args.models, args.last)
    weights = args.weights or [1.0] * len(models)
    if len(weights) != len(models):
        raise UserError(
            f"--weights has {counted(len(weights), 'number')} for {counted(len(models), 'model')}. Give one for each "
            f"of {', '.join(model.name for model in models)}."
        )
    result = average_models(models, weights, output)
    line = f"Wrote {output}: the mean of {counted(len(models), 'model')}, {result['parameters']:,} parameters."
    show(json.dumps(result) if args.json else line)
