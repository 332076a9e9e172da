"""What surrounds the kernels: padding, and the ranges and dropout keys that they read."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpt.kernels.flash.ranges import BLOCK, key_ranges, query_ranges
from jaxgpt.kernels.passes import Masks, Passes
from jaxgpt.kernels.spec import AttentionSpec

LARGEST_HEAD = 256
"""The width of the widest wgmma."""
_WGMMA_DEPTH = 16
_GRID_LIMIT = 65_535  # CUDA's, in y and z


def padded_head_size(size: int) -> int:
    """The head size at which the kernels work."""
    return size + -size % _WGMMA_DEPTH


def flash_passes(interpret: Any = None) -> Passes:
    """`interpret` is passed on to Pallas."""
    return Passes(partial(_forward, interpret), partial(_backward, interpret))


def _require_servable(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array) -> None:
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


def _pad(x: jax.Array) -> jax.Array:
    """No real query sees a padded key, which comes after it. A padded query has no gradient to pass on."""
    _, length, _, size = x.shape
    return jnp.pad(x, [(0, 0), (0, -length % BLOCK), (0, 0), (0, padded_head_size(size) - size)])


def _pad_positions(x: Any, mode: str = "constant") -> Any:
    return None if x is None else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)], mode)


def _mask(spec: AttentionSpec, q: jax.Array, masks: Masks) -> tuple[int, int, int | None, Any, Any]:
    """The arguments of `key_ranges` and `query_ranges`. The padding joins the last document."""
    (rows, length), (asking, asked) = q.shape[:2], (_pad_positions(x, "edge") for x in masks[:2])
    return rows, length + -length % BLOCK, spec.window, asking, asked


def _forward(interpret: Any, spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks) -> Any:
    from jaxgpt.kernels.flash import forward, scores

    _require_servable(spec, q, k, v)
    _, length, _, size = q.shape
    inputs = scores.Inputs(_pad(q), _pad(k), _pad(v), hashes=_pad_positions(masks.hashes))
    output, lse = forward.attend(spec, inputs, key_ranges(*_mask(spec, q, masks)), interpret)
    return output[:, :length, :, :size], lse[..., :length] * math.log(2)


def _backward(
    interpret: Any, spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks, *rest: jax.Array
) -> Any:
    from jaxgpt.kernels.flash import backward, scores

    (output, lse, d_output), (_, length, _, size) = rest, q.shape
    delta = (d_output.astype(jnp.float32) * output).sum(axis=-1).swapaxes(1, 2)
    vectors = map(_pad_positions, (lse * math.log2(math.e), delta, masks.hashes))
    inputs, mask = scores.Inputs(_pad(q), _pad(k), _pad(v), _pad(d_output), *vectors), _mask(spec, q, masks)
    dq = backward.query_gradient(spec, inputs, key_ranges(*mask), interpret)
    dk, dv = backward.key_value_gradients(spec, inputs, query_ranges(*mask), interpret)
    return tuple(x[:, :length, :, :size] for x in (dq, dk, dv))
