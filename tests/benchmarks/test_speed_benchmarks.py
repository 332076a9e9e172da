import argparse
import importlib
import math
import subprocess
import sys
from pathlib import Path

import pytest

from jaxgpt.config import load_config
from jaxgpt.errors import UserError
from tests.kernels.stand_ins import HOPPER, stand_in_for_gpu
from tests.support import small_config, small_flags

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def run(name, *words):
    done = subprocess.run([sys.executable, BENCHMARKS / name, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class SteadyWorker:
    def __init__(self, speeds, rates, error, turns):
        self.speeds, self.rates, self.error, self.turns = speeds, rates, error, turns

    def call(self, method, name, steps=None):
        if method == "matmul_rate":
            return self.rates[name]
        if self.speeds[name] is None:
            raise self.error("out of memory")
        if method == "prepare":
            return {}
        self.turns.append(name)
        return {"seconds": steps * 100 / self.speeds[name], "loss": 1.0}


def test_the_race_drops_only_the_hopeless_and_compares_the_best(script):
    benchmark = script("against_pytorch")
    speeds = {
        "jaxgpt-scanned-fp32": 300,
        "lean-eager-fp32": 150,
        "transformers-eager-fp32": 40,
        "lean-compiled-fp32": 200,
        "transformers-compiled-fp32": 999,
        "jaxgpt-scanned-bf16": 999,
        "lean-eager-bf16": 600,
        "lean-compiled-bf16": None,
    }
    variants = {name: benchmark.Variant(name) for name in speeds}
    rates = {"jaxgpt": {"fp32": 10, "bf16": 1}, "pytorch": {"fp32": 10, "bf16": 20}}
    turns = []
    workers = {side: SteadyWorker(speeds, rates[side], benchmark.WorkerError, turns) for side in rates}
    race = benchmark.Race(workers, list(variants.values()), 100, 8)
    race.qualify()
    turns.clear()
    race.run(rounds=2, seconds=1)
    assert {name: variant.dropped for name, variant in variants.items() if variant.dropped} == {
        "transformers-eager-fp32": "dropped after one step at 40 tokens/s",
        "transformers-compiled-fp32": "not tried: transformers-eager-fp32 is far behind",
        "jaxgpt-scanned-bf16": "not tried: its matmuls run at 10% of fp32's rate",
        "lean-compiled-bf16": "FAILED: out of memory",
    }
    assert turns[:4] == turns[:3:-1]
    assert race.matmul_rates("pytorch") == rates["pytorch"]
    fp32 = benchmark.comparison([variant for variant in variants.values() if variant.precision == "fp32"])
    assert (fp32["theirs"], fp32["ratio"]) == ("lean-compiled-fp32", pytest.approx(1.5))
    assert benchmark.comparison(list(variants.values()))["ratio"] == pytest.approx(0.5)


def test_a_model_that_pytorch_would_not_match_is_refused(script):
    with pytest.raises(UserError, match=r"model\.activation=swiglu"):
        script("against_pytorch").shared_config(argparse.Namespace(config="llama_7b", config_flags={}))


@pytest.mark.peer
def test_the_lean_model_is_transformers_gpt2(script):
    import torch

    models, model = script("peer.pytorch_models"), small_config(model__init_method_std=0.3).model
    lean, theirs = models.Lean(model), models.Transformers(model)
    with torch.no_grad():
        for (name, ours), other in zip(lean.named_parameters(), theirs.parameters(), strict=True):
            ours.add_(0.1 * torch.randn_like(ours))
            other.copy_(ours.T if name.startswith("layers") and ours.ndim == 2 else ours)
    tokens = torch.randint(257, (3, 17))
    assert lean(tokens).item() == pytest.approx(theirs(tokens).item(), rel=1e-5)


@pytest.mark.peer
def test_the_numerics_check_sees_a_mask_that_is_ignored(script):
    import jax

    numerics, cpu = script("gpu_numerics"), jax.devices()[0]
    masked = load_config("gpt2_124m", numerics.REHEARSAL_SHAPE | numerics.CASES["documents"][0])
    reference = numerics.compute(masked, cpu)
    wrong = numerics.compute(masked.override({"data.reset_attention_mask": False}), cpu, reference.weights)
    assert numerics.differences(wrong, reference)[1] > 5 * numerics.TOLERANCES["bf16"][1]
    assert not numerics.is_within((0.0, math.nan), numerics.TOLERANCES["bf16"])


@pytest.mark.peer
@pytest.mark.long
def test_the_numerics_check_fails_when_the_kernel_has_fallen_back(script, monkeypatch):
    import jax

    numerics = script("gpu_numerics")
    stand_in_for_gpu(monkeypatch.setattr)
    monkeypatch.setattr("jaxgpt.train.kernel_choice.find_fault", lambda *_: "gave a wrong dq")
    monkeypatch.setitem(numerics.REHEARSED, "dropout", ("bf16",))
    (row,) = numerics.check("dropout", numerics.Bench(jax.devices()[0], HOPPER, True))
    assert not row.passed and "blockwise" in row.text and "it needs flash" in row.text


@pytest.mark.peer
@pytest.mark.long
def test_the_gpu_check_rehearses(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")  # as on a machine with several GPUs
    monkeypatch.setenv("TORCH_COMPILE_OVERRIDE_BACKENDS", ">=0:aot_eager")  # traces our models, and builds no C++
    output = run("gpu_check.py", "--rehearse", "--minutes=60")
    assert output.count("  ok\n") == 8 and "flash attention, resumed" in output
    assert output.count("best of any precision") == 3 and "jaxgpt-fp8-bf16" in output
    assert "Rehearsed" in output.splitlines()[-1]


@pytest.mark.long
def test_the_overheads_are_measured(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")  # or a restart would find nothing cached
    flags = small_flags(model__num_layers=1)
    output = run("overheads.py", "loop", "depth", "restart", "--rounds=1", "--steps=8", "--config=tiny", *flags)
    assert output.count("by round") == 4
