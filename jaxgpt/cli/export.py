"""`jaxgpt export`."""

import argparse
import json

from jaxgpt.cli.model_arguments import PRECISIONS, add_model, model_from
from jaxgpt.errors import UserError
from jaxgpt.util.paths import local_path
from jaxgpt.util.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--precision", choices=PRECISIONS, help="of the written weights (default: as they are stored)")
    parser.add_argument("--shard-gb", type=float, default=4.0, metavar="G", help="GiB in a file at most (default: 4)")


def run(args: argparse.Namespace) -> None:
    from jaxgpt.compat.huggingface.write import export_model

    if not args.shard_gb > 0:
        raise UserError(f"--shard-gb must be above 0, not {args.shard_gb}.")
    output = local_path(args.output, "--output")
    result = export_model(model_from(args), output, args.precision, args.shard_gb * 2**30)
    line = "Wrote {output}: {architecture}, {parameters:,} parameters in {precision}."
    show(json.dumps(result) if args.json else line.format(**result))
