"""Long work shows a bar on a terminal, and a line now and then in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

logger = logging.getLogger(__name__)

_LOG_SECONDS = 30
_advances = 0


def advances() -> int:
    """A count that rises while any such work goes on. It tells the watchdog a long job from a stuck one."""
    return _advances


def keep_alive() -> None:
    """Raise that count, for a wait that is sure to end."""
    global _advances
    _advances += 1


@contextlib.contextmanager
def show_progress(total: float | None, unit: str) -> Iterator[Callable[[float], None]]:
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), unit, progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False)
    task, done, due = bar.add_task("", total=total), 0.0, time.monotonic() + _LOG_SECONDS

    def advance(amount: float) -> None:
        nonlocal done, due
        keep_alive()
        done = done + amount if total is None else min(done + amount, total)
        bar.update(task, completed=done)
        if not bar.live.is_started and time.monotonic() > due:
            due = time.monotonic() + _LOG_SECONDS
            logger.info("%d%s %s.", done, "" if total is None else f" of {int(total)}", unit)

    with bar if sys.stderr.isatty() else contextlib.nullcontext():
        yield advance


@contextlib.contextmanager
def show_tokenizing(files: Sequence[str]) -> Iterator[Callable[[int], None]]:
    """Gives a function that is told of the bytes that are read. A pipe has no known size."""
    paths = list(map(Path, files))
    total = sum(path.stat().st_size for path in paths) / 1e6 if all(path.is_file() for path in paths) else None
    with show_progress(total, "MB tokenized") as advance:
        yield lambda size: advance(size / 1e6)
