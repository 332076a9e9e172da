"""What XLA's GPU compiler makes of the step, for H100s that are not there."""

import functools

import pytest

from jaxgpt.cluster.profile import data_sheet
from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.errors import UserError
from jaxgpt.explain.inspection import inspect_step
from jaxgpt.explain.roofline import MUON
from jaxgpt.model.fp8 import require_fp8_matmuls
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.step import estimate
from jaxgpt.train.strategy import strategy_from_config
from tests.support import dotted

pytestmark = pytest.mark.h100
SCANNED = {"compiler__unroll_layers": False}


@functools.cache
def compiled(target, **settings):
    config, target = load_config("gpt2_124m", dotted(settings)), Target.parse(target)
    return inspect_step(config, strategy_from_config(config, target.size), target)


def one_gpu():
    return compiled("h100", train__micro_batch_size=32)


def eight_gpus():
    return compiled("h100:8", train__micro_batch_size=16, parallel__tensor=2, **SCANNED)


def kernels(step):
    return [matmul.kind for matmul in step.program.matmuls if matmul.kind != "dense"]


def in_layers(operations):
    return [operation for operation in operations if operation.in_layer]


@pytest.mark.parametrize(("step", "layers"), [pytest.param(one_gpu, 12, marks=pytest.mark.smoke), (eight_gpus, 1)])
def test_cudnn_runs_once_each_way_and_the_state_is_aliased(step, layers):
    assert kernels(step()) == ["cudnn_forward"] * layers + ["cudnn_backward"] * layers
    header = step().text.partition("\n")[0]
    assert header.count("-alias") == 3 * len(step().parameters) + 5  # weights, two moments, and the counters


@pytest.mark.smoke
def test_one_gpu_is_lean():
    step = one_gpu()
    assert step.peak_bytes < 14 * 2**30
    assert {matmul.dtype for matmul in step.program.matmuls} == {"bf16"}
    assert step.program.flops("dense") == pytest.approx(512 * 1024 * 6 * (12 * 12 * 768**2 + 50257 * 768), rel=0.02)
    assert not [copy for copy in in_layers(step.program.copies) if copy.bytes >= 32 * 1024 * 768 * 2]
    assert step.time.mfu > 0.49 and not step.time.unpriced
    assert step.text.count('"epilogue":"BIAS_GELU_AUX"') == 12
    assert step.time.by_kind.get("gradient accumulator", 0) < 0.001 * step.time.seconds


def test_gradients_are_reduced_once_a_step():
    over_data = [collective for collective in eight_gpus().program.collectives if "data" in collective.axes]
    assert sum(collective.bytes for collective in over_data) == pytest.approx(4 * 124.4e6 / 2, rel=0.02)
    assert not [collective for collective in over_data if collective.loops]


def test_a_tensor_parallel_layer_has_two_all_reduces_each_way():
    found = [(c.kind, c.axes, c.loops[-1].name) for c in in_layers(eight_gpus().program.collectives)]
    assert found == [("all-reduce", ("tensor",), f"layers_0-11{way}") for way in ("", "", "_backward", "_backward")]


@pytest.mark.long
def test_no_collective_across_stages_sits_in_a_conditional_or_a_loop_over_layers():
    settings = {"parallel__pipeline": 2, "parallel__virtual_stages": 2, "parallel__tensor": 2, "parallel__zero": 2}
    step = compiled("h100:8", train__precision="fp16", model__bias=False, **settings)
    across = [collective for collective in step.program.collectives if "stage" in collective.axes]
    assert [collective.kind for collective in across if collective.loops] == ["collective-permute"] * 2
    assert not [collective for collective in across if collective.in_conditional] and not in_layers(across)
    assert any(collective.in_conditional for collective in step.program.collectives)
    assert step.time.by_kind["idle pipeline stages"] > 0 and "wait for the host" in step.time.unpriced[0]


@pytest.mark.long
def test_each_branch_of_a_pipelines_pass_runs_as_often_as_chunks_have_its_length():
    layout = {"parallel__pipeline": 4, "parallel__stage_layers": "3,4,4,1", "train__micro_batch_size": 16}
    step = compiled("h100:8", model__vocab_size=1024, **layout)
    forward = [matmul for matmul in step.program.matmuls if matmul.kind == "cudnn_forward"]
    assert sorted(matmul.runs for matmul in forward) == [16 * layers / 4 for layers in (1, 3, 4 + 4)]
    assert step.flops.executed_dense == pytest.approx(step.flops.model_dense)
    assert None not in [loop.trips for matmul in step.program.matmuls for loop in matmul.loops]
    # Twelve layers take as long as sixteen, in 19 ticks for 16 micro-batches; the short last chunk hides the head.
    layers = sum(kernel.step_seconds for kernel in step.time.kernels if kernel.place.is_in_layer(kernel.scope))
    assert step.time.by_kind["idle pipeline stages"] == pytest.approx(layers * (16 / 12 * 19 / 16 - 1), rel=0.05)


@pytest.mark.long
def test_domino_hides_the_tensor_collectives():
    shape = {"model__hidden_size": 2048, "model__num_attention_heads": 16, "train__micro_batch_size": 8}
    program = compiled("h100:8", parallel__tensor=8, parallel__domino=2, model__num_layers=2, **shape).program
    hidden = [bool(collective.overlapped) for collective in in_layers(program.collectives)]
    assert len(hidden) >= 14 and sum(hidden) >= 0.8 * len(hidden)
    assert len(in_layers(program.matmuls)) == 2 * 2 * (18 + 2)  # and nothing is computed twice


@pytest.mark.smoke
def test_flash_attention_runs_once_each_way_under_tensor_data_and_pipeline_parallelism():
    shape = {"model__num_query_groups": 4, "model__seq_length": 1280, "model__attention_dropout": 0.1}
    shape |= {"model__sliding_window": 320, "model__attention_softcap": 30, "model__qk_norm": "whole"}
    shape["parallel__stage_layers"] = "6,6"  # each length of chunk has a branch with calls of its own
    step = compiled("h100:8", data__reset_attention_mask=True, parallel__tensor=2, parallel__pipeline=2, **shape)
    assert kernels(step) == ["flash_forward", "flash_backward", "flash_backward"]
    assert step.flops.executed_attention == pytest.approx(step.flops.model_attention * 9 / 6)
    assert step.flops.model_attention == pytest.approx(512 * 12 * 12 * 768 * (1280**2 - 960**2))
    assert "1280,1280]" not in step.text


def test_unrolled_zero3_in_fp8_gathers_a_layer_at_a_time():
    shape = {"model__hidden_size": 4096, "model__num_attention_heads": 32, "model__num_layers": 4}
    shape["optimizer__name"] = "muon"
    step = compiled("h100:8", train__fp8=True, parallel__zero=3, train__micro_batch_size=2, **shape)
    dense = [matmul for matmul in in_layers(step.program.matmuls) if matmul.kind == "dense"]
    assert len(dense) == 4 * 18 and {matmul.dtype for matmul in dense} == {"f8e4m3fn", "f8e5m2"}
    muon = step.time.by_kind[MUON]
    planned = estimate(CostModel(step.config, data_sheet(step.target)), step.strategy).seconds["optimizer"]
    assert muon < 0.05 * step.time.seconds and planned == pytest.approx(muon + step.time.by_kind["optimizer"], rel=0.25)
    gathers = [each for each in step.program.collectives if each.kind == "all-gather"]
    assert all(each.loops for each in gathers if each.in_layer)
    assert max(each.bytes for each in gathers if each.in_layer) <= 2 * 12 * 4096**2
    with pytest.raises(UserError, match=f"left {len(dense)} of"):  # so each of them is known for a linear's
        require_fp8_matmuls(step.text.replace("$f8", ""))


@pytest.mark.long
def test_a_head_of_256_compiles_for_blackwell():
    step = compiled("b200", model__num_layers=1, model__num_attention_heads=3, model__vocab_size=512)
    assert step.attention.kernel.name == "blockwise" and not step.time.unpriced
