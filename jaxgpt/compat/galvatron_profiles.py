"""Galvatron's profile files, as the plain contents of our own. Their names say what they were measured on."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxgpt.config.setting import Setting
from jaxgpt.errors import UserError
from jaxgpt.util.json_files import check_keys

logger = logging.getLogger(__name__)

_MIB = 2**20
_LINK = re.compile(r"allreduce_size_([1-9]\d*)_consec_([01])|pp_size_([1-9]\d*)")
_SOURCE = {"version": 1, "source": "profiles by Galvatron"}


def is_galvatron_profile(content: Mapping[str, Any]) -> bool:
    starts = ("allreduce_size_", "pp_size_", "overlap_coe", "layertype_", "layernum", "other_memory_")
    return "format" not in content and any(key.startswith(starts) for key in content)


def translate_galvatron_profile(content: Mapping[str, Any], path: Path, hosts: int, per_host: int) -> dict[str, Any]:
    """The content of our own profile. `hosts` and `per_host` stand in where the file's name does not give them."""
    if any(key.startswith(("layertype_", "layernum", "other_memory_")) for key in content):
        return _model(content, path)
    if named := re.search(r"([1-9]\d*)nodes_([1-9]\d*)gpus_per_node", path.name):
        hosts, per_host = int(named[1]), int(named[2])
    elif set(content) != {"overlap_coe"}:
        logger.warning("The name %s does not say which cluster it describes. It is taken to be this one.", path.name)
    profile: dict[str, Any] = {"format": "jaxgpt-hardware-profile", **_SOURCE, "links": []}
    for key, value in content.items():
        if key == "overlap_coe":
            profile["overlap_slowdown"] = max(_number(key, value), 1.0)
        elif match := _LINK.fullmatch(key):
            profile["links"] += _links(match, 1e9 * _number(key, value), hosts, per_host)
        else:
            raise UserError(f"the key {key!r} is none of allreduce_size_K_consec_C, pp_size_K and overlap_coe.")
    return profile


def _links(key: re.Match[str], rate: float, hosts: int, per_host: int) -> list[dict[str, Any]]:
    devices = int(key[1] or key[3])
    strided = key[2] != "1" and devices < hosts * per_host
    members = max(devices // hosts, 1) if strided else min(devices, per_host)
    # An all-reduce is a reduce-scatter and then an all-gather, at the same bus bandwidth.
    collectives = ("all_reduce", "all_gather", "reduce_scatter") if key[1] else ("send",)
    place = {"devices": devices, "per_host": members, "strided": strided, "bytes_per_second": rate}
    return [{"collective": collective, **place} for collective in collectives]


def _model(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    if "layertype_0" not in content:
        raise UserError("it has raw figures but no layertype_0. Let Galvatron's profiler finish, and give that file.")
    if "layertype_1" in content:
        raise UserError("it has a layertype_1, and a GPT has one type of layer. Give the profile of a GPT.")
    shape: dict[str, Any] = {}
    if named := re.search(r"(fp32|bf16|fp16)_hidden(\d+)_head\d+_seqlen(\d+)", path.name):
        shape = {"train.precision": named[1], "model.hidden_size": int(named[2]), "model.seq_length": int(named[3])}
    else:
        logger.warning("The name %s does not say which model it describes. It is taken to be this one.", path.name)
    layer = content["layertype_0"]
    if isinstance(layer, Mapping):
        check_keys(layer, ("parameter_size", "tp_activation_per_bsz_dict"), ())
        shape["layer_parameters"] = round(_number("parameter_size", layer["parameter_size"]) * _MIB / 4)
        measurements = _memory(layer["tp_activation_per_bsz_dict"], content.get("other_memory_pp_off"))
        logger.info("%s has PyTorch's activations, which are larger than ours. Leave it out to use ours.", path.name)
    else:
        batch = max((int(match[1]) for key in content if (match := re.search(r"_bsz([1-9]\d*)$", key))), default=1)
        seconds = 3 * batch * _number("layertype_0", layer) / 1000  # the backward pass takes twice the forward
        measurements = [_measurement("layer", 1, "none", micro_batch_size=batch, seconds=seconds)]
    return {"format": "jaxgpt-model-profile", **_SOURCE, "shape": shape, "measurements": measurements}


def _memory(activations: Any, ends: Any) -> list[dict[str, Any]]:
    if not isinstance(activations, Mapping) or not all(re.fullmatch(r"[1-9]\d*|checkpoint", k) for k in activations):
        raise UserError('tp_activation_per_bsz_dict must give MiB for each tensor degree, and for "checkpoint".')
    found = [
        _measurement("layer", *((1, "full") if key == "checkpoint" else (int(key), "none")), kept_bytes=_MIB * size)
        for key, size in ((key, _number(f"activations for {key}", size)) for key, size in activations.items())
    ]
    # Our parameters' state follows from their placements, so only the ends' activations carry over.
    if isinstance(ends, Mapping) and "activation" in ends:
        sizes = ends["activation"] if isinstance(ends["activation"], Mapping) else {1: ends["activation"]}
        for tensor, size in sizes.items():
            found.append(_measurement("head", tensor, "none", working_bytes=_MIB * _number("activation", size)))
    return found


def _measurement(part: str, tensor: int, recompute: str, **figures: float) -> dict[str, Any]:
    return {"part": part, "tensor": tensor, "recompute": recompute, "micro_batch_size": 1, **figures}


def _number(key: str, given: Any) -> float:
    return Setting(key, float, 1.0, "", above=0).parse(given)
