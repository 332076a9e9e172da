"""Causal attention a block at a time, in plain JAX and in memory linear in the sequence length.

It follows FlashAttention's maths: a running softmax forward, and probabilities rebuilt from their log-sum backward.
Blocks above the diagonal or outside the window are never computed.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpt.kernels.dropout import drop, fold
from jaxgpt.kernels.passes import Masks, Passes
from jaxgpt.kernels.spec import AttentionSpec

_MASKED = -1e30


def block_size(length: int) -> int:
    """Small enough to skip a good share of the square, large enough for efficient matmuls."""
    blocks = -(-length // min(max(length // 4, 64), 512))
    return -(-length // blocks)


def blockwise_passes(block: int | None = None) -> Passes:
    return Passes(partial(_forward, block), partial(_backward, block))


class _Blocks:
    """The inputs as [block, rows, groups, (heads of the group x) positions, size], and what a pair of blocks needs."""

    def __init__(
        self, block: int | None, spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks
    ) -> None:
        size = block or block_size(q.shape[1])
        self.length, self.groups, self.size, self.spec = q.shape[1], k.shape[2], size, spec
        self.q, self.k, self.v = self.cut(q), self.cut(k), self.cut(v)
        self.documents = [self._pad(x).reshape(len(q), -1, size).swapaxes(0, 1) for x in masks[:2] if x is not None]
        self.per_group = q.shape[2] // self.groups
        self.hashes = None if masks.hashes is None else self.cut(masks.hashes.swapaxes(1, 2)[..., None])
        # The diagonal comes first, so that every row's running maximum starts from a score that is not masked.
        reach = -(-((spec.window or self.length) - 1) // size)
        queries, back = np.nonzero(np.tri(len(self.q), min(reach + 1, len(self.q)), dtype=bool))
        self.pairs = np.stack([queries, queries - back], axis=1, dtype=np.int32)

    def _pad(self, x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, -self.length % self.size)] + [(0, 0)] * (x.ndim - 2))

    def cut(self, x: jax.Array) -> jax.Array:
        rows, _, heads, channels = x.shape
        x = self._pad(x).reshape(rows, -1, self.size, self.groups, heads // self.groups, channels)
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(x.shape[1], rows, self.groups, -1, channels)

    def join(self, x: jax.Array) -> jax.Array:
        blocks, rows, _, _, channels = x.shape
        x = x.reshape(blocks, rows, self.groups, -1, self.size, channels).transpose(1, 0, 4, 2, 3, 5)
        return x.reshape(rows, blocks * self.size, -1, channels)[:, : self.length]

    def _positions(self, i: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        places = jnp.arange(self.size)
        return i * self.size + jnp.tile(places, self.per_group)[:, None], j * self.size + places

    def scores(self, i: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """The masked scores, and their slope in the products of queries and keys."""
        (asking, asked), scale, cap = self._positions(i, j), self.spec.scale, self.spec.softcap
        visible = asking >= asked
        if self.spec.window:
            visible &= asking - asked < self.spec.window
        if self.documents:
            own = jnp.tile(self.documents[0][i], (1, self.per_group))
            visible &= own[:, None, :, None] == self.documents[1][j][:, None, None, :]
        scores = scale * _product("rgqc,rgkc->rgqk", self.q[i], self.k[j])
        if not cap:
            return jnp.where(visible, scores, _MASKED), scale
        tanh = jnp.tanh(scores / cap)
        return jnp.where(visible, cap * tanh, _MASKED), scale * (1 - tanh * tanh)

    def drop(self, x: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        if self.hashes is None:
            return x
        return drop(x, self.spec.dropout, fold(self.hashes[i], self.spec.stride * self._positions(i, j)[1]))


def _product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _put(stack: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(stack, value, index, 0)


def _forward(block: int | None, spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks) -> Any:
    blocks = _Blocks(block, spec, q, k, v, masks)

    def one_pair(carry: Any, pair: Any) -> Any:
        (largest, total, mixed), (i, j) = carry, pair
        scores, _ = blocks.scores(i, j)
        new_largest = jnp.maximum(largest[i], scores.max(axis=-1))
        weights, fade = jnp.exp(scores - new_largest[..., None]), jnp.exp(largest[i] - new_largest)
        values = _product("rgqk,rgkc->rgqc", blocks.drop(weights, i, j), blocks.v[j])
        total = _put(total, i, fade * total[i] + weights.sum(axis=-1))
        return (_put(largest, i, new_largest), total, _put(mixed, i, fade[..., None] * mixed[i] + values)), None

    per_query = blocks.q.shape[:-1]
    start = (jnp.full(per_query, _MASKED, jnp.float32), jnp.zeros(per_query), jnp.zeros(blocks.q.shape))
    (largest, total, mixed), _ = lax.scan(one_pair, start, blocks.pairs)
    log_total = blocks.join((largest + jnp.log(total))[..., None])[..., 0].swapaxes(1, 2)
    return blocks.join(mixed / total[..., None]).astype(q.dtype), log_total


def _backward(
    block: int | None, spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks, *rest: jax.Array
) -> Any:
    blocks, (output, log_total, d_output) = _Blocks(block, spec, q, k, v, masks), rest
    log_total = blocks.cut(log_total.swapaxes(1, 2)[..., None])
    expected = blocks.cut((d_output.astype(jnp.float32) * output).sum(axis=-1, keepdims=True))
    d_output = blocks.cut(d_output)

    def one_pair(carry: Any, pair: Any) -> Any:
        (dq, dk, dv), (i, j) = carry, pair
        scores, slope = blocks.scores(i, j)
        weights = jnp.exp(scores - log_total[i])
        d_weights = blocks.drop(_product("rgqc,rgkc->rgqk", d_output[i], blocks.v[j]), i, j)
        d_scores = slope * weights * (d_weights - expected[i])
        dq = _put(dq, i, dq[i] + _product("rgqk,rgkc->rgqc", d_scores, blocks.k[j]))
        dk = _put(dk, j, dk[j] + _product("rgqk,rgqc->rgkc", d_scores, blocks.q[i]))
        dv = _put(dv, j, dv[j] + _product("rgqk,rgqc->rgkc", blocks.drop(weights, i, j), d_output[i]))
        return (dq, dk, dv), None

    start = tuple(jnp.zeros(x.shape, jnp.float32) for x in (blocks.q, blocks.k, blocks.v))
    gradients, _ = lax.scan(one_pair, start, blocks.pairs)
    return tuple(blocks.join(gradient).astype(q.dtype) for gradient in gradients)
