"""Dropout whose masks are a hash of (seed, sample, layer, site, position), and so the same under every layout.

A few integer operations fuse into the kernels around them, so a mask is never stored: the backward pass hashes again.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_WEYL = np.uint32(0x9E3779B9)


def fold(key: ArrayLike, *values: ArrayLike) -> jax.Array:
    """Mix integers into uint32 keys, with broadcasting: a Weyl step, then MurmurHash3's finaliser."""
    mixed = jnp.asarray(key, jnp.uint32)
    for value in values:
        mixed += (jnp.asarray(value).astype(jnp.uint32) + 1) * _WEYL
        mixed = (mixed ^ (mixed >> 16)) * np.uint32(0x85EBCA6B)
        mixed = (mixed ^ (mixed >> 13)) * np.uint32(0xC2B2AE35)
        mixed ^= mixed >> 16
    return mixed


def advance(keys: jax.Array, offset: ArrayLike) -> jax.Array:
    """Keys for which folding in `value` gives `fold(keys, value + offset)`."""
    return keys + jnp.asarray(offset).astype(jnp.uint32) * _WEYL


def sample_keys(seed: int, sample_numbers: jax.Array) -> jax.Array:
    return fold(0, np.uint32(seed), sample_numbers)


def drop(x: jax.Array, rate: float, keys: jax.Array) -> jax.Array:
    """Zero the elements whose key falls below the rate, and scale the rest."""
    return jnp.where(keys >= np.uint32(int(rate * 2**32)), x * (1 / (1 - rate)), 0)
