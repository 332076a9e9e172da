"""`jaxgpt train`."""

import argparse
from pathlib import Path

from jaxgpt.cli.arguments import add_config_arguments, config_from
from jaxgpt.errors import UserError
from jaxgpt.util.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="the run's folder; a run in it is resumed, with its own config if none is given (default: runs/PRESET)",
    )
    parser.add_argument(
        "--check-loss", action="store_true", help="compare a few steps of the layout with one device, and stop"
    )


def run(args: argparse.Namespace) -> int:
    from jaxgpt.run import run_job
    from jaxgpt.run.settings import config_for, run_named_by

    if args.workdir is not None:
        workdir = local_path(args.workdir, "--workdir")
        default = workdir if run_named_by(workdir) and not args.config_flags else "tiny"
        config = config_for(workdir, args.config or default, args.config_flags)
    elif args.config and (earlier := run_named_by(args.config)) and not args.check_loss:
        raise UserError(f"Add --workdir={earlier} to resume that run, or another folder for a new run like it.")
    else:
        config = config_from(args)
        workdir = Path("runs", config.name)
    return run_job(config, workdir, args.check_loss)
