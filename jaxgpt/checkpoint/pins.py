"""Pins, which keep a checkpoint from pruning. One is an empty file in its folder, outside the checksums."""

from pathlib import Path

from jaxgpt.checkpoint.format import SavedCheckpoint
from jaxgpt.util.paths import sync

_PIN = "pinned"


def is_pinned(folder: Path) -> bool:
    return (folder / _PIN).exists()


def pin(saved: SavedCheckpoint) -> None:
    """Either this fails or the pruner sees the pin, since that looks again once it has renamed the folder."""
    with saved.reading():
        (saved.path / _PIN).touch()
        sync(saved.path)


def unpin(folder: Path) -> None:
    (folder / _PIN).unlink(missing_ok=True)
