"""The rule that skips a step whose loss or gradient norm is far above those of the steps before it.

The limit is OLMo's: some standard deviations above the mean of a window. As in ZClip, a spike joins the window at the
limit and not at its own height, so one spike can't hide the next, and noisier steps widen the limit.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt.config import TrainConfig
from jaxgpt.train.state import Counters

SPIKE_COUNTERS = ("spike_window", "spike_window_steps", "spikes_in_a_row")
# As a share of the mean. In a window of equal values, rounding would pass for a spike.
_LEAST_DEVIATION = 1e-3


def initial_spike_counters(window: int) -> dict[str, np.ndarray]:
    values = np.zeros((window, 2), np.float32), np.array(0, np.int32), np.array(0, np.int32)
    return dict(zip(SPIKE_COUNTERS, values, strict=True))


def judge_step(
    config: TrainConfig, loss: jax.Array, counters: Counters, norm: jax.Array
) -> tuple[Counters, dict[str, jax.Array]]:
    """The counters after this step, and its metrics: whether it is a `spike` to skip, and the limits that it had."""
    window, steps, in_a_row = (getattr(counters, name) for name in SPIKE_COUNTERS)
    filled = (jnp.arange(len(window)) < steps)[:, None]
    mean, deviation = window.mean(axis=0, where=filled), window.std(axis=0, where=filled)
    limits = mean + config.spike_deviations * jnp.maximum(deviation, _LEAST_DEVIATION * mean)
    limits = jnp.where(2 * steps >= len(window), limits, jnp.inf)

    values = jnp.stack([loss, norm])
    finite = jnp.isfinite(values).all()
    is_high = finite & (values > limits).any()
    spike = is_high & (in_a_row < config.max_skipped_spikes)
    is_new_level = is_high & ~spike
    after = (
        jnp.concatenate([jnp.where(spike & (values > limits), limits, values)[None], window[:-1]]),
        jnp.where(is_new_level, 1, jnp.minimum(steps + 1, len(window))),
        jnp.where(spike, in_a_row + 1, 0),
    )
    changes = {
        name: jnp.where(finite, new, getattr(counters, name)) for name, new in zip(SPIKE_COUNTERS, after, strict=True)
    }
    return counters._replace(**changes), {"spike": spike, "loss_limit": limits[0], "grad_norm_limit": limits[1]}
