"""A checkpoint as a folder: finding it, reading its description, and telling whether it is whole.

docs/checkpoints.md describes the format. JAX is imported only to read arrays.
"""

import fcntl
import logging
import os
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxgpt.config import Config, ModelConfig
from jaxgpt.config.model import PART_KEYS
from jaxgpt.config.schema import flatten, known_groups
from jaxgpt.errors import UserError
from jaxgpt.util.checksum import size_and_crc
from jaxgpt.util.json_files import check_format, naming, read_stored_object
from jaxgpt.util.paths import expand_home

FORMAT = 1
DESCRIPTION = "checkpoint.json"
CHECKSUMS = "checksums.json"
AVERAGE = "average.json"
TREES = ("params", "optimizer")
_SIGNS_OF_A_START = ("status.json", "metrics.jsonl", "tokenizer")
# Version 0.1.0 had no others.
_UNRECORDED = {
    "optimizer.name": "adamw",
    "optimizer.groups": None,
    "optimizer.wsd_decay_fraction": None,
    "train.loss": "cross_entropy",
    "train.z_loss": 0.0,
    **dict.fromkeys(("optimizer.warmup_tokens", "optimizer.decay_tokens", "optimizer.wsd_decay_tokens")),
}
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

logger = logging.getLogger(__name__)


class DamagedCheckpoint(UserError):
    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {fault}. Use an earlier one, or another copy of it.")
        self.fault = fault


class DeletedCheckpoint(UserError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"The checkpoint {folder} was deleted while it was being read, as a running job prunes its older ones. "
            "Give the command again with the workdir, which means its newest checkpoint."
        )


class SavedCheckpoint:
    """An opened checkpoint. No job prunes it until `release` is called, or this object is gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lock = _lock(path, fcntl.LOCK_SH)
        self.release = weakref.finalize(self, _unlock, lock)
        with self.reading():
            self.description = _read_object(path, DESCRIPTION)
            """The content of checkpoint.json."""
        version = self.description.get("jaxgpt", "unknown")
        check_format(self.description, FORMAT, f"The checkpoint {path}, from jaxgpt {version},")
        self.verify(DESCRIPTION)

    @property
    def step(self) -> int:
        return self.description["progress"]["step"]

    @property
    def consumed_tokens(self) -> int:
        """Version 0.1.0 counted none."""
        progress = self.description["progress"]
        if "consumed_tokens" in progress:
            return progress["consumed_tokens"]
        return progress["trained_samples"] * self.settings["model.seq_length"]

    @property
    def branch_point(self) -> dict[str, Any]:
        """Its run, and its place there. The line of metrics tells that run from a later one in the same folder."""
        path = self.path.absolute()
        run = (path.parents[1] if path.parent.name == "checkpoints" else path).resolve()
        line = self.description.get("last_metrics_line", "")
        return {"workdir": str(run), "step": self.step, "consumed_tokens": self.consumed_tokens, "metrics_line": line}

    @property
    def settings(self) -> dict[str, Any]:
        """The config of the run that saved it, as `group.key` values."""
        return _UNRECORDED | flatten(self.description["config"])

    @property
    def model(self) -> ModelConfig:
        groups = known_groups(self.description["config"])
        names = {"model"}.union(*(groups["model"].get(key, "").split(",") for key in PART_KEYS))
        with naming(f"In the checkpoint {self.path}"):
            return Config.build(flatten({name: groups[name] for name in names & groups.keys()})).model

    @property
    def model_type(self) -> str | None:
        """The Hugging Face family that its first weights came from, if they did."""
        return self.description.get("model_type")

    @property
    def data_order(self) -> dict[str, Any]:
        return self.description["data_order"]

    @property
    def tokenizer_folder(self) -> Path:
        return self.path / "tokenizer"

    def verify(self, within: str = "", share: tuple[int, int] = (0, 1)) -> None:
        """Check the files whose paths start with `within`. With `share` (i, n), only every n-th from the i-th."""
        with self.reading():
            expected = _expected_checksums(self.path)
            names = sorted(name for name in expected if name.startswith(within))[share[0] :: share[1]]
            for name, found in checksums(self.path, names).items():
                if found is None:
                    raise DamagedCheckpoint(self.path, f"{name} is missing")
                if found != expected[name]:
                    raise DamagedCheckpoint(self.path, f"{name} is not what was written")
            for tree in TREES:
                if not any(name.startswith(f"{tree}/ocdbt.process_") for name in expected):
                    raise DamagedCheckpoint(self.path, f"no arrays were written into {tree}/")

    def tree(self, name: str) -> Path:
        """The folder of `params` or `optimizer`. Version 0.1.0 left out its index under a path with brackets."""
        from jaxgpt.checkpoint.stored_arrays import join_stores

        index = f"{name}/manifest.ocdbt"
        if index not in _expected_checksums(self.path) and not (self.path / index).exists():
            logger.info("Writing %s, which its save left out.", self.path / index)
            try:
                join_stores(self.path / name)
            except ValueError as error:
                raise UserError(
                    f"{self.path / index} can't be written. Use a copy of the checkpoint in a folder that can."
                ) from error
        return self.path / name

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Says so if a read fails because the checkpoint is gone: not every filesystem has locks to prevent that."""
        try:
            yield
        except Exception as error:
            if os.path.lexists(self.path):
                raise
            raise DeletedCheckpoint(self.path) from error


def find_checkpoint(path: str | Path) -> SavedCheckpoint | None:
    """The checkpoint at `path`, or the newest of a workdir. None if the path is neither."""
    refuse_average(path)
    while folders := checkpoint_folders(path):
        with suppress(DeletedCheckpoint):  # for a newer one
            return SavedCheckpoint(folders[0])
    if is_workdir(folder := expand_home(path)) or (folder / "metrics.jsonl").exists():
        raise UserError(f"The run in {path} has not saved a checkpoint.")
    return None


def is_average(path: str | Path) -> bool:
    """Whether `jaxgpt average` wrote it. A user may keep that command's --json under the same name, in a workdir."""
    return (expand_home(path) / AVERAGE).is_file() and (expand_home(path) / "params").is_dir()


def refuse_average(path: str | Path) -> None:
    if is_average(path):
        raise UserError(
            f"{path} is an average, and not a run: it has weights, but no optimizer and no place in the data. To train "
            "from it, give it as checkpoint.init_from, with a new workdir."
        )


def is_workdir(folder: Path) -> bool:
    """Whether a run has begun in it, whatever a crash has left of its config.json."""
    began = (folder / "lock").is_file() and any((folder / name).exists() for name in _SIGNS_OF_A_START)
    return began or any((saved / DESCRIPTION).is_file() for saved in checkpoint_folders(folder) if saved != folder)


def checkpoint_folders(path: str | Path) -> list[Path]:
    """The complete checkpoints that a path may mean, newest first."""
    folder = expand_home(path)
    if (folder / DESCRIPTION).exists() or (folder / CHECKSUMS).exists():
        return [folder]
    if folder.name != "checkpoints" or (folder / "checkpoints").is_dir():
        folder /= "checkpoints"
    return [folder / str(step) for step in reversed(saved_steps(folder))]


def saved_steps(checkpoints: Path) -> list[int]:
    """A folder is named by its step alone only once it is complete. Anything else of that name counts as damaged."""
    names = [entry.name for entry in checkpoints.iterdir()] if checkpoints.is_dir() else []
    return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))


def rename_unless_open(folder: Path, target: Path) -> bool:
    """Whether the checkpoint was renamed, as it is unless some process has it open."""
    try:
        lock = _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    try:
        folder.rename(target)
    finally:
        _unlock(lock)
    return True


def read_weights(saved: SavedCheckpoint, abstract: Any = None) -> Any:
    """The logical parameter tree: sharded as `abstract` says, or NumPy arrays without it."""
    from jaxgpt.checkpoint.array_store import read_tree

    saved.verify("params/")
    with saved.reading():
        if abstract is not None:
            require_arrays(saved.tree("params"), abstract)
        return read_tree(saved.tree("params"), abstract)


def require_arrays(folder: Path, abstract: Any) -> None:
    """The code of a block or an optimizer may have changed since it wrote this tree."""
    from jaxgpt.checkpoint.array_store import array_shapes
    from jaxgpt.util.trees import named_leaves

    found, wanted = array_shapes(folder), {name: leaf.shape for name, leaf in named_leaves(abstract).items()}
    if name := min((name for name, _ in found.items() ^ wanted.items()), default=None):
        raise UserError(
            f"In {folder}, {name} is {found.get(name, 'missing')}, and here it is {wanted.get(name, 'unknown')}. "
            "Use the extensions' code and options that the run was trained with."
        )


def checksums(folder: Path, names: Iterable[str]) -> dict[str, str | None]:
    """The size and CRC-32 of each file; None for one that is missing."""
    names = list(names)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return dict(zip(names, pool.map(_checksum, [folder / name for name in names]), strict=True))


def _lock(folder: Path, how: int) -> int | None:
    """The descriptor that holds the lock. None if there is no description to lock, or the filesystem has no locks."""
    descriptor = None
    try:
        descriptor = os.open(folder / DESCRIPTION, os.O_RDWR if how & fcntl.LOCK_EX else os.O_RDONLY)  # as NFS asks
        fcntl.flock(descriptor, how)
    except OSError as error:
        _unlock(descriptor)
        if isinstance(error, BlockingIOError):
            raise
        return None
    return descriptor


def _unlock(descriptor: int | None) -> None:
    if descriptor is not None:
        os.close(descriptor)


def _checksum(file: Path) -> str | None:
    try:
        size, crc = size_and_crc(file)
    except _ABSENT:
        return None
    return f"{size}:{crc:08x}"


def _expected_checksums(folder: Path) -> dict[str, Any]:
    expected = _read_object(folder, CHECKSUMS)
    if DESCRIPTION not in expected or any(".." in name or name.startswith("/") or "\0" in name for name in expected):
        raise DamagedCheckpoint(folder, f"{CHECKSUMS} does not list its files")
    return expected


def _read_object(folder: Path, name: str) -> dict[str, Any]:
    try:
        return read_stored_object(folder / name)
    except _ABSENT:
        is_broken_link = folder.is_symlink() and not folder.exists()
        fault = f"it is a link to {folder.readlink()}, which is missing" if is_broken_link else f"{name} is missing"
        raise DamagedCheckpoint(folder, fault) from None
    except UserError:
        raise DamagedCheckpoint(folder, f"{name} is not a JSON object") from None
