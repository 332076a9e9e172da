"""The head's matmul and the cross-entropy, fused in chunks of tokens over a split vocabulary.

The full logits never exist. In training each chunk's gradient is taken while its logits are at hand, so nothing is
computed twice.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpt.parallel import sbp
from jaxgpt.parallel.sbp import Axes, B, P

LOGITS_PER_CHUNK = 2**28


def chunk_tokens(tokens: int, vocabulary_rows: int) -> int:
    """The tokens in a chunk: equal shares, and a power of two of them, which usually needs no padding."""
    chunks = 1 << (-(-tokens * vocabulary_rows // LOGITS_PER_CHUNK) - 1).bit_length()
    return -(-tokens // chunks)


def split_logits(features: jax.Array, table: jax.Array, vocab_size: int, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """This device's logits in fp32, with padding at minus infinity, and the token ids that they stand for."""
    ids = sbp.index(axes) * len(table) + jnp.arange(len(table))
    logits = jnp.einsum("...h,vh->...v", features, table).astype(jnp.float32)
    return jnp.where(ids < vocab_size, logits, -jnp.inf), ids


def cross_entropy(logits: jax.Array, is_label: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and the log of its softmax's denominator."""
    largest = sbp.maximum(logits.max(axis=-1), axes)
    sums = jnp.stack([jnp.exp(logits - largest[..., None]).sum(axis=-1), jnp.where(is_label, logits, 0).sum(axis=-1)])
    denominator, label_logit = sbp.convert(sums, axes, P, B)
    normalizer = largest + jnp.log(denominator)
    return normalizer - label_logit, normalizer


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def weighted_loss(
    features: jax.Array, table: jax.Array, labels: jax.Array, weights: jax.Array, vocab_size: int, axes: Axes
) -> jax.Array:
    """The sum over tokens of weight x loss. Put any loss scale in the weights, since fp16 needs it inside."""
    return _forward(features, table, labels, weights, vocab_size, axes, gradients=False)[0]


def _forward(
    features: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    vocab_size: int,
    axes: Axes,
    gradients: bool = True,
) -> tuple[jax.Array, Any]:
    tokens = labels.size
    size = chunk_tokens(tokens, len(table))

    def in_chunks(x: jax.Array) -> jax.Array:
        x = x.reshape(tokens, *x.shape[labels.ndim :])
        return jnp.pad(x, [(0, -tokens % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    def one_chunk(d_table: Any, chunk: Any) -> Any:
        features, labels, weights = chunk
        logits, ids = split_logits(features, table, vocab_size, axes)
        is_label = ids == labels[:, None]
        losses, normalizer = cross_entropy(logits, is_label, axes)
        loss = (weights * losses).sum()
        if not gradients:
            return None, (loss, None)
        d_logits = (weights[:, None] * (jnp.exp(logits - normalizer[:, None]) - is_label)).astype(table.dtype)
        d_table += jnp.einsum("tv,th->vh", d_logits, features, preferred_element_type=jnp.float32)
        return d_table, (loss, d_logits @ table)

    start = jnp.zeros(table.shape, jnp.float32) if gradients else None
    d_table, (losses, d_features) = lax.scan(one_chunk, start, jax.tree.map(in_chunks, (features, labels, weights)))
    if d_table is None:
        return losses.sum(), None
    d_features = d_features.reshape(-1, features.shape[-1])[:tokens].reshape(features.shape)
    return losses.sum(), (d_features, d_table)


def _backward(vocab_size: int, axes: Axes, found: Any, d_loss: jax.Array) -> Any:
    d_features, d_table = found
    return (d_loss * d_features).astype(d_features.dtype), (d_loss * d_table).astype(d_features.dtype), None, None


weighted_loss.defvjp(_forward, _backward)
