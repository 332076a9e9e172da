"""What the three kernels share: their inputs, and a tile of scores with its soft cap, mask and exponent's scale."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpt.kernels.dropout import fold
from jaxgpt.kernels.flash.mosaic import PER_ROW, by_row, load, positions, span
from jaxgpt.kernels.flash.ranges import Ranges
from jaxgpt.kernels.spec import AttentionSpec


class Inputs(NamedTuple):
    """Padded arrays, or inside a kernel references to them. The last three are [rows, heads, length]."""

    q: Any
    k: Any
    v: Any
    d_output: Any = None
    """Only the backward kernels have this and the next two."""
    lse: Any = None
    """In base 2."""
    delta: Any = None
    """Each output's dot product with its gradient."""
    hashes: Any = None
    """Each query's dropout key. None for no dropout."""


class Walk:
    """The tiles that one block meets. Its own positions run down each tile, and the other block's run across."""

    def __init__(self, ranges: Ranges, row: jax.Array, block: jax.Array, *, over_keys: bool):
        self.block, self.over_keys = block, over_keys
        self.steps, self.unmasked = ranges.steps[row, block], ranges.unmasked[row, block]
        self.bounds = load(ranges.bounds.at[row, span(block)], PER_ROW)

    def other(self, step: jax.Array) -> jax.Array:
        """The block that is met at a step."""
        return self.block - step if self.over_keys else self.block + step

    def scores(self, spec: AttentionSpec, products: jax.Array, step: jax.Array) -> jax.Array:
        """Scores in units of `exponent_scale`, and minus infinity where they are masked."""
        scores = jnp.tanh(products * (spec.scale / spec.softcap)) if spec.softcap else products

        def masked() -> jax.Array:
            own, other, bounds = positions(self.block, 0), positions(self.other(step), 1), by_row(self.bounds)
            low, high = (bounds, own) if self.over_keys else (own, bounds)
            return jnp.where((low <= other) & (other <= high), scores, -jnp.inf)

        return lax.cond((step == 0) | (step > self.unmasked), masked, lambda: scores)


def dropout_hashes(spec: AttentionSpec, query_hashes: jax.Array, key_block: jax.Array, key_axis: int) -> jax.Array:
    return fold(query_hashes, spec.stride * positions(key_block, key_axis))


def exponent_scale(spec: AttentionSpec) -> float:
    """A softmax's numerator is `exp2(score * exponent_scale)`."""
    return (spec.softcap or spec.scale) * math.log2(math.e)
