"""A model's parameters, FLOPs and tensor degrees, from its declarations and its layers' traces."""

import math

import jax

from jaxgpt.config import ModelConfig
from jaxgpt.errors import UserError, divisors, nearest
from jaxgpt.kernels.spec import visible_share
from jaxgpt.model.definition import Layer
from jaxgpt.model.gpt import Gpt
from jaxgpt.model.trace import trace_layer


def parameter_count(model: ModelConfig) -> int:
    """With no vocabulary padding."""
    return sum(leaf.size for leaf in jax.tree.leaves(Gpt(model).logical_shapes()))


def layer_parameters(model: ModelConfig) -> int:
    """The mean over a period."""
    period = _period(model)
    return sum(each.size for layer in period for each in jax.tree.leaves(layer.declarations)) // len(period)


def attention_flops(layer: Layer) -> int:
    """A token's scores and weighted values, forward and backward: twice those that causality and a window leave."""
    return sum(
        round(12 * spec.length * visible_share(spec.length, spec.window) * heads * spec.head_size)
        for spec, heads, _ in trace_layer(layer).attention
    )


def layer_flops(layer: Layer) -> int:
    """For a token, forward and backward."""
    forward = sum(product.flops for product in trace_layer(layer).products(1))
    return 3 * forward // layer.config.seq_length + attention_flops(layer)


def head_flops_per_token(model: ModelConfig) -> int:
    return 6 * model.hidden_size * model.vocab_size


def layer_flops_per_token(model: ModelConfig) -> int:
    period = _period(model)
    return sum(map(layer_flops, period)) // len(period)


def flops_per_token(model: ModelConfig) -> int:
    """Model FLOPs of a training step as Megatron's papers count them: no recomputation, no halving for causality."""
    return sum(map(layer_flops, Gpt(model).layers)) + head_flops_per_token(model)


def causal_flops_per_token(model: ModelConfig) -> int:
    """The same, with only the half of attention that causality leaves."""
    return flops_per_token(model) - sum(map(attention_flops, Gpt(model).layers)) // 2


def tensor_degrees(model: ModelConfig, devices: int = 0) -> list[int]:
    """Those that split every parameter of the layers evenly, and any `devices`."""
    return divisors(math.gcd(devices, *_split_sizes(model).values()) or 1)


def require_tensor_degree(model: ModelConfig, tensor: int, what: str, devices: int = 0) -> None:
    """`what` names the degree as the user gave it. `devices` are those that it must also divide."""
    hint = " On a CPU, JAX_NUM_CPU_DEVICES=8 gives eight virtual devices." * (devices == 1)
    for name, size in ({f"the devices that share a layer, {devices}": devices} | _split_sizes(model)).items():
        if size % tensor:
            raise UserError(
                f"{what} does not divide {name}. Use {nearest(tensor, tensor_degrees(model, devices))}.{hint}"
            )


def _split_sizes(model: ModelConfig) -> dict[str, int]:
    """Each under the name of the key that has its value, if one has."""
    keys = {getattr(model, key): key for key in ("ffn_hidden_size", "num_query_groups", "num_attention_heads")}
    split = [each for layer in _period(model) for each in jax.tree.leaves(layer.declarations) if each.units]
    return {
        f"model.{keys[units]}={units}" if units in keys else f"the {units} units of {name}": units
        for name, units in ((each.name, each.units) for each in split)
    }


def _period(model: ModelConfig) -> list[Layer]:
    gpt = Gpt(model)
    return gpt.layers[: len(gpt.pattern)]
