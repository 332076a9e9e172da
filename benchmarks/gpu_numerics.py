"""The loss and gradients on a GPU against the CPU's in fp32, from the same weights and tokens. gpu_check.py runs it."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgpt.config import Config, load_config
from jaxgpt.parallel.strategy import strategy_from_config
from jaxgpt.runtime import configure
from jaxgpt.train.step import Trainer

END_OF_DOCUMENT = 0
# Wide initial weights make attention sharp, so that a wrong mask or scale shows.
SHAPE = {
    "model.num_layers": 2,
    "model.hidden_size": 256,
    "model.num_attention_heads": 4,
    "model.seq_length": 512,
    "model.vocab_size": 1000,
    "model.init_method_std": 0.06,
    "train.global_batch_size": 4,
    "train.micro_batch_size": 2,
    "train.precision": "fp32",
    "compiler.allow_tf32": False,
}
REHEARSAL_SHAPE = SHAPE | {"model.hidden_size": 32, "model.seq_length": 80, "model.init_method_std": 0.17}

_GROUPED = {
    "model.num_query_groups": 2,
    "model.position_embedding_type": "rope",
    "model.normalization": "rmsnorm",
    "model.activation": "swiglu",
    "model.bias": False,
}
_DOCUMENTS = {"data.reset_attention_mask": True, "data.reset_position_ids": True, "data.eod_mask_loss": True}
# For each model, the precisions to check, and the attention kernel that a GPU must choose in each.
CASES: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "GPT-2": ({}, {"fp32": "blockwise", "bf16": "cudnn", "fp16": "cudnn"}),
    "grouped queries": (_GROUPED, {"bf16": "cudnn"}),
    "document masks": (_DOCUMENTS, {"bf16": "cudnn"}),
    "both of those": (_GROUPED | _DOCUMENTS, {"bf16": "cudnn"}),
    "attention dropout": ({"model.attention_dropout": 0.1, "model.hidden_dropout": 0.1}, {"bf16": "blockwise"}),
}
# Of the loss, and of each parameter's gradient, relative to its norm.
TOLERANCES = {"fp32": (1e-5, 1e-4), "bf16": (2e-3, 5e-2), "fp16": (3e-4, 1e-2)}


class Outcome(NamedTuple):
    kernel: str
    loss: float
    gradients: Any
    weights: Any


def compute(config: Config, device: jax.Device, weights: Any = None) -> Outcome:
    trainer = Trainer(config, strategy_from_config(config, 1), eod_token=END_OF_DOCUMENT, devices=[device])
    shape, random = (config.train.global_batch_size, config.model.seq_length + 1), np.random.default_rng(0)
    tokens = random.integers(1, config.model.vocab_size, shape, np.int32)
    # The first row is one document. The second has documents of one token, at both of its ends.
    tokens[1:][random.random(tokens[1:].shape) < 5 / shape[1]] = END_OF_DOCUMENT
    tokens[1, [0, 1, -3, -2]] = END_OF_DOCUMENT
    state = trainer.init_state(weights)
    loss, gradients = jax.device_get(trainer.gradients(state, trainer.place_batch(tokens, 0)))
    weights = jax.tree.map(np.array, trainer.export_state(state)["params"])
    return Outcome(trainer.attention.kernel, float(loss), gradients, weights)


def differences(found: Outcome, reference: Outcome) -> tuple[float, float]:
    """In the loss, and in the worst parameter's gradient. NaN carries through."""
    gaps = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), found.gradients, reference.gradients)
    return abs(found.loss / reference.loss - 1), float(np.max(jax.tree.leaves(gaps)))


def is_within(gaps: tuple[float, float], precision: str) -> bool:
    return all(gap <= tolerance for gap, tolerance in zip(gaps, TOLERANCES[precision], strict=True))


def check(name: str, shape: dict[str, Any], device: jax.Device) -> list[tuple[bool, str]]:
    flags, kernels = CASES[name]
    config = load_config("gpt2_124m", shape | flags)
    reference, rows = compute(config, jax.devices("cpu")[0]), []
    for precision, kernel in kernels.items():
        scale = {"optimizer.loss_scale": 1024.0} if precision == "fp16" else {}
        try:
            found = compute(config.override({"train.precision": precision} | scale), device, reference.weights)
        except Exception as error:  # cuDNN first sees these shapes here, and the other cases still matter
            rows.append((False, f"{name:<19}{precision:<6}FAILED: {type(error).__name__}: {error}"))
            continue
        loss, gradient = gaps = differences(found, reference)
        passed = is_within(gaps, precision) and (found.kernel == kernel or device.platform == "cpu")
        verdict = "ok" if passed else f"FAILED: it needs {kernel}, within {TOLERANCES[precision]}"
        rows.append((passed, f"{name:<19}{precision:<6}{found.kernel:<11}{loss:>9.1e}{gradient:>11.1e}  {verdict}"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="let the CPU stand in for the GPU, at a tiny size")
    rehearse = parser.parse_args().rehearse
    jax.config.update("jax_platforms", "cpu" if rehearse else "cuda,cpu")
    configure(load_config("gpt2_124m").compiler)
    try:
        device = jax.devices("cpu" if rehearse else "cuda")[0]
    except RuntimeError as error:
        print(f'JAX finds no GPU ({error}). Install ".[cuda]", or try --rehearse.', file=sys.stderr)
        sys.exit(2)
    print(f"Relative differences of {device.device_kind} from the CPU in fp32, with JAX {jax.__version__}")
    print(f"{'':<25}{'attention':<11}{'loss':>9}{'gradients':>11}", flush=True)
    verdicts = []
    # Nearly all the time goes to compiles, which run side by side.
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 3, 1)) as pool:
        for rows in pool.map(lambda name: check(name, REHEARSAL_SHAPE if rehearse else SHAPE, device), CASES):
            for passed, line in rows:
                verdicts.append(passed)
                print(line, flush=True)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
