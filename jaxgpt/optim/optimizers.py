"""Clipping and AdamW over the global arrays. A non-finite gradient changes nothing."""

import jax
import jax.numpy as jnp
import optax

from jaxgpt.config import OptimizerConfig
from jaxgpt.optim.schedule import Schedule
from jaxgpt.parallel.stack import Tree
from jaxgpt.train.state import CLOCK_BASE, TrainState


def apply_gradients(
    state: TrainState, gradients: Tree, samples: jax.Array, decays: Tree, config: OptimizerConfig, schedule: Schedule
) -> tuple[TrainState, dict[str, jax.Array]]:
    """`decays` says which parameters have weight decay; `samples` is how far the step moves the schedules."""
    counters = state.counters
    high, low = counters.clock
    clock = high.astype(jnp.float32) * CLOCK_BASE + low
    rate, weight_decay = schedule.learning_rate(clock), schedule.weight_decay(clock)

    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(norm)
    if config.clip_grad:
        gradients = optax.tree.scale(jnp.minimum(1, config.clip_grad / (norm + 1e-6)), gradients)

    adamw = optax.adamw(rate, config.beta1, config.beta2, config.eps, weight_decay=weight_decay, mask=decays)
    moments = optax.ScaleByAdamState(counters.adam_steps, state.mu, state.nu)
    _, *stateless = adamw.init(state.params)
    updates, (moments, *_) = adamw.update(gradients, (moments, *stateless), state.params)

    advanced = counters._replace(
        adam_steps=moments.count,
        clock=jnp.stack([high + (low + samples) // CLOCK_BASE, (low + samples) % CLOCK_BASE]),
    )
    stepped = TrainState(optax.apply_updates(state.params, updates), moments.mu, moments.nu, advanced)
    metrics = {"lr": rate, "weight_decay": weight_decay, "grad_norm": norm, "skipped": ~finite}
    return optax.tree.where(finite, stepped, state), metrics
