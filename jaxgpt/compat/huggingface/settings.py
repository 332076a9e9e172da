"""config.json to a ModelConfig, and back."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from jaxgpt.compat.huggingface.families import FAMILIES, GPT2, LLAMA, NEOX, Family
from jaxgpt.compat.huggingface.files import INDEX, WEIGHTS
from jaxgpt.config import Config, ModelConfig
from jaxgpt.errors import UserError

logger = logging.getLogger(__name__)

# The names that transformers takes for these in every family.
_COMMON_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
}
# Keys that transformers obeys in every family, of which we implement one value, the default.
_REQUIRED = {"is_causal": True, "is_encoder_decoder": False, "per_layer_config": {}, "configuration_files": []}
_ROPE_KEYS = {"rope_theta": "rotary_base", "partial_rotary_factor": "rotary_percent"}


def read_settings(theirs: Mapping[str, Any]) -> tuple[Family, ModelConfig]:
    kind = theirs.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"model_type={json.dumps(kind)} is not implemented. The types are {', '.join(FAMILIES)}.")
    if theirs.get("quantization_config"):
        raise UserError("quantization_config is not implemented. Use the model's unquantized weights.")
    if isinstance(code := theirs.get("auto_map"), dict) and any(name.startswith("AutoModel") for name in code):
        raise UserError(
            f"auto_map names the model's own code, which is never run. If it is a plain {kind} model, delete that key."
        )
    family = FAMILIES[kind]
    for key, value in (_REQUIRED | dict(family.required)).items():
        if theirs.get(key) not in (None, value):
            raise UserError(f"{key}={json.dumps(theirs[key])} is not implemented, only {json.dumps(value)}.")
    if (weights := theirs.get("transformers_weights")) not in (None, WEIGHTS, INDEX):
        raise UserError(
            f"transformers_weights={json.dumps(weights)} is not implemented. Name that file {WEIGHTS} or {INDEX}, and "
            "delete the key."
        )
    ours = {name: theirs.get(_COMMON_KEYS.get(name, key), theirs.get(key)) for name, (key, _) in family.keys.items()}
    ours = {name: family.keys[name][1] if value is None else value for name, value in ours.items()} | dict(family.fixed)
    activation = str(theirs.get(family.activation_key, next(iter(family.activations))))
    if activation not in family.activations:
        raise UserError(
            f"{family.activation_key}={activation} is not implemented, only {', '.join(family.activations)}."
        )
    if family is LLAMA and bool(theirs.get("mlp_bias")) != ours["bias"]:
        raise UserError(
            "attention_bias and mlp_bias differ, which is not implemented: linears all have biases, or none."
        )
    if family is not GPT2:
        ours |= _read_rope(theirs, family)
    if family is NEOX:  # transformers 4 obeys these spellings too, and 5 does not
        for key, name in _ROPE_KEYS.items():
            if theirs.get(key) not in (None, ours[name]):
                raise UserError(f"{key}={theirs[key]} and {family.keys[name][0]}={ours[name]} differ. Make them agree.")
    ours |= {"activation": family.activations[activation], "seq_length": ours["max_position_embeddings"]}
    if ours["vocab_size"] == 0:
        raise UserError("vocab_size must be at least 1.")
    try:
        model = Config.build({f"model.{name}": value for name, value in ours.items()}).model
    except UserError as error:
        keys = {name: key for name, (key, _) in family.keys.items()} | {"seq_length": "the context length"}
        raise UserError(re.sub(r"model\.(\w+)", lambda match: keys.get(match[1], match[1]), str(error))) from None
    if family is NEOX and theirs.get("head_dim") not in (None, model.kv_channels):  # it would size only the RoPE
        raise UserError(f"head_dim={json.dumps(theirs['head_dim'])} is not implemented, only {model.kv_channels}.")
    _report_differences(theirs, family, model)
    return family, model


def _report_differences(theirs: Mapping[str, Any], family: Family, model: ModelConfig) -> None:
    """Settings that we lack, and that leave the logits of a whole text as they are."""
    if family is GPT2 and (dropout := theirs.get("embd_pdrop", 0.1)) not in (None, model.hidden_dropout):
        logger.warning(
            "embd_pdrop=%s differs from resid_pdrop=%s. Here model.hidden_dropout sets both, and an export writes it "
            "for both. This matters only to training.",
            *(json.dumps(dropout), model.hidden_dropout),
        )
    if family is LLAMA and isinstance(padding := theirs.get("pad_token_id"), int):
        logger.info("pad_token_id=%d freezes that token's embedding in transformers. Training here does not.", padding)
    for key in ("sliding_window", "attention_chunk_size"):
        if isinstance(window := theirs.get(key), int) and window < model.max_position_embeddings:
            logger.warning(
                "%s=%d is not applied: %s attends to the whole context, though transformers cuts its key-value cache "
                "to that length when it generates.",
                *(key, window, family.title),
            )


def _read_rope(theirs: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """transformers 4 has `rope_scaling` beside other keys, and 5 has everything in `rope_parameters`."""
    key = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    rope = theirs.get(key) or {}
    if not isinstance(rope, dict):
        raise UserError(f"{key} must be an object, not {json.dumps(rope)}.")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("type", kind) != kind:  # versions of transformers differ on which counts
        raise UserError(f"{key}.type and {key}.rope_type differ. Make them agree.")
    if kind not in ("default", "linear"):
        raise UserError(f"{key} of type {json.dumps(kind)} is not implemented, only `default` and `linear`.")
    if unknown := set(rope) - {*_ROPE_KEYS, "rope_type", "type", "factor", "original_max_position_embeddings"}:
        raise UserError(f"{key}.{min(unknown)} is not implemented.")
    if family is LLAMA and rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(f"{key}.partial_rotary_factor is not implemented for Llama.")
    ours = {name: rope[their] for their, name in _ROPE_KEYS.items() if their in rope}
    return ours | ({"rotary_interpolation_factor": rope.get("factor")} if kind == "linear" else {})


def family_of(model: ModelConfig) -> Family:
    """The family that computes exactly what this model does."""
    obstacles = {family.title: _obstacles(family, model) for family in FAMILIES.values()}
    for family in FAMILIES.values():
        if not obstacles[family.title]:
            return family
    lines = [
        f"  {title} has no {', '.join(found)}" for title, found in sorted(obstacles.items(), key=lambda o: len(o[1]))
    ]
    raise UserError(
        "\n".join(
            ["No Hugging Face family has this mix of options:", *lines, "Plain Orbax can still read its weights."]
        )
    )


def _obstacles(family: Family, model: ModelConfig) -> list[str]:
    heads = model.num_attention_heads
    allowed = {name: [value] for name, value in family.fixed.items()}
    allowed |= {"activation": list(family.activations.values()), "post_norm_residual": [False]}
    if family is not LLAMA:
        allowed["num_query_groups"] = [heads]
    if family is not LLAMA or model.hidden_size % heads:
        allowed["kv_channels"] = [model.hidden_size / heads]
    return [
        f"model.{name}={value}" for name, values in allowed.items() if (value := getattr(model, name)) not in values
    ]


def write_settings(family: Family, model: ModelConfig) -> dict[str, Any]:
    """In the oldest form that transformers has for each, which later versions and other engines also read."""
    kind = next(kind for kind, known in FAMILIES.items() if known is family)
    theirs: dict[str, Any] = {"model_type": kind, "architectures": [family.architecture]}
    theirs |= {key: getattr(model, name) for name, (key, _) in family.keys.items()}
    theirs[family.activation_key] = next(name for name, ours in family.activations.items() if ours == model.activation)
    if family is GPT2:
        theirs |= {"embd_pdrop": model.hidden_dropout, "n_ctx": model.max_position_embeddings}
    elif model.rotary_interpolation_factor != 1:
        theirs["rope_scaling"] = {"type": "linear", "factor": float(model.rotary_interpolation_factor)}
    if family is LLAMA:
        theirs["mlp_bias"] = model.bias
    if needs := _later_keys(family, model):
        version = max(needs.values())
        keys = " and ".join(key for key in needs if needs[key] == version)
        logger.info("This model needs transformers 4.%d or later. Earlier ones don't obey its %s.", version, keys)
    return theirs


def _later_keys(family: Family, model: ModelConfig) -> dict[str, int]:
    """The keys that this model's logits depend on and transformers 4.28 lacks, each with its first minor version."""
    stretch = 1 if family is GPT2 else model.rotary_interpolation_factor
    needs = [("rope_scaling", 31 if stretch > 1 else 43 if family is LLAMA else 45, stretch != 1)]
    if family is LLAMA:
        needs += [
            ("num_key_value_heads", 31, model.num_query_groups != model.num_attention_heads),
            ("rope_theta", 33, model.rotary_base != 10000),
            ("mlp_bias", 41, model.bias),
            ("head_dim", 45, model.kv_channels * model.num_attention_heads != model.hidden_size),
        ]
    return {key: version for key, version, is_needed in needs if is_needed}
