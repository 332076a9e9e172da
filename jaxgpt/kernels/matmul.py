"""A layer's matmuls, in the compute precision or in fp8, written so that XLA gives all three products to cuBLASLt.

fp8 keeps no state. Each operand is scaled by the power of two that just fits its largest value on this device, so
scaling is exact, and another scale changes only what underflows.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

LINEAR = "linear"
"""The scope of these matmuls, in a trace or a compiled program."""
_GRADIENT_TYPES = {"hybrid": jnp.float8_e5m2, "e4m3": jnp.float8_e4m3fn}
_VALUE_TYPE = jnp.float8_e4m3fn
_EXPONENT_BITS, _MANTISSA_BITS = 0x7F800000, 0x007FFFFF


def matmuls(
    x: jax.Array, weights: Sequence[jax.Array], fp8: str | None = None, forward_x: jax.Array | None = None
) -> list[jax.Array]:
    """[tokens, inputs] times each [inputs, outputs], in the type of `x`. A weight's gradient has the weight's type.

    `forward_x` is `x` again, computed another way, and only the forward pass reads it.
    """
    with jax.named_scope(LINEAR):
        return _matmuls(x, x if forward_x is None else forward_x, list(weights), fp8)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _matmuls(x: jax.Array, forward_x: jax.Array, weights: list[jax.Array], fp8: str | None) -> list[jax.Array]:
    return _forward(x, forward_x, weights, fp8)[0]


def _forward(x: jax.Array, forward_x: jax.Array, weights: list[jax.Array], fp8: str | None) -> Any:
    operands, scales = [forward_x, *(weight.astype(x.dtype) for weight in weights)], None
    if fp8:
        operands[0] = _in_memory(operands[0])
        scales = [checkpoint_name(_scale(operand, _VALUE_TYPE), "fp8_scale") for operand in operands]
        operands = [_through(operand, _VALUE_TYPE, scale) for operand, scale in zip(operands, scales, strict=True)]
    return [operands[0] @ weight for weight in operands[1:]], (x, weights, scales)


def _backward(fp8: str | None, kept: Any, dys: list[jax.Array]) -> Any:
    x, weights, scales = kept
    operands, precision = [x, *(weight.astype(x.dtype) for weight in weights)], None
    if fp8:
        precision = lax.Precision.HIGHEST  # turns cuBLASLt's fast, coarse accumulation off
        operands = [_through(operand, _VALUE_TYPE, scale) for operand, scale in zip(operands, scales, strict=True)]
        dys = [_through(dy, _GRADIENT_TYPES[fp8], _scale(dy, _GRADIENT_TYPES[fp8])) for dy in map(_in_memory, dys)]

    def product(a: jax.Array, b: jax.Array, over: int, dtype: DTypeLike) -> jax.Array:
        return lax.dot_general(a, b, (((over,), (over,)), ((), ())), precision, dtype)

    dx = functools.reduce(operator.add, (product(dy, w, 1, x.dtype) for dy, w in zip(dys, operands[1:], strict=True)))
    return dx, None, [product(operands[0], dy, 0, weight.dtype) for dy, weight in zip(dys, weights, strict=True)]


_matmuls.defvjp(_forward, _backward)


def _in_memory(x: jax.Array) -> jax.Array:
    """It is read twice, and XLA would write an fp32 part of its making for the two passes to share."""
    return lax.optimization_barrier(x)


@jax.named_scope("fp8")
def _scale(x: jax.Array, fp8_type: DTypeLike) -> jax.Array:
    """The least power of two that brings `x` into range. It is infinite if `x` is, so that an overflow is seen."""
    ratio = jnp.abs(x).max().astype(jnp.float32) / float(jnp.finfo(fp8_type).max)
    ratio = jnp.maximum(ratio, max(float(jnp.finfo(x.dtype).tiny), 2.0**-100))
    rounded_up = (lax.bitcast_convert_type(ratio, jnp.int32) + _MANTISSA_BITS) & _EXPONENT_BITS
    return jnp.where(jnp.isfinite(ratio), lax.bitcast_convert_type(rounded_up, jnp.float32), jnp.inf)


@jax.named_scope("fp8")
def _through(x: jax.Array, fp8_type: DTypeLike, scale: jax.Array) -> jax.Array:
    """To fp8 and back. XLA folds the way back into cuBLASLt's fp8 call."""
    largest = float(jnp.finfo(fp8_type).max)  # a recomputed value may be a rounding above the one that was measured
    quantized = jnp.clip(x.astype(jnp.float32) / scale, -largest, largest).astype(fp8_type)
    return quantized.astype(x.dtype) * scale.astype(x.dtype)
