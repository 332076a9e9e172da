"""Saving a run. A checkpoint gets its name only once it is on the disk, and has been read back."""

import itertools
import json
import logging
import os
import re
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import jax

from jaxgpt.checkpoint.array_store import ArrayWriter, array_shapes, writing_process
from jaxgpt.checkpoint.format import (
    CHECKSUMS,
    DESCRIPTION,
    FORMAT,
    TREES,
    DamagedCheckpoint,
    SavedCheckpoint,
    checksums,
    rename_unless_open,
    saved_steps,
)
from jaxgpt.checkpoint.pins import is_pinned
from jaxgpt.checkpoint.stored_arrays import read_through
from jaxgpt.cluster import processes
from jaxgpt.cluster.shared_files import wait_for
from jaxgpt.config import CheckpointConfig
from jaxgpt.data.tokenizer import Tokenizer, load_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.util.paths import remove, sync
from jaxgpt.util.trees import named_leaves
from jaxgpt.version import __version__

logger = logging.getLogger(__name__)

_TRIAL = "jaxgpt-trial-save"
_TRIAL_BYTES = 64 * 2**20
_UNFINISHED = re.compile(rf"(\d+|{_TRIAL})\.partial.*")
_UNWANTED = re.compile(rf"\d+\.deleting|{_TRIAL}")

_Shapes = dict[str, dict[str, tuple[int, ...]]]
"""Of each array, in each of a checkpoint's trees."""


class CheckpointWriter:
    """Saves in the background, one checkpoint at a time. Every process makes the same calls."""

    def __init__(
        self, workdir: Path, config: CheckpointConfig, tokenizer: Tokenizer, description: dict[str, Any]
    ) -> None:
        """`description` is the part of checkpoint.json that stays the same throughout the run."""
        self._folder = workdir / "checkpoints"
        self._config, self._tokenizer = config, tokenizer
        self._description = {"format": FORMAT, "jaxgpt": __version__, **description}
        self._arrays = ArrayWriter()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._saving: Future[None] | None = None
        self.newest_step: int | None = processes.from_first(self._tidy)
        wait_for(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # Even a failing run finishes the save that it began. With other processes it could wait for ever, though.
        if error is None or (isinstance(error, Exception) and not processes.joined()):
            self.wait()
        self._thread.shutdown(wait=False)

    def rehearse(self, trees: dict[str, Any]) -> None:
        """Refuse a folder that can't hold this state: look at its room, and save, read back and delete a part of it."""
        processes.from_first(lambda: self._require_room(sum(array.nbytes for array in jax.tree.leaves(trees))))
        self._start(_TRIAL, {name: _smallest(tree) for name, tree in trees.items()}, {}, prune=False)
        self.wait()
        processes.from_first(self._tidy)

    def save(self, exported: dict[str, Any], state: dict[str, Any], prune: bool = True) -> None:
        """Start to save what `Trainer.export_state` gave. On return, its arrays may be donated.

        `state` is the rest of checkpoint.json, with the `progress`.
        """
        self.wait()
        self.newest_step = state["progress"]["step"]
        self._start(str(self.newest_step), exported, state, prune)

    def check(self) -> None:
        """Raise if the save in the background has failed. Never waits."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _start(self, name: str, trees: dict[str, Any], state: dict[str, Any], prune: bool) -> None:
        shapes = {tree: {key: x.shape for key, x in named_leaves(trees[tree]).items()} for tree in TREES}
        try:
            self._folder.mkdir(exist_ok=True)  # it may have been moved to an archive
            self._arrays.start(self._folder / f"{name}.partial", trees)
        except (OSError, ValueError) as error:
            raise self._failure(name, error) from error
        self._saving = self._thread.submit(self._finish, name, self._description | state, shapes, prune)

    def _finish(self, name: str, description: dict[str, Any], shapes: _Shapes, prune: bool) -> None:
        partial = self._folder / f"{name}.partial"
        try:
            self._arrays.wait()
            sums = _checksums_from_all(partial)
            if processes.rank() == 0:
                (partial / "tokenizer").mkdir()
                self._tokenizer.save(partial / "tokenizer")
                (partial / DESCRIPTION).write_text(json.dumps(description, indent=1))
                sums |= checksums(partial, set(_files(partial)) - set(sums))
                (partial / CHECKSUMS).write_text(json.dumps(sums, indent=1, sort_keys=True))
                for path in [*partial.rglob("*"), partial]:
                    sync(path)
            processes.barrier("checkpoint/described")
            self._read_back(partial, shapes)
            processes.barrier("checkpoint/read")
            if processes.rank() == 0:
                partial.rename(self._folder / name)
                sync(self._folder)
        except Exception as error:
            raise self._failure(name, error) from error
        if processes.rank() == 0 and prune:
            self._prune()
        processes.barrier("checkpoint/complete")

    def _read_back(self, folder: Path, shapes: _Shapes) -> None:
        """Open it as a resume does. The processes share the reading of the arrays, which stays off the devices."""
        wait_for(folder / CHECKSUMS)
        if processes.rank() == 0:
            saved = SavedCheckpoint(folder)
            saved.verify("tokenizer/")
            if load_tokenizer(saved.tokenizer_folder).fingerprint != self._tokenizer.fingerprint:
                raise ValueError("its tokenizer reads back as another")
            for tree in TREES:
                if missing := shapes[tree].keys() - array_shapes(folder / tree).keys():
                    raise ValueError(f"{tree}/ reads back without {min(missing)}")
        for tree in TREES:
            read_through(folder / tree, shapes[tree], processes.share())

    def _prune(self) -> None:
        """One that is being read goes after a later save."""
        keep = self._config.keep
        for step in saved_steps(self._folder)[:-keep] if keep else []:
            folder, doomed = self._folder / str(step), self._folder / f"{step}.deleting"
            if self._is_lasting(step):
                continue
            try:
                # Renamed first, so that a kill leaves no half of a checkpoint under a real name.
                if rename_unless_open(folder, doomed):
                    _discard(doomed)
            except OSError as error:
                logger.warning("The old checkpoint %s could not be deleted: %s.", folder, error.strerror)

    def _is_lasting(self, step: int) -> bool:
        """Whether pruning spares it however old it is. A link is one of the user's own ways to keep a checkpoint."""
        folder, every = self._folder / str(step), self._config.keep_every
        return step == 0 or bool(every and step % every == 0) or folder.is_symlink() or is_pinned(folder)

    def _tidy(self) -> int | None:
        """Remove what an interrupted save left behind, and return the newest step saved."""
        if self._folder.is_symlink() and not self._folder.exists():
            raise UserError(f"{self._folder} is a link to {self._folder.readlink()}, which is missing. Restore that.")
        self._folder.mkdir(exist_ok=True)
        for entry in self._folder.iterdir():
            if _UNFINISHED.fullmatch(entry.name):
                remove(entry)
            elif _UNWANTED.fullmatch(entry.name):
                with suppress(OSError):  # as when it was pruned
                    _discard(entry)
        return max(saved_steps(self._folder), default=None)

    def _require_room(self, size: int) -> None:
        disk, keep = shutil.disk_usage(self._folder), self._config.keep
        if not disk.total:  # a filesystem that does not say
            return
        room = f"A checkpoint takes {size / 2**30:,.2f} GiB, and {self._folder} has {disk.free / 2**30:,.2f} GiB free"
        if disk.free < size:
            raise UserError(f"{room}. Make room, or use another workdir.")
        replaced = sum(not self._is_lasting(step) for step in saved_steps(self._folder))
        if disk.free < size * (keep + 1 - replaced):
            logger.warning("%s: too little for checkpoint.keep=%d and the one being written.", room, keep)

    def _failure(self, name: str, error: Exception) -> UserError:
        # Give a full disk its space back. Writes still in flight can't be waited for, and make the folder again.
        for pause in (0, 0.5, 1.5):
            time.sleep(pause)
            with suppress(OSError, UserError):
                self._tidy()
        earlier = max(saved_steps(self._folder), default=None)
        kept = (
            "" if earlier is None else f" The checkpoint of step {earlier} is whole, and the same command resumes it."
        )
        what = "A trial checkpoint" if name == _TRIAL else f"The checkpoint of step {name}"
        return UserError(
            f"{what} could not be saved in {self._folder}: {_cause(error)}. "
            f"Check the free space and permissions there.{kept}"
        )


def _discard(doomed: Path) -> None:
    """Delete a checkpoint that was renamed for that. A pin that came just before the rename gives its name back."""
    if is_pinned(doomed) and not doomed.is_symlink():
        doomed.rename(doomed.with_suffix(""))
    else:
        remove(doomed)


def _smallest(tree: Any) -> dict[str, Any]:
    """The smallest arrays of a tree: at least one, and as many as a trial has room for."""
    arrays = sorted(jax.tree.leaves(tree), key=lambda array: array.nbytes)
    totals = itertools.accumulate(array.nbytes for array in arrays)
    count = max(sum(total <= _TRIAL_BYTES for total in totals), 1)
    return {f"array{number}": array for number, array in enumerate(arrays[:count])}


def _cause(error: Exception) -> str:
    if isinstance(error, DamagedCheckpoint):
        return error.fault
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if code := re.search(r"os_error_code='(\d+)'", str(error)):  # TensorStore buries it in a paragraph
        return os.strerror(int(code[1]))
    return f"{type(error).__name__}: {str(error).partition(' [')[0]}"


def _checksums_from_all(folder: Path) -> dict[str, Any]:
    """Each process reads the files that it wrote, while they are still in its memory."""
    wait_for(folder)  # process 0 has just given it this name
    sums = checksums(folder, [name for name in _files(folder) if writing_process(name) == processes.rank()])
    if processes.joined():
        processes.post("checksums", sums)
        processes.barrier("checkpoint/written")
        if processes.rank() == 0:
            sums = {name: value for share in processes.posted("checksums").values() for name, value in share.items()}
    return sums


def _files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
