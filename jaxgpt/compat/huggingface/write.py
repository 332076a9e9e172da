"""Export: a folder that transformers loads. Weights go from disk to disk, a part at a time, and never to a device."""

import json
import logging
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from jaxgpt.checkpoint.stored_model import StoredModel
from jaxgpt.compat.huggingface.families import Family
from jaxgpt.compat.huggingface.files import CONFIG, INDEX, NUMPY_TYPES, WEIGHTS
from jaxgpt.compat.huggingface.settings import as_written, family_of, write_settings
from jaxgpt.compat.huggingface.tensors import Parameter, parameters
from jaxgpt.compat.huggingface.tokenizer_files import needs_description, special_token_ids, tokenizer_files
from jaxgpt.config import ModelConfig
from jaxgpt.errors import UserError
from jaxgpt.util.lazy_arrays import each_layer
from jaxgpt.util.progress import show_progress

logger = logging.getLogger(__name__)

_PARTIAL = ".jaxgpt-partial-"


def export_model(model: StoredModel, output: Path, precision: str | None, shard_bytes: float) -> dict[str, Any]:
    family, precision = family_of(model.config), precision or model.precision
    if output.is_file() or (output.is_dir() and any(not entry.name.startswith(_PARTIAL) for entry in output.iterdir())):
        raise UserError(f"{output} exists and is not an empty folder. Remove it, or choose another --output.")
    written = as_written(family, model.config)
    _report_changes(family, model.config, written)
    files = _small_files(model, family, written, precision)
    count = sum(math.prod(parameter.shape) for parameter in jax.tree.leaves(parameters(family, written)))
    output.mkdir(parents=True, exist_ok=True)
    # Each export has a folder of its own, so that one which is still running fails, and can't add its files to ours.
    for abandoned in output.glob(f"{_PARTIAL}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    partial = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=output))
    try:
        if needs_description(model.tokenizer):
            model.tokenizer.save(partial)
        for name, content in files.items():
            (partial / name).write_bytes(content)
        _write_shards(_tensors(model, family, written, precision, count), partial, shard_bytes)
        # config.json comes last, so that a folder which has it is whole.
        for file in sorted(partial.iterdir(), key=lambda file: file.name == CONFIG):
            shutil.copymode(partial / CONFIG, file)  # safetensors makes its files private
            file.replace(output / file.name)
    except safetensors.SafetensorError as error:
        raise UserError(
            f"The weights could not be written to {output} ({error}). Check the free space, and that no other export "
            "is writing there."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return {"output": str(output), "architecture": family.architecture, "parameters": count, "precision": precision}


def _report_changes(family: Family, model: ModelConfig, written: ModelConfig) -> None:
    for name in ("hidden_dropout", "attention_dropout"):
        if getattr(model, name) and name not in family.keys:
            logger.info("%s has no setting for model.%s, which only matters to further training.", family.title, name)
    if (written.bias, written.norm_bias) != (model.bias, model.norm_bias):
        logger.info("%s always has biases, so the missing ones are written as zeros.", family.title)


def _small_files(model: StoredModel, family: Family, written: ModelConfig, precision: str) -> dict[str, bytes]:
    stops = list(model.stop_tokens)
    tokens = special_token_ids(model.tokenizer, written.vocab_size)
    tokens["eos_token_id"] = stops if len(stops) > 1 else next(iter(stops), None)
    dtype = np.dtype(NUMPY_TYPES[precision]).name
    settings = write_settings(family, written) | tokens | {"dtype": dtype, "torch_dtype": dtype}
    files = tokenizer_files(model.tokenizer, model.start_tokens, written.max_position_embeddings)
    return files | {CONFIG: _json(settings), "generation_config.json": _json(tokens)}


def _tensors(
    model: StoredModel, family: Family, written: ModelConfig, precision: str, count: int
) -> Iterator[tuple[str, np.ndarray]]:
    stored = {tuple(step.key for step in path): leaf for path, leaf in jax.tree.leaves_with_path(model.lazy_weights())}
    gain_shift = model.config.zero_centered_gain - written.zero_centered_gain

    def layers(path: tuple[str, ...], like: Parameter) -> Iterator[np.ndarray]:
        array = stored[path] if path in stored else np.zeros(like.shape, np.float32)
        for ours in each_layer(array) if like.is_stacked else [array[:]]:
            yield ours + gain_shift if gain_shift and path[-1] == "gain" else ours

    with show_progress(count, "parameters") as advance:
        for parameter in jax.tree.leaves(parameters(family, written)):
            if parameter.path != parameter.fused_paths[0]:  # which writes them all
                continue
            for layer, arrays in enumerate(zip(*(layers(p, parameter) for p in parameter.fused_paths), strict=True)):
                for name, tensor in zip(parameter.names(layer), parameter.to_theirs(arrays), strict=True):
                    yield name, _cast(name, tensor, precision)
                    advance(tensor.size)


def _cast(name: str, tensor: np.ndarray, precision: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = np.array(tensor, NUMPY_TYPES[precision], order="C")
    if not np.isfinite(cast).all():
        if np.isfinite(tensor).all():
            raise UserError(f"{name} has values too large for {precision}. Export with --precision bf16 or fp32.")
        raise UserError(f"{name} holds NaN or infinity. Export an earlier checkpoint.")
    return cast


def _write_shards(tensors: Iterable[tuple[str, np.ndarray]], folder: Path, shard_bytes: float) -> None:
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    held_bytes = total_bytes = 0

    def write() -> None:
        safetensors.numpy.save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > shard_bytes:
            write()
            held_bytes = 0
        held[name] = tensor
        held_bytes, total_bytes = held_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    write()
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = WEIGHTS if len(shards) == 1 else f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(number)).replace(folder / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        (folder / INDEX).write_bytes(_json({"metadata": {"total_size": total_bytes}, "weight_map": places}))


def _json(content: Any) -> bytes:
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"
