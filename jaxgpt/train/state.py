"""What a step reads and replaces."""

from typing import NamedTuple

import jax
import numpy as np

from jaxgpt.config import OptimizerConfig
from jaxgpt.util.trees import Tree

CLOCK_BASE = 2**24


class Counters(NamedTuple):
    """The few numbers of a run that every device holds."""

    clock: jax.Array
    """Samples that the schedules have seen, as two digits in base CLOCK_BASE: one int32 would overflow."""
    loss_scale: jax.Array
    """The dynamic scale. Only fp16 without a constant scale reads or moves it."""
    clean_steps: jax.Array
    hysteresis: jax.Array
    spike_window: jax.Array | None = None
    """[step, (loss, gradient norm)], the newest first. Only `train.skip_spikes` has this and the next two."""
    spike_window_steps: jax.Array | None = None
    """How many of its rows are filled."""
    spikes_in_a_row: jax.Array | None = None


class TrainState(NamedTuple):
    params: Tree
    """fp32 master weights, as `Storage` lays them out."""
    optimizer: Tree
    counters: Counters


def initial_counters(config: OptimizerConfig) -> dict[str, np.ndarray]:
    return {
        "clock": np.zeros(2, np.int32),
        "loss_scale": np.array(config.initial_loss_scale, np.float32),
        "clean_steps": np.array(0, np.int32),
        "hysteresis": np.array(config.hysteresis, np.int32),
    }
