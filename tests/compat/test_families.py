"""A family is one declaration, and an export drops no setting."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxgpt.compat.huggingface.families import FAMILIES, LLAMA, Family
from jaxgpt.compat.huggingface.settings import family_of, read_settings
from jaxgpt.compat.huggingface.tensors import parameters
from jaxgpt.compat.huggingface.write import export_model
from jaxgpt.config import SETTINGS, ModelConfig
from jaxgpt.config.setting import Setting
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.inference.network import Network
from jaxgpt.inference.score import all_logits
from jaxgpt.run.models import open_model
from tests.inference.reference import EOD, VOCABULARY, random_tensors, read_tensors, write_folder
from tests.inference.test_peers import in_transformers, their_logits

KINDS = ("gpt2", "llama", "gpt_neox")
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(1, 12))
PHI3 = Family(
    title="Phi-3",
    architecture="Phi3ForCausalLM",
    keys={
        "num_layers": ("num_hidden_layers", 32),
        "hidden_size": ("hidden_size", 3072),
        "num_attention_heads": ("num_attention_heads", 32),
        "num_query_groups": ("num_key_value_heads", None),
        "ffn_hidden_size": ("intermediate_size", 8192),
        "max_position_embeddings": ("max_position_embeddings", 4096),
        "vocab_size": ("vocab_size", 32064),
        "rotary_base": ("rope_theta", 10000.0),
        "rotary_percent": ("partial_rotary_factor", 1.0),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", False),
    },
    fixed={
        "position_embedding_type": "rope",
        "rotary_interpolation_factor": 1.0,
        "normalization": "rmsnorm",
        "bias": False,
    },
    required={"sliding_window": None},
    activation_key="hidden_act",
    activations={"silu": "swiglu"},
    trunk="model.",
    layer="layers",
    modules={
        "embedding.tokens": "embed_tokens",
        "layers.attention_norm": "input_layernorm",
        "layers.attention.qkv": "self_attn.qkv_proj",
        "layers.attention.output": "self_attn.o_proj",
        "layers.mlp_norm": "post_attention_layernorm",
        "layers.mlp.gate": "mlp.gate_up_proj",
        "layers.mlp.up": "mlp.gate_up_proj",
        "layers.mlp.down": "mlp.down_proj",
        "head.norm": "norm",
    },
    head="lm_head.weight",
)


def random_weights(kind, config):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda p: rng.normal(0, 0.25, p.shape).astype(np.float32), parameters(FAMILIES[kind], config))


def logits(config, weights):
    return all_logits(Network(config, weights, devices=jax.devices()[:1]), TOKENS)


def other_values(setting, value):
    if setting.choices:
        return [choice for choice in setting.choices if choice != value]
    if setting.kind is bool:
        return [not value]
    if setting.kind is int:
        return [2 * value, value // 2] if value else [2]
    return [value / 2 if value else 0.25] if setting.kind is float else ["another"]


def changed_configs(config, key):
    """Those with another value of this key that are valid, and that still hold the tokenizer."""
    name = key.removeprefix("model.")
    for value in other_values(SETTINGS[key], getattr(config, name)):
        changed = dataclasses.replace(config, **{name: value})
        if name == "normalization":
            changed = dataclasses.replace(changed, norm_bias=False)
        try:
            changed.check()
        except UserError:
            continue
        if changed.vocab_size >= VOCABULARY:
            yield changed


@pytest.mark.parametrize("key", [key for key in SETTINGS if key.startswith("model.")])
def test_a_changed_setting_is_refused_by_name_or_exported_with_the_same_logits(tmp_path, key):
    cases = []
    for kind in KINDS:
        model = open_model(write_folder(tmp_path / kind, kind))
        cases += [(kind, model, config) for config in changed_configs(model.config, key)]
    assert cases
    for number, (kind, model, config) in enumerate(cases):
        model.config, model.lazy_weights = config, functools.partial(random_weights, kind, config)
        try:
            export_model(model, tmp_path / str(number), None, 2**30)
        except UserError as error:
            line = next(line for line in str(error).splitlines() if f"{FAMILIES[kind].title} has no" in line)
            # Another width, or number of heads, leaves a head's size or the groups at what the family can't state.
            assert key in line or key in ("model.hidden_size", "model.num_attention_heads")
            continue
        back, weights = open_model(tmp_path / str(number)), model.lazy_weights()
        if dataclasses.replace(back.config, seq_length=config.seq_length) == config and key != "model.seq_length":
            jax.tree.map(np.testing.assert_array_equal, back.weights(), weights)  # which spares compiling
        else:
            np.testing.assert_allclose(logits(back.config, back.weights()), logits(config, weights), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "default", "other"), [("novelty", "off", "on"), ("block", "transformer", "mine")])
def test_a_setting_that_no_family_knows_is_exported_only_at_its_default(
    tmp_path, monkeypatch, kind, name, default, other
):
    model = open_model(write_folder(tmp_path / "source", kind))
    wider = dataclasses.make_dataclass("Wider", [(name, str, default)], bases=(ModelConfig,), frozen=True)
    monkeypatch.setitem(
        SETTINGS, f"model.{name}", SETTINGS.get(f"model.{name}", Setting(f"model.{name}", str, default, ""))
    )
    model.config = wider(**vars(model.config) | {name: other})
    with pytest.raises(UserError, match=f"{FAMILIES[kind].title} has no model.{name}={other}\n"):
        export_model(model, tmp_path / "output", None, 2**30)
    assert not (tmp_path / "output").exists()
    model.config = dataclasses.replace(model.config, **{name: default})
    assert export_model(model, tmp_path / "output", None, 2**30)["architecture"] == FAMILIES[kind].architecture


@pytest.mark.peer
def test_a_further_family_is_one_declaration_that_round_trips_against_transformers(tmp_path, monkeypatch):
    import torch
    import transformers

    monkeypatch.setitem(FAMILIES, "phi3", PHI3)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 32}
    # No other family has both RMSNorm and partial RoPE.
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "partial_rotary_factor": 0.5, "rope_theta": 500.0}
    config = transformers.Phi3Config(vocab_size=VOCABULARY, eos_token_id=EOD, pad_token_id=None, **sizes, **heads)
    theirs = transformers.Phi3ForCausalLM(config).eval()
    torch.manual_seed(0)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.25)
    theirs.save_pretrained(tmp_path / "source")
    load_tokenizer("byte").backend.save(str(tmp_path / "source" / "tokenizer.json"))
    expected = their_logits(theirs, TOKENS)

    model = open_model(tmp_path / "source")
    np.testing.assert_allclose(logits(model.config, model.weights()), expected, atol=2e-5)
    assert export_model(model, tmp_path / "output", None, 2**30)["architecture"] == "Phi3ForCausalLM"
    jax.tree.map(np.testing.assert_array_equal, read_tensors(tmp_path / "output"), read_tensors(tmp_path / "source"))
    back, _ = in_transformers(tmp_path / "output")
    np.testing.assert_array_equal(their_logits(back, TOKENS), expected)


def test_what_a_further_family_fixes_is_refused_in_both_directions(monkeypatch):
    monkeypatch.setitem(FAMILIES, "phi3", PHI3)
    with pytest.raises(UserError, match=r'rope_scaling of type "linear" is not implemented, only `default`\.'):
        read_settings({"model_type": "phi3", "rope_scaling": {"type": "linear", "factor": 2.0}})
    with pytest.raises(UserError, match="sliding_window=2047 is not implemented"):
        read_settings({"model_type": "phi3", "sliding_window": 2047})
    family, config = read_settings({"model_type": "phi3", "partial_rotary_factor": 0.5})
    assert family is family_of(config) is PHI3
    with pytest.raises(UserError, match=r"Phi-3 has no model\.rotary_interpolation_factor=2\.0\n"):
        family_of(dataclasses.replace(config, rotary_interpolation_factor=2.0))


def test_a_declaration_alone_gives_fused_tensors_and_centred_gains(tmp_path, monkeypatch):
    llama = open_model(write_folder(tmp_path / "llama", "llama"))
    fused = {"self_attn.qkv_proj": [f"self_attn.{name}_proj" for name in "qkv"]}
    fused["mlp.gate_up_proj"] = ["mlp.gate_proj", "mlp.up_proj"]
    tensors = random_tensors("llama")
    for at in ("model.layers.0.", "model.layers.1."):
        for whole, parts in fused.items():
            for end in (".weight", ".bias"):
                tensors[at + whole + end] = np.concatenate([tensors.pop(at + part + end) for part in parts])
    tensors = {name: tensor - 1 if "norm" in name else tensor for name, tensor in tensors.items()}
    modules = {ours: theirs for ours, theirs in LLAMA.modules.items() if ours != "layers.mlp.up"}
    modules |= {"layers.attention.qkv": "self_attn.qkv_proj"}
    modules |= {"layers.mlp.gate": "mlp.gate_up_proj", "layers.mlp.up": "mlp.gate_up_proj"}
    family = dataclasses.replace(LLAMA, modules=modules, fixed={**LLAMA.fixed, "zero_centered_gain": True})
    monkeypatch.setitem(FAMILIES, "llama", family)

    export_model(llama, tmp_path / "output", None, 2**30)
    jax.tree.map(np.testing.assert_array_equal, read_tensors(tmp_path / "output"), tensors)
    back = open_model(tmp_path / "output")
    np.testing.assert_allclose(logits(back.config, back.weights()), logits(llama.config, llama.weights()), atol=1e-5)
