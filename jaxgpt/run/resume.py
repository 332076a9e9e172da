"""What may change when a run goes on from a checkpoint, and what may not."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from jaxgpt.checkpoint.format import SavedCheckpoint
from jaxgpt.config import SETTINGS, Config, ModelConfig
from jaxgpt.config.schema import flatten
from jaxgpt.errors import UserError
from jaxgpt.optim.batch_sizes import BatchSizes
from jaxgpt.optim.schedule import Schedule, make_schedule
from jaxgpt.train.progress import RemainingSteps

logger = logging.getLogger(__name__)

DROPOUT = ("model.hidden_dropout", "model.attention_dropout")
# Model keys that say how to train, not what the weights mean.
_NOT_ARCHITECTURE = (
    "model.seq_length",
    *DROPOUT,
    "model.init_method_std",
    "model.fp32_residual",
    "model.make_vocab_size_divisible_by",
)
ARCHITECTURE = tuple(key for key in SETTINGS if key.startswith("model.") and key not in _NOT_ARCHITECTURE)
# With RoPE no weight depends on these, and changing them is how a context is lengthened.
ROPE_CONTEXT = ("model.max_position_embeddings", "model.rotary_base", "model.rotary_interpolation_factor")
_SCHEDULER = tuple(
    key for key in SETTINGS if key.startswith("optimizer.") and any(part in key for part in ("lr", "warmup", "decay"))
)
_LOSS_SCALE = ("train.precision", "optimizer.loss_scale", "optimizer.initial_loss_scale", "optimizer.min_loss_scale")
# Allowed to change, and worth a line because the loss curve will show it.
_NOTED = (
    *DROPOUT,
    *_LOSS_SCALE,
    "train.fp8",
    "train.fp8_format",
    "model.max_position_embeddings",
    "train.global_batch_size",
    "train.rampup_batch_size",
    "optimizer.beta1",
    "optimizer.beta2",
    "optimizer.eps",
    "optimizer.clip_grad",
    "data.eod_mask_loss",
    "data.reset_attention_mask",
    "data.reset_position_ids",
)


def architecture(model: ModelConfig) -> dict[str, Any]:
    return {key: getattr(model, key.removeprefix("model.")) for key in ARCHITECTURE}


def check_same_model(config: Config, saved: SavedCheckpoint) -> None:
    theirs = architecture(saved.model)
    if saved.model.position_embedding_type == "rope":
        del theirs["model.max_position_embeddings"]  # it follows the sequence length, which the data order guards
    if differences := [
        f"{key} is {config[key]} here and {was} there" for key, was in theirs.items() if config[key] != was
    ]:
        raise UserError(
            f"The checkpoint {saved.path} is of another model: {'; '.join(differences)}. To resume it, give the "
            "settings that it was trained with; its workdir serves as --config. To start a new run, "
            "use another workdir."
        )


def log_changes(config: Config, saved: SavedCheckpoint) -> None:
    if changed := _changed(config, saved, _NOTED):
        logger.info("Changed since the checkpoint: %s.", _listing(config, saved, changed))


def loss_scale_carries_over(config: Config, saved: SavedCheckpoint) -> bool:
    return not _changed(config, saved, _LOSS_SCALE)


def clock_batches(saved: SavedCheckpoint, remaining: RemainingSteps) -> tuple[int, BatchSizes]:
    """The step at which the schedule's clock started, and the batches since: those that were, and those to come."""
    if clock := saved.description.get("clock"):
        first, past = clock["first_step"], BatchSizes.from_json(clock["batches"])
    else:  # version 0.1.0 kept only the latest settings
        first, past = 0, BatchSizes.of(Config.build(flatten({"train": saved.description["config"]["train"]})).train)
    return first, past.then(saved.step - first, remaining.sizes)


def resumed_schedule(config: Config, saved: SavedCheckpoint, remaining: RemainingSteps) -> tuple[Config, Schedule]:
    """The schedule to go on with, and the config with the scheduler settings that won."""
    kept, winner = Schedule(**saved.description["schedule"]), config.checkpoint.scheduler
    changed = _changed(config, saved, _SCHEDULER)
    schedule = make_schedule(config.optimizer, clock_batches(saved, remaining)[1], remaining.total_samples)
    if winner == "config":
        moved = [
            f"{name} from {was} to {getattr(schedule, name)}"
            for name, was in dataclasses.asdict(kept).items()
            if getattr(schedule, name) != was
        ]
        if moved:
            logger.info("The config's schedule replaces the checkpoint's: %s.", ", ".join(moved))
        return config, schedule
    if changed and winner == "checkpoint":
        logger.warning("The checkpoint's schedule wins, so these are ignored: %s.", _listing(config, saved, changed))
        config = config.override({key: saved.settings[key] for key in _SCHEDULER if key in saved.settings})
    elif changed and schedule != kept:
        raise UserError(
            f"The scheduler settings differ from those of {saved.path}: {_listing(config, saved, changed)}. Say which "
            "side wins, with --config.checkpoint.scheduler=config or --config.checkpoint.scheduler=checkpoint "
            "(in Megatron's flags, --override-lr-scheduler or --use-checkpoint-lr-scheduler)."
        )
    resized = _changed(config, saved, ["train.global_batch_size"])
    if resized or remaining.total_samples != saved.description["total_samples"] or (schedule != kept and not changed):
        logger.info(
            "The schedule stays as the run first set it: warm-up over %d samples, and decay until sample %d; the run "
            "now ends at %d. To stretch the decay over the new length, add --config.checkpoint.scheduler=config.",
            kept.warmup_samples,
            kept.decay_samples,
            remaining.total_samples,
        )
    return config, kept


def _changed(config: Config, saved: SavedCheckpoint, keys: Iterable[str]) -> list[str]:
    settings = saved.settings
    return [key for key in keys if key in settings and config[key] != settings[key]]


def _listing(config: Config, saved: SavedCheckpoint, keys: list[str]) -> str:
    return ", ".join(f"{key}={config[key]} (was {saved.settings[key]})" for key in keys)
