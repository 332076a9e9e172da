"""`jaxgpt branch`: cooldown, context and rollback."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from jaxgpt.checkpoint.format import SavedCheckpoint, checkpoint_folders, find_checkpoint
from jaxgpt.errors import UserError
from jaxgpt.optim.batch_sizes import parse_count
from jaxgpt.util.paths import expand_home, local_path

if TYPE_CHECKING:
    from jaxgpt.config import Config

_MOVES = {
    "cooldown": "let the rate fall from where it stands, and end there",
    "context": "go on at another sequence length, with the optimizer's state and the tokens in a step",
    "rollback": "go back to before a spike, and step over its samples",
}
# What a job reads of its config before the processes have joined.
_EARLY_KEYS = ("compiler.", "train.exit_after_minutes", "train.stall_timeout_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    moves = parser.add_subparsers(dest="move", required=True, metavar=f"{{{','.join(_MOVES)}}}")
    for name, summary in _MOVES.items():
        epilog = "Any --config.KEY=VALUE of `jaxgpt train` goes over the parent's settings."
        move = moves.add_parser(name, help=summary, description=summary, epilog=epilog)
        move.set_defaults(config=None, steps=None, tokens=None, seq_length=None, spike=None)
        move.add_argument("parent", type=expand_home, help="a workdir, or one checkpoint of it. It is only read")
        move.add_argument("--workdir", required=True, metavar="DIR", help="the branch's; the same command resumes it")
        if name == "rollback":
            move.add_argument(
                "--spike", required=True, type=_steps, metavar="STEP[-STEP]", help="the steps to leave out"
            )
            continue
        if name == "context":
            move.add_argument("--seq-length", required=True, type=_count, metavar="N")
        length = move.add_mutually_exclusive_group(required=name == "cooldown")
        length.add_argument("--steps", type=_count, metavar="N", help="how far to go from the checkpoint")
        length.add_argument("--tokens", type=_count, metavar="N", help="the same in tokens, such as 50B")


def run(args: argparse.Namespace) -> int:
    from jaxgpt.run import run_job
    from jaxgpt.run.settings import config_for, settings_of, with_skips

    workdir, flags = local_path(args.workdir, "--workdir"), args.config_flags
    if taken := sorted(flags.keys() & {"checkpoint.init_from", "checkpoint.resume_from"}):
        raise UserError(f"A branch begins from {args.parent}, so {taken[0]} can't apply. Leave it out.")
    given = {name: vars(args)[name] for name in ("steps", "tokens", "seq_length", "spike") if vars(args)[name]}
    move = " ".join([args.move, *(f"--{name.replace('_', '-')}={value}" for name, value in given.items())])
    if own := checkpoint_folders(workdir):
        _require_same_branch(workdir, own, args.parent, move)
        if args.spike and "train.skip_samples" in flags:  # they must not replace those that the rollback has added
            stored = config_for(workdir, workdir, {}).train.skip_samples
            flags = flags | {"train.skip_samples": with_skips(stored, flags["train.skip_samples"])}
        return run_job(config_for(workdir, workdir, flags), workdir)
    early = settings_of(_parent(args)).override({key: flags[key] for key in flags if key.startswith(_EARLY_KEYS)})
    return run_job(early, workdir, for_devices=lambda _: _config(args), move=move)


def _config(args: argparse.Namespace) -> "Config":
    from jaxgpt.run import branch
    from jaxgpt.run.rollback import roll_back

    if args.move == "rollback":
        steps = list(map(int, args.spike.split("-")))
        return roll_back(args.parent, steps[0], steps[-1], args.config_flags)
    length = branch.Length(args.steps, args.tokens)
    if args.move == "cooldown":
        return branch.cool_down(_parent(args), length, args.config_flags)
    return branch.new_context(
        _parent(args), args.seq_length, length if args.steps or args.tokens else None, args.config_flags
    )


def _parent(args: argparse.Namespace) -> SavedCheckpoint:
    if (saved := find_checkpoint(args.parent)) is None:
        raise UserError(
            f"{args.parent} is neither a workdir nor a checkpoint. To start from a model with no optimizer's state, "
            "give it to `jaxgpt train` as checkpoint.init_from."
        )
    return saved


def _require_same_branch(workdir: Path, checkpoints: list[Path], parent: Path, move: str) -> None:
    from jaxgpt.run.settings import latest_start

    record = latest_start(workdir)[0].get("run", {}).get("parent", {})
    runs = [Path(record.get("workdir", workdir)), (workdir / record.get("relative", "")).resolve()]
    places = [*runs, *(run / "checkpoints" / str(record.get("step")) for run in runs)]
    if record.get("move") != move or parent.resolve() not in places:
        made = (
            f" It was made by `{record['move']}` from step {record['step']} of {runs[0]}." if "move" in record else ""
        )
        raise UserError(
            f"{workdir} already holds another run, saved at step {checkpoints[0].name}.{made} Give a new --workdir, "
            f"or go on with that one by `jaxgpt train --workdir={workdir}`."
        )


def _count(text: str) -> int:
    if (count := parse_count(text)) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number above 0, such as 2000 or 1.5B, not {text!r}")
    return count


def _steps(text: str) -> str:
    match = re.fullmatch(r"([1-9][0-9]{0,17})(?:-([0-9]{1,18}))?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise argparse.ArgumentTypeError(f"it must be a step from 1, or a range such as 1200-1210, not {text!r}")
    return text
