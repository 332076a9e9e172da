"""Forward passes with a key-value cache of [rows, groups, capacity, head size] for each attention.

Every row starts at place 0 and has a length of its own. What lies past that is padding, which is never attended to.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt.inference.network import Network
from jaxgpt.kernels.spec import AttentionSpec
from jaxgpt.util.trees import Tree

Step = tuple[jax.Array, Tree]
"""The logits [rows, vocabulary] of each row's next token, and the cache."""


def prefill(network: Network, tokens: np.ndarray, lengths: np.ndarray, capacity: int) -> Step:
    """Read prompts that are padded on the right."""
    return network.run(_prefill, tokens, lengths, outputs=(network.by_rows, network.by_heads), capacity=capacity)


def extend(network: Network, cache: Tree, tokens: np.ndarray, positions: np.ndarray) -> Step:
    """Read one more token in each row. Consumes `cache`."""
    return network.run(_extend, tokens, positions, outputs=(network.by_rows, network.by_heads), cache=cache)


def _prefill(network: Network, weights: Tree, _: None, tokens: jax.Array, lengths: jax.Array, capacity: int) -> Step:
    def remember(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, _: None) -> tuple[jax.Array, Any]:
        room = [(0, 0), (0, 0), (0, capacity - tokens.shape[1]), (0, 0)]
        return network.kernel(spec, q, k, v, None, None), tuple(jnp.pad(part.swapaxes(1, 2), room) for part in (k, v))

    context = network.make_context(jnp.arange(tokens.shape[1])[None], remember=remember)
    x, cache = network.gpt(weights, tokens, context)
    return network.logits(weights, x[jnp.arange(len(x)), lengths - 1], context), cache


def _extend(network: Network, weights: Tree, cache: Tree, tokens: jax.Array, positions: jax.Array) -> Step:
    def remember(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, cached: Any) -> tuple[jax.Array, Any]:
        keys, values = (_write(old, new, positions) for old, new in zip(cached, (k, v), strict=True))
        rows, groups, capacity, size = keys.shape
        queries = q.reshape(rows, groups, -1, size)
        scores = jnp.einsum("rgqc,rgkc->rgqk", queries, keys, preferred_element_type=jnp.float32) * spec.scale
        if spec.softcap:
            scores = spec.softcap * jnp.tanh(scores / spec.softcap)
        ages = positions[:, None, None, None] - jnp.arange(capacity)
        chances = jax.nn.softmax(scores, where=(ages >= 0) & (ages < (spec.window or capacity)))
        return jnp.einsum("rgqk,rgkc->rgqc", chances.astype(v.dtype), values).reshape(q.shape), (keys, values)

    context = network.make_context(positions[:, None], remember=remember)
    x, cache = network.gpt(weights, tokens[:, None], context, cache)
    return network.logits(weights, x[:, 0], context), cache


def _write(cached: jax.Array, new: jax.Array, positions: jax.Array) -> jax.Array:
    # With rows and groups both indexed, XLA updates the cache in place and transposes nothing.
    rows, groups = jnp.ogrid[: cached.shape[0], : cached.shape[1]]
    return cached.at[rows, groups, positions[:, None]].set(new[:, 0], unique_indices=True)
