"""What a checkpoint keeps of the sample order, and what may change on resume."""

import logging
import math
from pathlib import PurePath
from typing import Any

from jaxgpt.data.sample_index import DatasetSplit
from jaxgpt.errors import UserError
from jaxgpt.util.json_files import check_format

ORDER_FORMAT = 1

_LISTED = 20  # datasets of a blend, in a message

logger = logging.getLogger(__name__)


def describe_order(
    parts: list[DatasetSplit], weights: list[float] | None, seed: int, seq_length: int, planned: dict[str, int]
) -> dict[str, Any]:
    """Datasets are known by their content, so they can move. Their names are only for messages."""
    return {
        "format": ORDER_FORMAT,
        "seed": seed,
        "seq_length": seq_length,
        "first_sample": 0,
        "planned": planned,
        "weights": weights,
        "datasets": [
            {"name": PurePath(p.name).name, "fingerprint": p.dataset.fingerprint, "sequences": [p.start, p.stop]}
            for p in parts
        ],
    }


def resume_order(wanted: dict[str, Any], pinned: dict[str, Any], consumed: int, allow_new: bool) -> dict[str, Any]:
    """The order to go on with, given the one that the settings describe and the checkpoint's."""
    check_format(pinned, ORDER_FORMAT, "The checkpoint's data order", tuple(wanted))
    change = _first_change(pinned, wanted)
    if change is None:
        planned = {split: pinned["planned"].get(split) or samples for split, samples in wanted["planned"].items()}
        return pinned | {"planned": planned}
    if consumed == 0:
        return wanted
    if not allow_new:
        raise UserError(
            f"This run can't resume with the same samples: {change}. That would reorder the {consumed:,} samples it "
            "has trained on. Give the settings that it was trained with (its workdir serves as --config), or set "
            "data.allow_new_order=true to start a new order from this step."
        )
    logger.warning("A new sample order starts at sample %d, and may repeat data already seen: %s.", consumed, change)
    planned = wanted["planned"] | {"train": max(wanted["planned"]["train"] - consumed, 0)}
    return wanted | {"first_sample": consumed, "planned": planned}


def _first_change(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    for field, key in (("seed", "train.seed"), ("seq_length", "model.seq_length")):
        if old[field] != new[field]:
            return f"{key} was {old[field]} and is now {new[field]}"
    if len(old["datasets"]) != len(new["datasets"]):
        before, after = (_listed([each["name"] for each in order["datasets"]], ", ") for order in (old, new))
        return f"the training data was {before} and is now {after}"
    for was, now in zip(old["datasets"], new["datasets"], strict=True):
        if was["fingerprint"] != now["fingerprint"]:
            if was["name"] == now["name"]:
                return f"the tokens of {now['name']} have changed"
            return f"{now['name']} stands where {was['name']} did, and holds other tokens"
        if was["sequences"] != now["sequences"]:
            before, after = was["sequences"][1], now["sequences"][1]
            return f"data.split gave training {before} sequences of {now['name']}, and now gives it {after}"
    if len(new["datasets"]) > 1 and not _same_weights(old["weights"], new["weights"]):
        return f"the blend weights were {_show(old['weights'])} and are now {_show(new['weights'])}"
    return None


def _same_weights(old: list[float] | None, new: list[float] | None) -> bool:
    """Weights of 7 and 3, and of 0.7 and 0.3, may differ in the last bit once normalised."""
    if old is None or new is None:
        return old == new
    return all(math.isclose(a, b, rel_tol=1e-12) for a, b in zip(old, new, strict=True))


def _show(weights: list[float] | None) -> str:
    return "by size" if weights is None else _listed([f"{weight:.8g}" for weight in weights], " ")


def _listed(words: list[str], separator: str) -> str:
    more = f" and {len(words) - _LISTED:,} more" if len(words) > _LISTED else ""
    return separator.join(words[:_LISTED]) + more
