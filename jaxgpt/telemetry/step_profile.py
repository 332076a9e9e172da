"""A closing report of the step's time and memory, as Galvatron's `--profile 1` gives."""

import json
import logging
import time
from typing import Any

import jax
import numpy as np

from jaxgpt.cluster import processes
from jaxgpt.cluster.memory_use import peak_memory_bytes
from jaxgpt.config import LogConfig
from jaxgpt.train.state import TrainState
from jaxgpt.train.step import Trainer
from jaxgpt.util.paths import expand_home

logger = logging.getLogger(__name__)

_FORWARD_REPEATS = 3


def report_step_profile(log: LogConfig, trainer: Trainer, state: TrainState, step_seconds: float) -> None:
    """Every process calls it, after the last step."""
    compiled: Any = trainer.compile_step().memory_analysis()
    seconds = {"step": step_seconds}
    sizes = {
        "state": compiled.argument_size_in_bytes,
        "temporary": compiled.temp_size_in_bytes,
        f"peak_{log.step_profile}": _peak_reserved_bytes() if log.step_profile == "reserved" else peak_memory_bytes(),
    }
    if log.step_profile_forward:
        seconds["forward"] = _forward_seconds(trainer, state)
    logger.info(
        "Profile: %s. Memory of a device: %s.",
        ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in seconds.items()),
        ", ".join(f"{name.replace('_', ' ')} {value / 2**20:,.1f} MiB" for name, value in sizes.items()),
    )
    if log.step_profile_file and processes.rank() == 0:
        figures = {"format": "jaxgpt-step-profile", "version": 1, "layout": str(trainer.strategy)}
        figures |= {f"{name}_seconds": value for name, value in seconds.items()}
        figures |= {f"{name}_bytes": value for name, value in sizes.items()}
        path = expand_home(log.step_profile_file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(figures, indent=2) + "\n")
        logger.info("Wrote the profile to %s.", path)


def _peak_reserved_bytes() -> int:
    """What the allocator has taken from a device. A CPU has no such pool."""
    pools = [(device.memory_stats() or {}).get("peak_pool_bytes", 0) for device in jax.local_devices()]
    return max(pools) or peak_memory_bytes()


def _forward_seconds(trainer: Trainer, state: TrainState) -> float:
    """Over a global batch, without dropout. The first call compiles."""
    tokens = np.zeros((len(trainer.host_rows), trainer.config.model.seq_length + 1), np.int32)
    batch, times = trainer.place_batch(tokens, 0), []
    for _ in range(1 + _FORWARD_REPEATS):
        start = time.perf_counter()
        jax.block_until_ready(trainer.evaluate(state, batch))
        times.append(time.perf_counter() - start)
    return min(times[1:])
