"""What a step reads and replaces."""

from typing import NamedTuple

import jax
import numpy as np

from jaxgpt.config import OptimizerConfig
from jaxgpt.parallel.stack import Tree

CLOCK_BASE = 2**24


class Counters(NamedTuple):
    adam_steps: jax.Array
    clock: jax.Array
    """Samples that the schedules have seen, as two digits in base CLOCK_BASE: one int32 would overflow."""
    loss_scale: jax.Array
    """The dynamic scale. Only fp16 without a constant scale reads or moves it."""
    clean_steps: jax.Array
    hysteresis: jax.Array


class TrainState(NamedTuple):
    params: Tree
    """fp32 master weights, as `Storage` lays them out. Adam's moments are laid out alike."""
    mu: Tree
    nu: Tree
    counters: Counters


def initial_counters(config: OptimizerConfig) -> dict[str, np.ndarray]:
    return {
        "adam_steps": np.array(0, np.int32),
        "clock": np.zeros(2, np.int32),
        "loss_scale": np.array(config.initial_loss_scale, np.float32),
        "clean_steps": np.array(0, np.int32),
        "hysteresis": np.array(config.hysteresis, np.int32),
    }
