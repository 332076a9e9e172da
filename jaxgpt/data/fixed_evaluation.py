"""The samples of `train.eval_data=fixed`, which outlast a change of batch or of mix."""

import logging
from collections.abc import Callable

from jaxgpt.config import SETTINGS, Config
from jaxgpt.data.order import Phase, phases_of
from jaxgpt.data.sample_index import DatasetSplit
from jaxgpt.data.splits import Selection
from jaxgpt.errors import UserError

FIXED_SEED = SETTINGS["train.seed"].default  # so that runs with different seeds compare too

logger = logging.getLogger(__name__)


def fix_evaluation(
    config: Config,
    order: Phase,
    train: list[DatasetSplit],
    held_out: dict[str, Selection],
    reopen: Callable[[Phase, str], Selection],
) -> tuple[dict[str, int], dict[str, Selection]]:
    """What the order keeps of it, and the sources to use in place of `held_out`, which are the config's."""
    phases, iters = phases_of(order), config.train.eval_iters
    now = {
        "iters": iters,
        "tokens": iters * config.train.global_batch_size * order["seq_length"],
        "phase": len(phases) - 1,
    }
    kept = order.get("evaluation", now)
    if kept["iters"] == iters:
        now["tokens"] = kept["tokens"]
    phase, splits = phases[kept["phase"]], [split for split in held_out if not config[f"data.{split}_path"]]
    if phase is order or not phase["reading"]["split"] or not splits:
        return now, held_out
    try:
        for key in ("split", "chat", "chat_template"):
            if order["reading"][key] not in (None, phase["reading"][key]):
                raise UserError(f"data.{key} was {phase['reading'][key]} and is now {order['reading'][key]}.")
        earlier = {split: reopen(phase, split) for split in splits}
    except UserError as error:
        logger.warning("%s Evaluation goes on with this phase's data, so its losses won't compare.", error)
        return now, held_out
    if parts := [part for parts, _ in earlier.values() for part in parts]:
        _refuse_overlap(train, parts)
        logger.info("The held-out data stays that of the phase from sample %d.", phase["first_sample"])
    return now | {"phase": kept["phase"]}, held_out | earlier


def _refuse_overlap(train: list[DatasetSplit], held_out: list[DatasetSplit]) -> None:
    """A source that an earlier phase split for a fixed evaluation may now be named whole."""
    trained = {(each := part.unpacked or part).dataset.fingerprint: each.stop for part in train}
    for part in (part.unpacked or part for part in held_out):
        if part.start < trained.get(part.dataset.fingerprint, 0):
            raise UserError(
                f"This phase would train on the part of {part.name} that the run evaluates on. Give its mix as "
                "data.path, which keeps the split and each source's place. Or set data.valid_path and data.test_path."
            )
