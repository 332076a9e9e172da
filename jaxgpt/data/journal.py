"""How far a `preprocess` has got, kept beside its output so that the same command can go on after a kill."""

import contextlib
import fcntl
import json
import logging
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgpt.data.indexed import IndexedWriter, Written
from jaxgpt.errors import UserError
from jaxgpt.util.json_files import check_format

JOURNAL_FORMAT = 1

_SAVE_SECONDS = 2.0

logger = logging.getLogger(__name__)


class Position(NamedTuple):
    """A place in the input, between two pieces of text."""

    file: int = 0
    pieces: int = 0
    """Of that file."""
    bad_lines: int = 0
    """In the files before it."""


class Journal(contextlib.ExitStack):
    """Gives a writer for each prefix, and the `position` to read from. `key` stands for the inputs and settings.

    The file has a line of JSON for each save, and its last whole line counts. What is written outlives a kill, an
    interrupt or a full disk, but not a fault in the input: mending that would change the key.
    """

    def __init__(self, prefixes: Sequence[Path], dtype: np.dtype, key: str) -> None:
        super().__init__()
        self._path, self._key = Path(f"{prefixes[0]}.journal.partial"), key
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(self._path.open("a+b"))
            self._lock()
            tag = f"{zlib.crc32(os.fsencode(self._path.name)):08x}"  # no other journal's writers have these files
            if not (saved := self._resumable(prefixes, dtype, tag)):
                self._file.truncate(0)
            self.position = Position(*saved["position"]) if saved else Position()
            written = [Written(*counts) for counts in saved["written"]] if saved else [Written()] * len(prefixes)
            self.writers = [
                stack.enter_context(IndexedWriter(prefix, dtype, tag, counts))
                for prefix, counts in zip(prefixes, written, strict=True)
            ]
            self._is_saved, self._due = bool(saved), time.monotonic() + _SAVE_SECONDS
            stack.push(self._close)
            self.push(stack.pop_all())

    def save(self, position: Position) -> None:
        """Note, if it is time to, that the writers hold all that is before `position`."""
        if time.monotonic() < self._due:
            return
        written = [writer.sync() for writer in self.writers]
        line = {"format": JOURNAL_FORMAT, "key": self._key, "position": position, "written": written}
        self._file.write(b"\n" + json.dumps(line).encode())
        self._file.flush()
        self._is_saved, self._due = True, time.monotonic() + _SAVE_SECONDS

    def _lock(self) -> None:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another process is writing this output, and holds {self._path}. Wait for it, or give each its "
                    "own --job or --output-prefix."
                ) from None

    def _resumable(self, prefixes: Sequence[Path], dtype: np.dtype, tag: str) -> dict[str, Any] | None:
        saved = None
        self._file.seek(0)
        for line in self._file:
            with contextlib.suppress(ValueError):  # a kill may have torn it
                saved = json.loads(line)
        if not isinstance(saved, dict):
            return None
        check_format(saved, JOURNAL_FORMAT, self._path, ("key", "position", "written"))
        if saved["key"] != self._key:
            fault = "had other inputs or settings"
        elif not all(
            path.is_file() and path.stat().st_size >= size
            for prefix, counts in zip(prefixes, saved["written"], strict=True)
            for path, size in Written(*counts).files(prefix, dtype, tag)
        ):
            fault = "has lost some of its *.partial files"
        else:
            logger.info("Resuming %s after %s tokens.", prefixes[0], f"{Written(*saved['written'][0]).stored:,}")
            return saved
        logger.warning("The unfinished run for %s %s, so this one starts from the beginning.", prefixes[0], fault)
        return None

    def _close(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_saved and kind is not None and not issubclass(kind, UserError):
            for writer in self.writers:
                writer.keeps_partial_files = True
        else:
            self._path.unlink(missing_ok=True)
