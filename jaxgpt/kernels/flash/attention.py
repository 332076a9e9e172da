"""What surrounds the kernels: padding, the ranges and dropout keys that they read, and the rule for the gradient."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxgpt.kernels.dropout import fold
from jaxgpt.kernels.flash.ranges import BLOCK, key_ranges, query_ranges
from jaxgpt.kernels.spec import AttentionSpec

LARGEST_HEAD = 256
"""The width of the widest wgmma."""
_WGMMA_DEPTH = 16
_GRID_LIMIT = 65_535  # CUDA's, in y and z


def padded_head_size(size: int) -> int:
    """The head size at which the kernels work."""
    return size + -size % _WGMMA_DEPTH


def flash_attention(
    spec: AttentionSpec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None,
    keys: jax.Array | None,
    interpret: Any = None,
) -> jax.Array:
    """Causal attention over the arrays that `AttentionSpec` describes. `interpret` is passed on to Pallas.

    The output and its log-sum-exp are named "attention", for a checkpoint policy to keep.
    """
    rows, _, heads, size = q.shape
    if q.dtype not in (jnp.bfloat16, jnp.float16) or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"Flash attention takes all bf16 or all fp16, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if size > LARGEST_HEAD:
        raise ValueError(f"Flash attention takes a head size of at most {LARGEST_HEAD}, not {size}.")
    if heads % k.shape[2]:
        raise ValueError(f"Flash attention can't share {heads} heads evenly among {k.shape[2]} groups.")
    if max(rows, heads) > _GRID_LIMIT:
        raise ValueError(f"Flash attention takes at most {_GRID_LIMIT} rows and heads, not {rows} and {heads}.")
    if spec.scale <= 0:
        raise ValueError(f"Flash attention takes a positive scale, not {spec.scale}.")
    return _attention(spec, interpret, q, k, v, documents, keys if spec.dropout else None)


def _pad(x: jax.Array) -> jax.Array:
    """No real query sees a padded key, which comes after it. A padded query has no gradient to pass on."""
    _, length, _, size = x.shape
    return jnp.pad(x, [(0, 0), (0, -length % BLOCK), (0, 0), (0, padded_head_size(size) - size)])


def _pad_positions(x: jax.Array, mode: str = "constant") -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)], mode)


def _mask(spec: AttentionSpec, q: jax.Array, documents: jax.Array | None) -> tuple[int, int, int | None, Any]:
    """The arguments of `key_ranges` and `query_ranges`. The padding joins the last document."""
    rows, length = q.shape[:2]
    return rows, length + -length % BLOCK, spec.window, None if documents is None else _pad_positions(documents, "edge")


def _query_hashes(keys: jax.Array | None, length: int) -> jax.Array | None:
    """`fold(key, i)` as [rows, heads, padded length], which leaves a kernel only `j` to fold in."""
    return None if keys is None else fold(keys[..., None], jnp.arange(length + -length % BLOCK))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    spec: AttentionSpec, interpret: Any, q: jax.Array, k: jax.Array, v: jax.Array, documents: Any, keys: Any
) -> jax.Array:
    return _forward(spec, interpret, q, k, v, documents, keys)[0]


def _forward(
    spec: AttentionSpec, interpret: Any, q: jax.Array, k: jax.Array, v: jax.Array, documents: Any, keys: Any
) -> Any:
    from jaxgpt.kernels.flash import forward, scores

    _, length, _, size = q.shape
    inputs = scores.Inputs(_pad(q), _pad(k), _pad(v), hashes=_query_hashes(keys, length))
    output, lse = forward.attend(spec, inputs, key_ranges(*_mask(spec, q, documents)), interpret)
    output = checkpoint_name(output[:, :length, :, :size], "attention")
    lse = checkpoint_name(lse[..., :length], "attention")
    return output, (q, k, v, documents, keys, output, lse)


def _backward(spec: AttentionSpec, interpret: Any, kept: Any, d_output: jax.Array) -> Any:
    from jaxgpt.kernels.flash import backward, scores

    q, k, v, documents, keys, output, lse = kept
    _, length, _, size = q.shape
    delta = (d_output.astype(jnp.float32) * output).sum(axis=-1).swapaxes(1, 2)
    lse, delta, hashes = _pad_positions(lse), _pad_positions(delta), _query_hashes(keys, length)
    inputs = scores.Inputs(_pad(q), _pad(k), _pad(v), _pad(d_output), lse, delta, hashes)
    mask = _mask(spec, q, documents)
    dq = backward.query_gradient(spec, inputs, key_ranges(*mask), interpret)
    dk, dv = backward.key_value_gradients(spec, inputs, query_ranges(*mask), interpret)
    return *(x[:, :length, :, :size] for x in (dq, dk, dv)), None, None


_attention.defvjp(_forward, _backward)
