"""Restoring a run: the newest checkpoint that is whole, and its arrays."""

import itertools
import logging
import os
from pathlib import Path
from typing import Any

from jaxgpt.checkpoint.array_store import read_tree
from jaxgpt.checkpoint.format import TREES, DamagedCheckpoint, SavedCheckpoint, require_arrays
from jaxgpt.cluster import processes
from jaxgpt.cluster.shared_files import wait_for
from jaxgpt.errors import UserError

logger = logging.getLogger(__name__)


def newest_whole(folders: list[Path]) -> tuple[SavedCheckpoint, list[Path]]:
    """The first of the checkpoints that is whole, and the damaged ones before it. The processes share the reading."""
    reports: list[str] = []
    for number, folder in enumerate(folders):
        wait_for(folder)  # process 0 has seen it, and one that is only late here must not pass for damaged
        try:
            saved, fault = SavedCheckpoint(folder), None
            saved.verify(share=processes.share())
        except DamagedCheckpoint as damage:
            fault = damage.fault
        if not (faults := processes.gather(fault)):
            for report in reports:
                logger.warning("%s Going back to step %d.", report, saved.step)
            return saved, folders[:number]
        reports.append(f"The checkpoint {folder} is damaged: {faults[min(faults)]}.")
    raise UserError(f"{' '.join(reports)} No whole one is left. Put back a copy, or start again in another workdir.")


def set_aside(folder: Path) -> None:
    """Rename a damaged checkpoint, so that its step can be saved again."""
    names = (f"{folder.name}.damaged{'' if n == 1 else f'-{n}'}" for n in itertools.count(1))
    target = next(folder.with_name(name) for name in names if not os.path.lexists(folder.with_name(name)))
    logger.warning("Set %s aside as %s.", folder, folder.rename(target).name)


def require_state(saved: SavedCheckpoint, abstract: dict[str, Any], optimizer: bool = True) -> None:
    """Refuse a checkpoint whose arrays are not those of `Trainer.abstract_export`."""

    def check() -> None:
        for tree in TREES if optimizer else TREES[:1]:
            require_arrays(saved.tree(tree), abstract[tree])

    with saved.reading():
        processes.from_first(check)


def read_state(saved: SavedCheckpoint, abstract: dict[str, Any], optimizer: bool = True) -> dict[str, Any]:
    """What `Trainer.import_state` takes, sharded as `Trainer.abstract_export` says."""
    with saved.reading():
        folders = processes.from_first(lambda: {tree: str(saved.tree(tree)) for tree in TREES})
        return {tree: read_tree(Path(folders[tree]), abstract[tree]) for tree in (TREES if optimizer else TREES[:1])}
