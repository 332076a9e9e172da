"""Megatron's learning-rate and weight-decay schedules, over a clock that counts samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpt.config import OptimizerConfig
from jaxgpt.optim.batch_sizes import BatchSizes

# What is left of the way down to the minimum, at a share x of the decay.
_SHAPES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "constant": jnp.ones_like,
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + jnp.cos(jnp.pi * x)) / 2,
    "exponential": lambda x: 2 * 0.5**x - 1,
    "minus_sqrt": lambda x: 1 - jnp.sqrt(x),
}


@dataclass(frozen=True)
class Schedule:
    lr: float
    min_lr: float
    warmup_init_lr: float
    warmup_samples: float
    decay_style: str
    decay_samples: int
    wsd_decay_samples: int | None
    wsd_decay_style: str
    start_weight_decay: float
    end_weight_decay: float
    weight_decay_style: str
    weight_decay_samples: int

    def scaled(self, ratio: float) -> "Schedule":
        """Counted in samples of another length."""
        if ratio == 1:
            return self
        return replace(
            self,
            warmup_samples=self.warmup_samples * ratio,
            decay_samples=max(round(self.decay_samples * ratio), 1),
            wsd_decay_samples=self.wsd_decay_samples and max(round(self.wsd_decay_samples * ratio), 1),
            weight_decay_samples=max(round(self.weight_decay_samples * ratio), 1),
        )

    def learning_rate(self, samples: ArrayLike) -> jax.Array:
        t = jnp.asarray(samples, jnp.float32)
        warmup, end = float(self.warmup_samples), float(self.decay_samples)
        if self.decay_style == "inverse-square-root":
            rate = jnp.maximum(self.min_lr, self.lr * jnp.sqrt(max(warmup, 1) / jnp.maximum(t, 1)))
        else:
            is_wsd = self.decay_style == "WSD"
            start = end - (self.wsd_decay_samples or 0) if is_wsd else warmup
            shape = _SHAPES[self.wsd_decay_style if is_wsd else self.decay_style]
            left = shape(jnp.clip((t - start) / (end - start or 1), 0, 1))
            # At the top min_lr must not touch even the last bit, or a branched cool-down would not equal a planned one.
            rate = jnp.where(left == 1, self.lr, self.min_lr + (self.lr - self.min_lr) * left)
        if self.decay_style != "constant":
            rate = jnp.where(t > end, self.min_lr, rate)
        if warmup:
            rate = jnp.where(t <= warmup, self.warmup_init_lr + (self.lr - self.warmup_init_lr) * t / warmup, rate)
        return rate

    def weight_decay(self, samples: ArrayLike) -> jax.Array:
        done = jnp.minimum(jnp.asarray(samples, jnp.float32) / float(self.weight_decay_samples), 1)
        left = _SHAPES[self.weight_decay_style](done)
        return self.end_weight_decay + (self.start_weight_decay - self.end_weight_decay) * left


def make_schedule(
    optimizer: OptimizerConfig, sizes: BatchSizes, total_samples: int, seq_length: int, lead: int = 0, scale: float = 1
) -> Schedule:
    """A length in steps is the samples of those very steps.

    The clock is `lead` samples ahead of the tokens, and counts `scale` samples for each one that the settings name.
    """

    def in_samples(steps: int | None, samples: int | None, tokens: int | None) -> int | None:
        if tokens:
            return max(tokens // seq_length + lead, 1)
        return samples and max(round(samples * scale), 1) if steps is None else sizes.samples_in(steps)

    decay = in_samples(optimizer.decay_iters, optimizer.decay_samples, optimizer.decay_tokens) or total_samples
    warmup = in_samples(optimizer.warmup_iters, optimizer.warmup_samples, optimizer.warmup_tokens)
    last_stretch = in_samples(None, optimizer.wsd_decay_samples, None)
    if optimizer.wsd_decay_tokens is not None:
        last_stretch = max(optimizer.wsd_decay_tokens // seq_length, 1)
    if optimizer.wsd_decay_fraction is not None:
        last_stretch = math.ceil(optimizer.wsd_decay_fraction * decay)
    if optimizer.wsd_decay_iters is not None:
        end = sizes.steps_in(decay)
        last_stretch = sizes.samples_in(end) - sizes.samples_in(end - optimizer.wsd_decay_iters)
    return Schedule(
        lr=optimizer.lr,
        min_lr=optimizer.min_lr,
        warmup_init_lr=optimizer.warmup_init_lr,
        warmup_samples=warmup or (optimizer.warmup_fraction or 0) * decay,
        decay_style=optimizer.decay_style,
        decay_samples=decay,
        wsd_decay_samples=last_stretch,
        wsd_decay_style=optimizer.wsd_decay_style,
        start_weight_decay=optimizer.start_weight_decay,
        end_weight_decay=optimizer.end_weight_decay,
        weight_decay_style=optimizer.weight_decay_style,
        weight_decay_samples=total_samples,
    )
