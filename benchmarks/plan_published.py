"""The planner's prices for published training runs on H100s, each under its own layout.

    python benchmarks/plan_published.py

It needs no GPU and compiles nothing. The rates are the data sheet's, as `jaxgpt plan --target h100:...` has them.
"""

import dataclasses
from typing import NamedTuple

from jaxgpt.cluster.profile import data_sheet
from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.step import Estimate, estimate
from jaxgpt.train.strategy import strategy_from_config
from jaxgpt.util.text import columns


class Run(NamedTuple):
    source: str
    model: str
    gpus: int
    batch: int
    keys: str
    """Of `parallel`, unless they say."""
    tokens_per_second: int
    """For each GPU, as published."""
    memory_bytes_per_second: float | None = None
    """The card's peak, where the source states another than the H100 SXM's."""


MODELS = {
    "Llama 2 7B": ("llama_7b", {}),
    "Llama 3 8B": ("llama3_8b", {}),
    "Llama 3 70B": ("llama3_70b", {"parallel.tensor": 1, "parallel.pipeline": 1}),
    "GPT-3 175B": ("gpt3_6_7b", {"model.num_layers": 96, "model.hidden_size": 12288, "model.num_attention_heads": 96}),
}
# pytorch/torchtitan's benchmark of December 2024. Its selective checkpointing repeats every other matmul.
_TITAN = "zero=3 recompute=selective train.micro_batch_size=2"
# NVIDIA's performance summary for NeMo 24.12. The rest are its recipes' habits: a distributed optimizer, a ring,
# sequence parallelism beside tensor parallelism, and micro-batches of one.
_NEMO = "train.fp8=true zero=1 context_method=ring train.micro_batch_size=1"
_NEMO_3D = f"{_NEMO} tensor=4 sequence=true"
RUNS = [
    # The MaxText table of NVIDIA/JAX-Toolbox.
    Run("MaxText", "Llama 2 7B", 8, 16, "zero=3 compiler.unroll_layers=true train.micro_batch_size=2", 11_400),
    Run("torchtitan", "Llama 3 8B", 8, 16, _TITAN, 6_667, 2.4e12),
    Run("torchtitan", "Llama 3 8B", 8, 16, f"{_TITAN} train.fp8=true", 8_532, 2.4e12),
    Run("NeMo", "Llama 2 7B", 8, 128, _NEMO, 16_934),
    Run("NeMo", "Llama 3 8B", 8, 128, f"{_NEMO} context=2", 12_273),
    Run("NeMo", "Llama 3 70B", 64, 128, f"{_NEMO_3D} pipeline=4 virtual_stages=5 context=2", 1_524),
    Run("NeMo", "GPT-3 175B", 128, 256, f"{_NEMO_3D} pipeline=8 virtual_stages=6", 716),
]


def price(run: Run) -> tuple[float, Estimate]:
    """Tokens a second for each GPU, and the estimate that gives them."""
    preset, shape = MODELS[run.model]
    flags = dict((word if "." in word else f"parallel.{word}").split("=") for word in run.keys.split())
    config = load_config(preset, shape | flags | {"train.global_batch_size": run.batch})
    target = Target("h100", run.gpus // 8, 8)
    hardware = data_sheet(target)
    if run.memory_bytes_per_second:
        share = run.memory_bytes_per_second / target.gpu.card.memory_bytes_per_second
        hardware = dataclasses.replace(hardware, memory_bytes_per_second=share * hardware.memory_bytes_per_second)
    plan = estimate(CostModel(config, hardware), strategy_from_config(config, run.gpus))
    return run.batch * config.model.seq_length / plan.step_seconds / run.gpus, plan


def main() -> None:
    rows, notes = [["run", "GPUs", "published", "predicted", "error"]], []
    for run in RUNS:
        predicted, plan = price(run)
        name = f"{run.source}, {run.model}, {'fp8' if 'fp8' in run.keys else 'bf16'}"
        error = predicted / run.tokens_per_second - 1
        rows.append([name, str(run.gpus), f"{run.tokens_per_second:,}", f"{predicted:,.0f}", f"{error:+.1%}"])
        shares = {kind: seconds / plan.step_seconds for kind, seconds in plan.seconds.items()}
        notes += ["", f"{name}: {plan.strategy}", ", ".join(f"{k} {v:.1%}" for k, v in shares.items() if v > 0.001)]
    print("Tokens a second for each GPU.", columns(rows), *notes, sep="\n")


if __name__ == "__main__":
    main()
