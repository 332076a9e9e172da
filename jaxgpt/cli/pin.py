"""`jaxgpt pin`."""

import argparse
import json
from pathlib import Path

from jaxgpt.checkpoint.format import SavedCheckpoint, checkpoint_folders, find_checkpoint
from jaxgpt.checkpoint.pins import is_pinned, pin, unpin
from jaxgpt.errors import UserError
from jaxgpt.util.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="CHECKPOINT", help="a checkpoint, or a workdir for its newest")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--remove", action="store_true", help="take the pin off, so that the run may prune it")
    action.add_argument("--list", action="store_true", help="only show a workdir's checkpoints, and which are pinned")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.list:
        folders = [folder for path in args.paths for folder in reversed(_folders(path))]
    elif args.remove:
        folders = [_pinned(path) for path in args.paths]
        for folder in folders:
            unpin(folder)
    else:
        opened = [_open(path) for path in args.paths]
        for saved in opened:
            pin(saved)
        folders = [saved.path for saved in opened]
    pinned = {str(folder): is_pinned(folder) for folder in folders}
    lines = [f"{'pinned' if state else 'not pinned':<12}{name}" for name, state in pinned.items()]
    show(json.dumps({"pinned": pinned}) if args.json else "\n".join(lines))


def _open(path: str) -> SavedCheckpoint:
    if not path or (saved := find_checkpoint(path)) is None:
        raise UserError(f"{path!r} is neither a workdir nor a checkpoint. Check the path; it may have been pruned.")
    return saved


def _folders(path: str) -> list[Path]:
    """Newest first. They are not opened, so that a damaged one can lose its pin."""
    return (checkpoint_folders(path) if path else []) or [_open(path).path]


def _pinned(path: str) -> Path:
    newest, *older = _folders(path)
    if not is_pinned(newest) and (others := [str(folder) for folder in reversed(older) if is_pinned(folder)]):
        raise UserError(f"The newest checkpoint of {path} is not pinned. Name one that is: {', '.join(others)}.")
    return newest
