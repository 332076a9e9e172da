"""A checkpoint as a folder: finding it, reading its description, and telling whether it is whole.

docs/checkpoints.md describes the format. JAX is imported only to read arrays.
"""

import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxgpt.config import Config, ModelConfig
from jaxgpt.config.schema import flatten
from jaxgpt.errors import UserError
from jaxgpt.json_files import check_format, read_stored_object

FORMAT = 1
DESCRIPTION = "checkpoint.json"
CHECKSUMS = "checksums.json"


class DamagedCheckpoint(UserError):
    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {fault}. Use an earlier one, or another copy of it.")
        self.fault = fault


@dataclass(frozen=True)
class SavedCheckpoint:
    path: Path
    description: dict[str, Any]
    """The content of checkpoint.json."""

    @property
    def step(self) -> int:
        return self.description["progress"]["step"]

    @property
    def settings(self) -> dict[str, Any]:
        """The config of the run that saved it, as `group.key` values."""
        return flatten(self.description["config"])

    @property
    def model(self) -> ModelConfig:
        return Config.build(flatten({"model": self.description["config"]["model"]})).model

    @property
    def data_order(self) -> dict[str, Any]:
        return self.description["data_order"]

    @property
    def tokenizer_folder(self) -> Path:
        return self.path / "tokenizer"

    def verify(self, within: str = "", share: tuple[int, int] = (0, 1)) -> None:
        """Check the files whose paths start with `within`. With `share` (i, n), only every n-th from the i-th."""
        expected = _expected_checksums(self.path)
        names = sorted(name for name in expected if name.startswith(within))[share[0] :: share[1]]
        for name, found in checksums(self.path, names).items():
            if found is None:
                raise DamagedCheckpoint(self.path, f"{name} is missing")
            if found != expected[name]:
                raise DamagedCheckpoint(self.path, f"{name} is not what was written")


def find_checkpoint(path: str | Path) -> SavedCheckpoint | None:
    """The checkpoint at `path`, or the newest of a workdir. None if the path is neither."""
    folders = checkpoint_folders(path)
    if folders:
        return open_checkpoint(folders[0])
    if (Path(path).expanduser() / "metrics.jsonl").exists():
        raise UserError(f"The run in {path} has not saved a checkpoint.")
    return None


def checkpoint_folders(path: str | Path) -> list[Path]:
    """The complete checkpoints that a path may mean, newest first."""
    folder = Path(path).expanduser()
    if (folder / DESCRIPTION).exists() or (folder / CHECKSUMS).exists():
        return [folder]
    if folder.name != "checkpoints" or (folder / "checkpoints").is_dir():
        folder /= "checkpoints"
    return [folder / str(step) for step in reversed(saved_steps(folder))]


def saved_steps(checkpoints: Path) -> list[int]:
    """A folder is named by its step alone only once it is complete."""
    names = [entry.name for entry in checkpoints.iterdir() if entry.is_dir()] if checkpoints.is_dir() else []
    return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))


def open_checkpoint(folder: Path) -> SavedCheckpoint:
    description = _read_object(folder, DESCRIPTION)
    check_format(description, FORMAT, f"The checkpoint {folder}, from jaxgpt {description.get('jaxgpt', 'unknown')},")
    saved = SavedCheckpoint(folder, description)
    saved.verify(DESCRIPTION)
    return saved


def read_weights(saved: SavedCheckpoint, abstract: Any = None) -> Any:
    """The logical parameter tree: sharded as `abstract` says, or NumPy arrays without it."""
    from jaxgpt.array_store import read_tree

    saved.verify("params/")
    return read_tree(saved.path / "params", abstract)


def checksums(folder: Path, names: Iterable[str]) -> dict[str, str | None]:
    """The size and CRC-32 of each file; None for one that is missing."""
    names = list(names)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return dict(zip(names, pool.map(_checksum, [folder / name for name in names]), strict=True))


def _checksum(file: Path) -> str | None:
    size = crc = 0
    try:
        with file.open("rb") as stream:
            while block := stream.read(4 * 2**20):
                size, crc = size + len(block), zlib.crc32(block, crc)
    except (FileNotFoundError, NotADirectoryError):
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
    except FileNotFoundError:
        raise DamagedCheckpoint(folder, f"{name} is missing") from None
    except UserError:
        raise DamagedCheckpoint(folder, f"{name} is not a JSON object") from None
