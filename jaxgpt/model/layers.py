"""Parameters, linears, norms and activations.

Weights are (in, out). Tokens share one axis wherever a matmul is near: XLA then folds biases, GELU and residuals into
cuBLASLt's calls, and transposes nothing.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxgpt.config import ModelConfig
from jaxgpt.errors import UserError
from jaxgpt.kernels.matmul import matmuls
from jaxgpt.model.context import Context, memory_passes
from jaxgpt.model.sections import Sections, split_sections
from jaxgpt.parallel.declaration import ROLES, Declaration
from jaxgpt.parallel.sbp import B, P, Placement, S, Sbp, Split


def parameter(
    value: jax.Array,
    role: str,
    placement: Sbp = B,
    *,
    gradient: Sbp = B,
    fp32: bool | None = None,
    units: int | None = None,
) -> nnx.Param:
    """A parameter that says what it is. `Declaration` has the meanings; the placements are on the tensor axis."""
    shape = jnp.shape(value)
    if role not in ROLES:
        raise UserError(f"A parameter's role must be one of {', '.join(ROLES)}, not {role!r}.")
    if isinstance(placement, Split) and -len(shape) <= placement.dimension < len(shape) and gradient == B:
        placement, size = S(placement.dimension % len(shape)), shape[placement.dimension]
        if (units := size if units is None else units) and size % units:
            raise UserError(f"units={units} must divide the split dimension of a parameter, which has {size}.")
    elif placement != B or gradient not in (B, P) or units:
        raise UserError(
            f"A parameter of shape {shape} is B, with a gradient of B or P, or else S of one of its dimensions, with "
            f"units if need be. This one is {placement}, with gradient={gradient} and units={units}."
        )
    fp32 = role in ("gain", "bias") if fp32 is None else fp32
    declared = Declaration(shape, role, Placement(tensor=placement), Placement(tensor=gradient), fp32, units or 0)
    return nnx.Param(value, declaration=declared)


def normal(shape: tuple[int, ...], deviation: float, rngs: nnx.Rngs) -> jax.Array:
    return deviation * jax.random.normal(rngs.params(), shape)


def _of_a_linear(value: nnx.Param, sections: Sections = ()) -> nnx.Param:
    declared = dataclasses.replace(value.declaration, sections=sections, is_linear=True)
    return nnx.Param(value[...], declaration=declared)


def flat(x: jax.Array) -> jax.Array:
    """[tokens, channels]"""
    return x.reshape(-1, x.shape[-1])


@jax.custom_vjp
def _add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """Added in the compute precision, which cuBLAS fuses into the matmul. The gradient is summed in fp32."""
    return y + bias.astype(y.dtype)


def _add_bias_backward(_: None, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    # This changes no value. It lets XLA sum in the pass that makes `dy`, with no fp32 copy between the two.
    dy = lax.reduce_precision(dy, jnp.finfo(dy.dtype).nexp, jnp.finfo(dy.dtype).nmant)
    return dy, dy.sum(axis=0, dtype=jnp.float32)


_add_bias.defvjp(lambda y, bias: (_add_bias(y, bias), None), _add_bias_backward)


class ColumnLinear(nnx.Module):
    """From the residual stream to S(-1): each device computes some of the outputs, in whole `units`."""

    def __init__(
        self, config: ModelConfig, outputs: int, rngs: nnx.Rngs, *, units: int | None = None, sections: Sections = ()
    ) -> None:
        self.sections = sections
        weight = normal((config.hidden_size, outputs), config.init_method_std, rngs)
        self.weight = _of_a_linear(parameter(weight, "matrix", S(1), units=units), sections)
        bias = _of_a_linear(parameter(jnp.zeros(outputs), "bias", S(0), units=units), sections)
        self.bias = bias if config.bias else None

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        x = context.to_columns(x)
        return self.multiply(x, context)[0].reshape(*x.shape[:-1], -1)

    def multiply(self, x: jax.Array, context: Context) -> list[jax.Array]:
        """After `to_columns`. It gives one [tokens, outputs] for each of `sections`."""
        # Training hands the sections over apart. Inference has few tokens, and so splits the outputs instead.
        ys = matmuls(flat(x), jax.tree.leaves(self.weight), context.fp8)
        if self.bias is not None:
            ys = list(map(_add_bias, ys, jax.tree.leaves(self.bias)))
        return list(split_sections(ys[0], self.sections)) if len(ys) < len(self.sections) else ys


class RowLinear(nnx.Module):
    """From S(-1) to the residual stream: each device multiplies some of the inputs, and the parts are summed."""

    def __init__(self, config: ModelConfig, inputs: int, rngs: nnx.Rngs, *, units: int | None = None) -> None:
        weight = normal((inputs, config.hidden_size), config.init_method_std / (2 * config.num_layers) ** 0.5, rngs)
        self.weight = _of_a_linear(parameter(weight, "matrix", S(0), units=units))
        self.bias = parameter(jnp.zeros(config.hidden_size), "bias") if config.bias else None

    def __call__(self, x: jax.Array, context: Context, forward_x: jax.Array | None = None) -> jax.Array:
        """`x` is [rows, length, inputs], or [tokens, inputs]. `forward_x` is as for `matmuls`."""
        (partial,) = matmuls(flat(x).astype(context.dtype), [self.weight[...]], context.fp8, forward_x)
        y = context.from_rows(partial.reshape(-1, context.positions.shape[1], partial.shape[-1]))
        return y if self.bias is None else _add_bias(flat(y), self.bias[...]).reshape(y.shape)


class Norm(nnx.Module):
    """The model's norm over the last dimension, computed in fp32. `gradient=P` is for one within a split branch."""

    def __init__(self, config: ModelConfig, size: int | None = None, *, gradient: Sbp = B) -> None:
        self.config, size = config, size or config.hidden_size
        self.gain = parameter(jnp.full(size, 0.0 if config.zero_centered_gain else 1.0), "gain", gradient=gradient)
        self.bias = parameter(jnp.zeros(size), "bias", gradient=gradient) if config.norm_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        config, bias = self.config, None if self.bias is None else self.bias[...]
        gain = self.gain[...] + 1 if config.zero_centered_gain else self.gain[...]
        y = _norm(flat(x), gain, bias, config.normalization == "layernorm", config.norm_epsilon)
        return memory_passes(y, 11).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _norm(x: jax.Array, gain: jax.Array, bias: jax.Array | None, centers: bool, epsilon: float) -> jax.Array:
    y = x.astype(jnp.float32)
    if centers:
        y -= _mean(y)
    y = y * lax.rsqrt(_mean(y * y) + epsilon) * gain
    return (y if bias is None else y + bias).astype(x.dtype)


def _norm_backward(centers: bool, epsilon: float, kept: Any, dy: jax.Array) -> Any:
    """Two passes: one for each token's means, and one for the gradient and the sums over tokens."""
    x, gain, bias = kept
    # Measured from one of the token's own values, the variance survives a large mean without a pass to find that.
    origin = x[:, :1].astype(jnp.float32) if centers else 0.0
    wide, scaled = x.astype(jnp.float32) - origin, dy * gain
    mean, mean_scaled = (_mean(wide), _mean(scaled)) if centers else (0.0, 0.0)
    inverse = lax.rsqrt(jnp.maximum(_mean(wide * wide) - mean * mean, 0) + epsilon)
    along = (_mean(scaled * wide) - mean * mean_scaled) * inverse

    # Without the barrier, XLA writes fp32 products for the passes to share.
    x, dy, (center, inverse, along) = lax.optimization_barrier((x, dy, (origin + mean, inverse, along)))
    unit, dy = (x.astype(jnp.float32) - center) * inverse, dy.astype(jnp.float32)
    dx = inverse * (dy * gain - mean_scaled - unit * along)
    return dx.astype(x.dtype), (dy * unit).sum(axis=0), None if bias is None else dy.sum(axis=0)


_norm.defvjp(lambda x, gain, bias, *kind: (_norm(x, gain, bias, *kind), (x, gain, bias)), _norm_backward)


def _mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=-1, keepdims=True)


@jax.named_scope("activation")
def activate(name: str, up: jax.Array, gate: jax.Array | None = None) -> jax.Array:
    """The MLP's nonlinearity, computed in fp32."""
    wide = up.astype(jnp.float32)
    if gate is not None:
        y, passes = jax.nn.silu(gate.astype(jnp.float32)) * wide, 9
    else:
        y, passes = (gelu_tanh(wide), 4) if name == "gelu_tanh" else (jax.nn.gelu(wide, approximate=False), 6)
    return memory_passes(y.astype(up.dtype), passes)


_GELU_LINEAR = (2 / math.pi) ** 0.5
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@jax.custom_jvp
def gelu_tanh(x: jax.Array) -> jax.Array:
    """Its value and its slope share no transcendental, or XLA would write that to memory in fp32."""
    return x * jax.nn.sigmoid(2 * x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


def _gelu_slope(x: jax.Array) -> jax.Array:
    tanh = jnp.tanh(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
    return (1 + tanh) / 2 * (1 + x * (1 - tanh) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x))


gelu_tanh.defjvps(lambda dx, _, x: dx * _gelu_slope(x))
