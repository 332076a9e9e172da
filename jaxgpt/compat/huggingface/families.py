"""The model families: how each spells our settings in config.json, and names and lays out our parameters.

A family is one declaration here, and its place in `FAMILIES`. No other module tells one family from another.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxgpt.config import ModelConfig


class LaterKey(NamedTuple):
    """A key of config.json that transformers 4.28 does not obey."""

    key: str
    since: int
    """The first minor version that does."""
    changes_logits: Callable[[ModelConfig], bool]


@dataclass(frozen=True)
class Family:
    """One architecture of transformers.

    Of a setting in neither `keys` nor `fixed` it has only the default, but RoPE can be stretched unless that is fixed.
    """

    title: str
    architecture: str
    keys: Mapping[str, tuple[str, Any]]
    """Our setting: their key, and transformers' default for it."""
    fixed: Mapping[str, Any]
    """Our settings that the family has no key for."""
    required: Mapping[str, Any]
    """Their keys of which we implement one value, the default."""
    activation_key: str
    activations: Mapping[str, str]
    """Theirs: ours. The first is their default, and the first for each of ours is written."""
    trunk: str
    """The prefix of every name but the head's. Files of the model without its head leave it out."""
    layer: str
    modules: Mapping[str, str]
    """Our module: theirs. Several, between spaces, hold the queries, keys and values.

    Ours that name the same one are equal parts of its outputs, in the order of this mapping.
    """
    head: str
    has_outputs_first: bool = True
    """Whether a linear's weight is (out, in), as in PyTorch. Ours is (in, out)."""
    has_qkv_by_group: bool = False
    """Whether one tensor holds each key-value group in turn, like ours, and not all queries, all keys, all values."""
    mlp_bias_key: str | None = None
    """Their key for the MLP's biases, if that of `bias` covers only attention's."""
    embedding_dropout_key: str | None = None
    """Their key for the embeddings' dropout, if that of `hidden_dropout` covers only the branches. Same default."""
    older_keys: Mapping[str, str] = field(default_factory=dict)
    """Our setting: a second key that is written for the engines which look for it, and is never read."""
    freezes_padding: bool = False
    """Whether transformers leaves the embedding of `pad_token_id` untrained."""
    later_keys: Sequence[LaterKey] = ()

    @property
    def has_rope(self) -> bool:
        return self.fixed["position_embedding_type"] == "rope"


GPT2 = Family(
    title="GPT-2",
    architecture="GPT2LMHeadModel",
    keys={
        "num_layers": ("n_layer", 12),
        "hidden_size": ("n_embd", 768),
        "num_attention_heads": ("n_head", 12),
        "ffn_hidden_size": ("n_inner", None),
        "max_position_embeddings": ("n_positions", 1024),
        "vocab_size": ("vocab_size", 50257),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", True),
        "hidden_dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "init_method_std": ("initializer_range", 0.02),
    },
    fixed={"position_embedding_type": "learned_absolute", "normalization": "layernorm", "bias": True},
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "pruned_heads": {},
    },
    activation_key="activation_function",
    activations={"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu": "gelu"},
    trunk="transformer.",
    layer="h",
    modules={
        "embedding.tokens": "wte",
        "embedding.positions": "wpe",
        "layers.attention_norm": "ln_1",
        "layers.attention.qkv": "attn.c_attn",
        "layers.attention.output": "attn.c_proj",
        "layers.mlp_norm": "ln_2",
        "layers.mlp.up": "mlp.c_fc",
        "layers.mlp.down": "mlp.c_proj",
        "head.norm": "ln_f",
    },
    head="lm_head.weight",
    has_outputs_first=False,
    embedding_dropout_key="embd_pdrop",
    older_keys={"max_position_embeddings": "n_ctx"},
)

LLAMA = Family(
    title="Llama",
    architecture="LlamaForCausalLM",
    keys={
        "num_layers": ("num_hidden_layers", 32),
        "hidden_size": ("hidden_size", 4096),
        "num_attention_heads": ("num_attention_heads", 32),
        "num_query_groups": ("num_key_value_heads", None),
        "kv_channels": ("head_dim", None),
        "ffn_hidden_size": ("intermediate_size", 11008),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "vocab_size": ("vocab_size", 32000),
        "rotary_base": ("rope_theta", 10000.0),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "bias": ("attention_bias", False),
        "tie_embeddings": ("tie_word_embeddings", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "init_method_std": ("initializer_range", 0.02),
    },
    fixed={"position_embedding_type": "rope", "rotary_percent": 1.0, "normalization": "rmsnorm"},
    required={"partial_rotary_factor": 1.0, "rope_interleaved": False},
    activation_key="hidden_act",
    activations={"silu": "swiglu", "swish": "swiglu"},
    trunk="model.",
    layer="layers",
    modules={
        "embedding.tokens": "embed_tokens",
        "layers.attention_norm": "input_layernorm",
        "layers.attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "layers.attention.output": "self_attn.o_proj",
        "layers.mlp_norm": "post_attention_layernorm",
        "layers.mlp.up": "mlp.up_proj",
        "layers.mlp.gate": "mlp.gate_proj",
        "layers.mlp.down": "mlp.down_proj",
        "head.norm": "norm",
    },
    head="lm_head.weight",
    mlp_bias_key="mlp_bias",
    freezes_padding=True,
    later_keys=(
        LaterKey("rope_scaling", 31, lambda model: model.rotary_interpolation_factor > 1),
        LaterKey("rope_scaling", 43, lambda model: model.rotary_interpolation_factor < 1),
        LaterKey("num_key_value_heads", 31, lambda model: model.num_query_groups != model.num_attention_heads),
        LaterKey("rope_theta", 33, lambda model: model.rotary_base != 10000),
        LaterKey("mlp_bias", 41, lambda model: model.bias),
        LaterKey("head_dim", 45, lambda model: model.kv_channels * model.num_attention_heads != model.hidden_size),
    ),
)

NEOX = Family(
    title="GPT-NeoX",
    architecture="GPTNeoXForCausalLM",
    keys={
        "num_layers": ("num_hidden_layers", 44),
        "hidden_size": ("hidden_size", 6144),
        "num_attention_heads": ("num_attention_heads", 64),
        "ffn_hidden_size": ("intermediate_size", 24576),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "vocab_size": ("vocab_size", 50432),
        "rotary_base": ("rotary_emb_base", 10000.0),
        "rotary_percent": ("rotary_pct", 0.25),
        "norm_epsilon": ("layer_norm_eps", 1e-5),
        "parallel_residual": ("use_parallel_residual", True),
        "tie_embeddings": ("tie_word_embeddings", False),
        "hidden_dropout": ("hidden_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "init_method_std": ("initializer_range", 0.02),
    },
    fixed={"position_embedding_type": "rope", "normalization": "layernorm", "bias": True},
    required={"attention_bias": True},
    activation_key="hidden_act",
    activations={"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"},
    trunk="gpt_neox.",
    layer="layers",
    modules={
        "embedding.tokens": "embed_in",
        "layers.attention_norm": "input_layernorm",
        "layers.attention.qkv": "attention.query_key_value",
        "layers.attention.output": "attention.dense",
        "layers.mlp_norm": "post_attention_layernorm",
        "layers.mlp.up": "mlp.dense_h_to_4h",
        "layers.mlp.down": "mlp.dense_4h_to_h",
        "head.norm": "final_layer_norm",
    },
    head="embed_out.weight",
    has_qkv_by_group=True,
    later_keys=(
        LaterKey("rope_scaling", 31, lambda model: model.rotary_interpolation_factor > 1),
        LaterKey("rope_scaling", 45, lambda model: model.rotary_interpolation_factor < 1),
    ),
)

FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "gpt_neox": NEOX}
"""By `model_type`."""
