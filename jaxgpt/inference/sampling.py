"""From logits to the next token."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpt.errors import UserError

NOT_FINITE = -1
"""Stands for the token of a row whose logits hold NaN or infinity."""


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: temperature, top-k, top-p. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, holds, rule in (
            ("temperature", 0 <= self.temperature < math.inf, "0 (greedy) or more"),
            ("top_k", self.top_k >= 0, "0 (no limit) or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", 0 <= self.seed < 2**32, f"from 0 to {2**32 - 1}"),
        ):
            if not holds:
                raise UserError(f"The {name.replace('_', '-')} must be {rule}, not {getattr(self, name)}.")

    def choose(self, logits: jax.Array, numbers: np.ndarray, step: int) -> np.ndarray:
        """A row's draw comes from (seed, its prompt's number, step), never from its place in a batch or its device."""
        if self.temperature < 1e-20:  # smaller ones are zero to the devices
            return np.asarray(_greedy(logits))
        top_k, top_p = min(self.top_k, logits.shape[-1]), self.top_p if self.top_p < 1 else None
        return np.asarray(_draw(logits, np.uint32(self.seed), numbers, step, float(self.temperature), top_p, top_k))


@jax.jit
def _greedy(logits: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(logits).all(axis=-1), logits.argmax(axis=-1), NOT_FINITE)


@partial(jax.jit, static_argnames="top_k")
def _draw(
    logits: jax.Array, seed: int, numbers: jax.Array, step: int, temperature: float, top_p: float | None, top_k: int
) -> jax.Array:
    def row(logits: jax.Array, number: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), number), step)
        scores = (logits - logits.max()) / temperature
        if top_k:
            scores = jnp.where(scores >= lax.top_k(scores, top_k)[0][-1], scores, -jnp.inf)
        if top_p is not None:
            scores = jnp.where(_nucleus(jax.nn.softmax(scores), top_p), scores, -jnp.inf)
        return jnp.where(jnp.isfinite(logits).all(), jax.random.categorical(key, scores), NOT_FINITE)

    return jax.vmap(row)(logits, numbers)


def _nucleus(chances: jax.Array, mass: float) -> jax.Array:
    """The fewest likeliest tokens that hold `mass`.

    Positive floats are ordered like their bits, so the cut-off can be found a bit at a time, faster than by sorting.
    """
    bits = lax.bitcast_convert_type(chances, jnp.int32)

    def try_bit(place: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (1 << (29 - place))
        held = jnp.where(bits >= higher, chances, 0).sum()
        return jnp.where((held >= mass) & (held > 0), higher, cut)

    return bits >= lax.fori_loop(0, 30, try_bit, jnp.int32(0))
