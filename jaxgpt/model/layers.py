"""Linears, norms and GELU. A parameter declares its placement on the tensor axis as `sbp`. Weights are (in, out)."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from jaxgpt.config import ModelConfig
from jaxgpt.parallel.mesh import Layout
from jaxgpt.parallel.sbp import B, Placement, S, Sbp


def normal(shape: tuple[int, ...], deviation: float, tensor: Sbp, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(deviation * jax.random.normal(rngs.params(), shape), sbp=Placement(tensor=tensor))


def filled(size: int, value: float, tensor: Sbp = B) -> nnx.Param:
    return nnx.Param(jnp.full(size, value, jnp.float32), sbp=Placement(tensor=tensor))


@jax.custom_vjp
def _add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """Added in the compute precision, which cuBLAS fuses into the matmul. The gradient is summed in fp32."""
    return y + bias.astype(y.dtype)


def _add_bias_backward(_: None, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    dy = jax.lax.optimization_barrier(dy)  # or XLA writes a second, fp32 copy of it for the sum
    return dy, dy.sum(axis=(0, 1), dtype=jnp.float32)


_add_bias.defvjp(lambda y, bias: (_add_bias(y, bias), None), _add_bias_backward)


def _project(x: jax.Array, weight: jax.Array) -> jax.Array:
    """With the tokens on one axis, or XLA transposes the output's gradient in memory to find the weight's."""
    return (x.reshape(-1, x.shape[-1]) @ weight.astype(x.dtype)).reshape(*x.shape[:-1], -1)


class ColumnLinear(nnx.Module):
    """B -> S(-1): each device computes some of the outputs."""

    def __init__(self, config: ModelConfig, outputs: int, rngs: nnx.Rngs) -> None:
        self.weight = normal((config.hidden_size, outputs), config.init_method_std, S(1), rngs)
        self.bias = filled(outputs, 0, S(0)) if config.bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _project(x, self.weight[...])
        return y if self.bias is None else _add_bias(y, self.bias[...])


class RowLinear(nnx.Module):
    """S(-1) -> P: each device multiplies some of the inputs. `finish` sums the parts and adds the bias."""

    def __init__(self, config: ModelConfig, inputs: int, rngs: nnx.Rngs) -> None:
        deviation = config.init_method_std / (2 * config.num_layers) ** 0.5
        self.weight = normal((inputs, config.hidden_size), deviation, S(0), rngs)
        self.bias = filled(config.hidden_size, 0) if config.bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return _project(x, self.weight[...])

    def finish(self, partial: jax.Array, layout: Layout) -> jax.Array:
        y = layout.from_rows(partial)
        return y if self.bias is None else _add_bias(y, self.bias[...])


class Norm(nnx.Module):
    """LayerNorm or RMSNorm, computed in fp32."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.gain = filled(config.hidden_size, 0 if config.zero_centered_gain else 1)
        self.bias = filled(config.hidden_size, 0) if config.norm_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.config.normalization == "layernorm":
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.config.norm_epsilon)
        y *= self.gain[...] + 1 if self.config.zero_centered_gain else self.gain[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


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
