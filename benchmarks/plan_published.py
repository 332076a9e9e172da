"""The planner's prices for published training runs on H100s, each under its own layout.

    python benchmarks/plan_published.py

It needs no GPU and compiles nothing. Each run is priced twice, with the rates that `jaxgpt plan --target h100:...` has:
as our default step would run that layout on H100 SXMs, and as they ran it, on their card and with layers unrolled.
"""

import dataclasses
from typing import NamedTuple

from jaxgpt.cluster.hardware import Card, find_card
from jaxgpt.cluster.profile import HardwareProfile, data_sheet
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
    card: Card | None = None
    """Where the source states another than the H100 SXM."""


MODELS = {
    "Llama 2 7B": ("llama_7b", {}),
    "Llama 3 8B": ("llama3_8b", {}),
    "Llama 3 70B": ("llama3_70b", {"parallel.tensor": 1, "parallel.pipeline": 1}),
    "GPT-3 175B": ("gpt3_6_7b", {"model.num_layers": 96, "model.hidden_size": 12288, "model.num_attention_heads": 96}),
}
# pytorch/torchtitan's benchmark of December 2024. Our selective recomputation stands in for its own.
_TITAN = "zero=3 recompute=selective train.micro_batch_size=2"
# It states 2.4 TB/s, a limit of 500 W, and an unknown peak between the SXM's and the NVL's. This is the lower end.
_TITAN_CARD = dataclasses.replace(find_card("H100 NVL"), memory_bytes_per_second=2.4e12)
_POWER_BOUND = dataclasses.replace(_TITAN_CARD, half_flops=500 / 700 * find_card("H100").half_flops)
# NVIDIA's performance summary for NeMo 24.12 gives the degrees. The rest is assumed: a distributed optimizer, a ring,
# sequence parallelism beside tensor parallelism, and micro-batches of one.
_NEMO = "train.fp8=true zero=1 context_method=ring train.micro_batch_size=1"
_NEMO_3D = f"{_NEMO} tensor=4 sequence=true"
RUNS = [
    # The MaxText table of NVIDIA/JAX-Toolbox.
    Run("MaxText", "Llama 2 7B", 8, 16, "zero=3 compiler.unroll_layers=true train.micro_batch_size=2", 11_400),
    Run("torchtitan", "Llama 3 8B", 8, 16, _TITAN, 6_667, _TITAN_CARD),
    Run("torchtitan", "Llama 3 8B", 8, 16, f"{_TITAN} train.fp8=true", 8_532, _TITAN_CARD),
    Run("NeMo", "Llama 2 7B", 8, 128, _NEMO, 16_934),
    Run("NeMo", "Llama 3 8B", 8, 128, f"{_NEMO} context=2", 12_273),
    Run("NeMo", "Llama 3 70B", 64, 128, f"{_NEMO_3D} pipeline=4 virtual_stages=5 context=2", 1_524),
    Run("NeMo", "GPT-3 175B", 128, 256, f"{_NEMO_3D} pipeline=8 virtual_stages=6", 716),
]


def on_card(hardware: HardwareProfile, usual: Card, card: Card) -> HardwareProfile:
    """With the same shares of another card's peaks."""
    compute, memory = card.half_flops / usual.half_flops, card.memory_bytes_per_second / usual.memory_bytes_per_second
    matmul = {
        name: dataclasses.replace(each, flops_per_second=compute * each.flops_per_second)
        for name, each in hardware.matmul.items()
    }
    return dataclasses.replace(
        hardware, matmul=matmul, memory_bytes_per_second=memory * hardware.memory_bytes_per_second
    )


def price(run: Run, as_run: bool) -> tuple[float, Estimate]:
    """Tokens a second for each GPU, and the estimate that gives them."""
    preset, shape = MODELS[run.model]
    flags = dict((word if "." in word else f"parallel.{word}").split("=") for word in run.keys.split())
    if as_run and "parallel.pipeline" in flags:  # PyTorch has no loop over layers. With a ring, we can't drop ours
        flags |= {"compiler.unroll_layers": "true", "parallel.context_method": "all_to_all"}
    config = load_config(preset, shape | flags | {"train.global_batch_size": run.batch})
    chunks = config.parallel.pipeline * config.parallel.virtual_stages
    config = config.override({"parallel.stage_layers": ",".join([str(config.model.num_layers // chunks)] * chunks)})
    hardware = data_sheet(target := Target("h100", run.gpus // 8, 8))
    if as_run and run.card:
        hardware = on_card(hardware, target.gpu.card, run.card)
    cost_model = CostModel(config, hardware)
    plan = estimate(cost_model, strategy_from_config(config, run.gpus))
    return run.batch * config.model.seq_length / plan.step_seconds / run.gpus, plan


def main() -> None:
    rows, notes = [["run", "GPUs", "published", "by default", "error", "as they ran", "error"]], []
    for run in RUNS:
        name = f"{run.source}, {run.model}, {'fp8' if 'fp8' in run.keys else 'bf16'}"
        rows.append([name, str(run.gpus), f"{run.tokens_per_second:,}"])
        for as_run in (False, True):
            predicted, plan = price(run, as_run)
            rows[-1] += [f"{predicted:,.0f}", f"{predicted / run.tokens_per_second - 1:+.1%}"]
        shares = {kind: seconds / plan.step_seconds for kind, seconds in plan.seconds.items()}
        notes += ["", f"{name}: {plan.strategy}", ", ".join(f"{k} {v:.1%}" for k, v in shares.items() if v > 0.001)]
    print("Tokens a second for each GPU.", columns(rows), sep="\n")
    for run in (run for run in RUNS if run.card):
        error = price(run._replace(card=_POWER_BOUND), as_run=True)[0] / run.tokens_per_second - 1
        print(
            f"If speed fell as far as the power limit, {run.source}'s {run.tokens_per_second:,} would be {error:+.1%}."
        )
    print("", "Where the time goes, as they ran:", *notes, sep="\n")


if __name__ == "__main__":
    main()
