"""Context parallelism by all-to-all, as in DeepSpeed Ulysses: around attention, devices trade positions for heads."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxgpt.kernels.spec import AttentionSpec


def all_to_all_attention(
    kernel: Callable[..., jax.Array],
    axes: tuple[str, ...],
    spec: AttentionSpec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: Any,
    keys: Any,
) -> jax.Array:
    """A kernel's call on positions r, r + c, r + 2c... for device r of c, which must divide the heads."""
    (rows, length, heads, size), devices = q.shape, lax.axis_size(axes)

    def to_heads(x: jax.Array) -> jax.Array:
        x = lax.all_to_all(x.reshape(rows, length, devices, -1, size), axes, 2, 2)
        return checkpoint_name(x.reshape(rows, length * devices, -1, size), "qkv")

    k, v = (jnp.repeat(x, devices * groups_each(x.shape[2], devices) // x.shape[2], axis=2) for x in (k, v))
    if documents is not None:
        documents = lax.all_gather(documents, axes, axis=2).reshape(rows, -1)
    if keys is not None:
        keys = keys.reshape(rows, devices, -1)[:, lax.axis_index(axes)]
    mixed = kernel(spec, to_heads(q), to_heads(k), to_heads(v), documents, keys)
    return lax.all_to_all(mixed.reshape(rows, length, devices, -1, size), axes, 2, 2).reshape(rows, length, heads, size)


def groups_each(groups: int, devices: int) -> int:
    """The key-value heads that a device attends with. Where they don't go round, they are repeated."""
    return groups // math.gcd(groups, devices)
