"""From gradients to the next state: schedules, clipping and the optimizer. A non-finite or spiking one is skipped."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxgpt.optim.schedule import Schedule
from jaxgpt.optim.sharded import ShardedOptimizer
from jaxgpt.train.state import CLOCK_BASE, Counters, TrainState
from jaxgpt.util.trees import Tree

Judge = Callable[[Counters, jax.Array], tuple[Counters, dict[str, jax.Array]]]
"""(counters, gradient norm) -> (counters, metrics). The step is skipped if the metric `spike` is true."""


@jax.named_scope("optimizer")
def apply_gradients(
    state: TrainState,
    gradients: Tree,
    samples: jax.Array,
    optimizer: ShardedOptimizer,
    schedule: Schedule,
    clip: float,
    judge: Judge | None = None,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """`samples` is how far the step moves the schedules, and `clip` the greatest norm, or 0."""
    high, low = state.counters.clock
    clock = high.astype(jnp.float32) * CLOCK_BASE + low
    rate, weight_decay = schedule.learning_rate(clock), schedule.weight_decay(clock)

    norm = optax.tree.norm(optimizer.trained(gradients))
    applies, verdict = jnp.isfinite(norm), dict[str, jax.Array]()
    if judge:
        counters, verdict = judge(state.counters, norm)
        state, applies = state._replace(counters=counters), applies & ~verdict["spike"]
    if clip:
        gradients = optax.tree.scale(jnp.minimum(1, clip / (norm + 1e-6)), gradients)

    counters = state.counters._replace(
        clock=jnp.stack([high + (low + samples) // CLOCK_BASE, (low + samples) % CLOCK_BASE])
    )
    stepped = TrainState(*optimizer.update(state.params, state.optimizer, gradients, rate, weight_decay), counters)
    metrics = {"lr": rate, "weight_decay": weight_decay, "grad_norm": norm, "skipped": ~applies}
    return optax.tree.where(applies, stepped, state), metrics | verdict
