"""The `model` group."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from jaxgpt.config.limits import DIVISOR, MOST_COUNT, MOST_FLOAT, MOST_LAYERS, MOST_SHARE
from jaxgpt.config.setting import setting
from jaxgpt.errors import UserError, divisors, nearest, nearest_multiples

# Each holds one value for all layers, or several between commas, which repeat down the layers.
PATTERN_KEYS = ("block", "attention", "mlp")


def _head_size(model: "ModelConfig") -> int:
    hidden, heads = model.hidden_size, model.num_attention_heads
    if hidden % heads:
        raise UserError(
            f"model.hidden_size={hidden} does not divide into model.num_attention_heads={heads}. Use a hidden size "
            f"of {nearest_multiples(hidden, heads)}, or {nearest(heads, divisors(hidden))} heads."
        )
    return hidden // heads


def _mlp_width(model: "ModelConfig") -> int:
    if model.activation == "swiglu":
        return max(8 * model.hidden_size // 3 // 64, 1) * 64
    return 4 * model.hidden_size


@dataclass(frozen=True)
class ModelConfig:
    """The network's shape."""

    num_layers: int = setting(12, "Transformer layers.", least=1, most=MOST_LAYERS)
    hidden_size: int = setting(768, "Width of the residual stream.", least=1, most=2**20)
    num_attention_heads: int = setting(12, "Query heads.", least=1, most=2**16)
    num_query_groups: int = setting(
        None,
        "Key-value heads. Unset: one for each query head.",
        least=1,
        most=2**16,
        follows=lambda m: m.num_attention_heads,
    )
    kv_channels: int = setting(
        None, "Size of a head. Unset: hidden size / heads.", least=1, most=2**20, follows=_head_size
    )
    ffn_hidden_size: int = setting(
        None,
        "MLP width. Unset: 4 x hidden; with SwiGLU 8/3 x hidden, rounded down to a multiple of 64.",
        least=1,
        most=2**22,
        follows=_mlp_width,
    )
    seq_length: int = setting(1024, "Tokens in a training sample.", least=1, most=2**22, resume="free")
    max_position_embeddings: int = setting(
        None,
        "The longest context of the model. Unset: the sequence length.",
        least=1,
        most=MOST_COUNT,
        follows=lambda m: m.seq_length,
    )
    vocab_size: int = setting(0, "Vocabulary before padding. 0: the tokenizer's.", least=0, most=2**30)
    make_vocab_size_divisible_by: int = setting(
        128,
        "On the devices, the vocabulary is padded to a multiple of this times the tensor degree.",
        least=1,
        most=2**20,
        resume="free",
    )
    position_embedding_type: str = setting(
        "learned_absolute", "How positions are encoded.", choices=("learned_absolute", "rope")
    )
    rotary_percent: float = setting(1.0, "Share of each head's channels that RoPE rotates.", above=0, most=1)
    rotary_base: float = setting(10000.0, "Base of RoPE's wavelengths.", **DIVISOR)
    rotary_interpolation_factor: float = setting(1.0, "RoPE divides positions by this.", **DIVISOR)
    normalization: str = setting("layernorm", "The kind of norm.", choices=("layernorm", "rmsnorm"))
    norm_epsilon: float = setting(1e-5, "Added to the variance in each norm.", **DIVISOR)
    zero_centered_gain: bool = setting(False, "Store each norm's gain as its difference from 1.")
    post_norm_residual: bool = setting(False, "The residual branches off after each norm, not before it.")
    parallel_residual: bool = setting(False, "Attention and the MLP both read the layer's input, as in GPT-NeoX.")
    fp32_residual: bool = setting(False, "Keep the residual stream in fp32 under bf16 or fp16.", resume="free")
    activation: str = setting("gelu_tanh", "The MLP's nonlinearity.", choices=("gelu", "gelu_tanh", "swiglu"))
    bias: bool = setting(True, "Biases on the linear layers.")
    norm_bias: bool = setting(
        None,
        "Biases on LayerNorms. Unset: as `bias`. RMSNorm has none.",
        follows=lambda m: m.bias and m.normalization == "layernorm",
    )
    tie_embeddings: bool = setting(True, "The head shares the token embedding's weights.")
    hidden_dropout: float = setting(
        0.0, "Dropout on the embeddings and both residual branches.", least=0, most=MOST_SHARE, resume="noted"
    )
    attention_dropout: float = setting(
        0.0, "Dropout on attention probabilities.", least=0, most=MOST_SHARE, resume="noted"
    )
    init_method_std: float = setting(
        0.02,
        "Standard deviation of initial weights; residual projections get this / sqrt(2 x layers).",
        least=0,
        most=MOST_FLOAT,
        resume="free",
    )
    block: str = setting(
        "transformer", "The block: `transformer`, or a registered one. Several, as in `a,a,b`, repeat.", names="block"
    )
    attention: str = setting("causal", "The block's attention: `causal`, or as for `block`.", names="attention")
    mlp: str = setting("dense", "The block's MLP: `dense`, or as for `block`.", names="mlp")
    options: tuple[tuple[str, Any], ...] = ()
    """The keys and values of the options of those three."""

    @property
    def pattern(self) -> tuple["ModelConfig", ...]:
        """The settings of each layer of one period, with a single value for every key."""
        lists = {key: getattr(self, key).split(",") for key in PATTERN_KEYS}
        return tuple(
            dataclasses.replace(self, **{key: values[number % len(values)] for key, values in lists.items()})
            for number in range(min(math.lcm(*map(len, lists.values())), self.num_layers))
        )

    @property
    def rotary_channels(self) -> int:
        return int(self.kv_channels * self.rotary_percent) if self.position_embedding_type == "rope" else 0

    def check(self) -> None:
        heads, groups = self.num_attention_heads, self.num_query_groups
        for key in PATTERN_KEYS:
            if getattr(self, key).count(",") >= self.num_layers:
                raise UserError(f"model.{key} lists more layers than model.num_layers={self.num_layers}. Shorten it.")
        if heads % groups:
            raise UserError(
                f"model.num_query_groups={groups} must divide model.num_attention_heads={heads}. "
                f"Use {nearest(groups, divisors(heads))}."
            )
        if self.seq_length > self.max_position_embeddings:
            raise UserError(
                f"model.seq_length={self.seq_length} is past model.max_position_embeddings="
                f"{self.max_position_embeddings}. Shorten the first or raise the second."
            )
        if self.position_embedding_type == "rope" and (self.rotary_channels % 2 or not self.rotary_channels):
            raise UserError(
                f"RoPE rotates pairs of channels, but model.rotary_percent={self.rotary_percent} of a head of "
                f"{self.kv_channels} is {self.rotary_channels}. Change the percent or the head size, so that it is "
                f"{nearest_multiples(self.rotary_channels, 2)}."
            )
        if self.norm_bias and self.normalization == "rmsnorm":
            raise UserError("RMSNorm has no bias. Leave model.norm_bias unset, or use model.normalization=layernorm.")
        if self.parallel_residual and self.post_norm_residual:
            raise UserError("model.parallel_residual and model.post_norm_residual exclude each other. Choose one.")
