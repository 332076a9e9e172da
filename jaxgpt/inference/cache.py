"""Forward passes with a key-value cache of [rows, groups, capacity, head size] for each layer.

Every row starts at place 0 and has a length of its own. What lies past that is padding, which is never attended to.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt.inference.network import Cached, Network
from jaxgpt.model.context import make_rows
from jaxgpt.parallel.stack import Tree

Step = tuple[jax.Array, list[Cached]]
"""The logits [rows, vocabulary] of each row's next token, and the cache."""


def prefill(network: Network, tokens: np.ndarray, lengths: np.ndarray, capacity: int) -> Step:
    """Read prompts that are padded on the right."""
    return network.run(_prefill, tokens, lengths, outputs=(network.by_rows, network.by_heads), capacity=capacity)


def extend(network: Network, cache: list[Cached], tokens: np.ndarray, positions: np.ndarray) -> Step:
    """Read one more token in each row. Consumes `cache`."""
    return network.run(_extend, tokens, positions, outputs=(network.by_rows, network.by_heads), cache=cache)


def _prefill(network: Network, weights: Tree, _: None, tokens: jax.Array, lengths: jax.Array, capacity: int) -> Step:
    rows = make_rows(network.config, jnp.arange(tokens.shape[1])[None])

    def remember(_: None, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
        room = [(0, 0), (0, 0), (0, capacity - tokens.shape[1]), (0, 0)]
        return network.attention(q, k, v, rows), tuple(jnp.pad(part.swapaxes(1, 2), room) for part in (k, v))

    x, cache = network.residual(weights, tokens, rows, remember)
    return network.logits(weights, x[jnp.arange(len(x)), lengths - 1]), cache


def _extend(network: Network, weights: Tree, cache: list[Cached], tokens: jax.Array, positions: jax.Array) -> Step:
    def remember(cached: Cached, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Cached]:
        keys, values = (_write(old, new, positions) for old, new in zip(cached, (k, v), strict=True))
        rows, groups, capacity, size = keys.shape
        queries = q.reshape(rows, groups, -1, size)
        scores = jnp.einsum("rgqc,rgkc->rgqk", queries, keys, preferred_element_type=jnp.float32) * size**-0.5
        chances = jax.nn.softmax(scores, where=jnp.arange(capacity) <= positions[:, None, None, None])
        return jnp.einsum("rgqk,rgkc->rgqc", chances.astype(v.dtype), values).reshape(q.shape), (keys, values)

    x, cache = network.residual(
        weights, tokens[:, None], make_rows(network.config, positions[:, None]), remember, cache
    )
    return network.logits(weights, x[:, 0]), cache


def _write(cached: jax.Array, new: jax.Array, positions: jax.Array) -> jax.Array:
    # With rows and groups both indexed, XLA updates the cache in place and transposes nothing.
    rows, groups = jnp.ogrid[: cached.shape[0], : cached.shape[1]]
    return cached.at[rows, groups, positions[:, None]].set(new[:, 0], unique_indices=True)
