"""Restoring a run: the newest checkpoint that is whole, and its arrays."""

import itertools
import logging
import os
from pathlib import Path
from typing import Any

import jax

from jaxgpt.checkpoint.array_store import read_tree
from jaxgpt.checkpoint.format import TREES, DamagedCheckpoint, SavedCheckpoint, require_arrays
from jaxgpt.cluster import processes
from jaxgpt.cluster.shared_files import wait_for
from jaxgpt.errors import UserError
from jaxgpt.train.spike_rule import SPIKE_COUNTERS, initial_spike_counters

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
        for tree, arrays in _to_read(saved, abstract, optimizer).items():
            require_arrays(saved.tree(tree), arrays)

    with saved.reading():
        processes.from_first(check)


def read_state(saved: SavedCheckpoint, abstract: dict[str, Any], optimizer: bool = True) -> dict[str, Any]:
    """What `Trainer.import_state` takes, sharded as `Trainer.abstract_export` says."""
    with saved.reading():
        folders = processes.from_first(lambda: {tree: str(saved.tree(tree)) for tree in TREES})
        wanted = _to_read(saved, abstract, optimizer)
        state = {tree: read_tree(Path(folders[tree]), arrays) for tree, arrays in wanted.items()}
    if optimizer and wanted["optimizer"] != abstract["optimizer"]:
        state["optimizer"] = _with_spike_counters(state["optimizer"], {})  # the rule is off, or warms up again
    return state


def _to_read(saved: SavedCheckpoint, abstract: dict[str, Any], optimizer: bool) -> dict[str, Any]:
    """With the spike rule's counters as the checkpoint has them, since any start may turn that rule on or off."""
    if not optimizer:
        return {"params": abstract["params"]}
    settings, sharding = saved.settings, abstract["optimizer"]["counters"]["clock"].sharding
    counters = initial_spike_counters(settings["train.spike_window"]) if settings.get("train.skip_spikes") else {}
    stored = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for name, x in counters.items()}
    return abstract | {"optimizer": _with_spike_counters(abstract["optimizer"], stored)}


def _with_spike_counters(optimizer: dict[str, Any], counters: dict[str, Any]) -> dict[str, Any]:
    others = {name: leaf for name, leaf in optimizer["counters"].items() if name not in SPIKE_COUNTERS}
    return optimizer | {"counters": others | counters}
