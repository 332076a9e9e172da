"""The fp16 loss scale, by Megatron's rules."""

import jax
import jax.numpy as jnp

from jaxgpt.config import OptimizerConfig
from jaxgpt.train.state import Counters


def current_scale(counters: Counters, config: OptimizerConfig, precision: str) -> jax.Array:
    if precision != "fp16":
        return jnp.float32(1)
    return counters.loss_scale if config.loss_scale is None else jnp.float32(config.loss_scale)


def adjust_scale(counters: Counters, finite: jax.Array, config: OptimizerConfig, precision: str) -> Counters:
    if precision != "fp16" or config.loss_scale is not None:
        return counters
    clean_steps = jnp.where(finite, counters.clean_steps + 1, 0)
    hysteresis = jnp.where(finite, counters.hysteresis, counters.hysteresis - 1)
    grows, shrinks = clean_steps >= config.loss_scale_window, ~finite & (hysteresis <= 0)
    scale = counters.loss_scale * jnp.where(grows, 2, jnp.where(shrinks, 0.5, 1))
    return counters._replace(
        loss_scale=jnp.maximum(scale, config.min_loss_scale),
        clean_steps=jnp.where(grows, 0, clean_steps),
        hysteresis=jnp.where(grows, config.hysteresis, hysteresis),
    )
