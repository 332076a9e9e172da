"""What XLA's GPU compiler makes of the step, for H100s that are not there."""

import functools

import pytest

from jaxgpt.config import load_config
from jaxgpt.parallel.strategy import strategy_from_config
from jaxgpt.plan.program import read_program
from jaxgpt.plan.targets import Target, compile_without_gpu
from jaxgpt.train.step import Trainer
from tests.support import dotted

pytestmark = pytest.mark.h100


@functools.cache
def compiled(target, **settings):
    config, target = load_config("gpt2_124m", dotted(settings)), Target.parse(target)
    trainer = Trainer(config, strategy_from_config(config, target.size), eod_token=0, devices=target.devices())
    step = compile_without_gpu(trainer)
    return read_program(step.as_text(), trainer), step.memory_analysis(), step.as_text()


def one_gpu():
    return compiled("h100", train__micro_batch_size=32)


def eight_gpus():
    return compiled("h100:8", train__micro_batch_size=16, parallel__tensor=2)


def kernels(program):
    return [matmul.kind for matmul in program.matmuls if matmul.kind.startswith("cudnn")]


def in_layers(operations):
    return [operation for operation in operations if any(loop.over_layers for loop in operation.loops)]


@pytest.mark.parametrize("step", [pytest.param(one_gpu, marks=pytest.mark.smoke), eight_gpus])
def test_cudnn_runs_once_each_way_and_the_state_is_aliased(step):
    program, memory, _ = step()
    assert kernels(program) == ["cudnn_forward", "cudnn_backward"]
    assert memory.alias_size_in_bytes >= 0.999 * memory.output_size_in_bytes > 6 * 124e6


@pytest.mark.smoke
def test_one_gpu_is_lean():
    program, memory, _ = one_gpu()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 14 * 2**30
    assert {matmul.dtype for matmul in program.matmuls} == {"bf16"}
    dense_flops = 512 * 1024 * 6 * (12 * 12 * 768**2 + 50257 * 768)
    assert program.flops("dense") == pytest.approx(dense_flops, rel=0.02)
    assert not [copy for copy in in_layers(program.copies) if copy.shape[0] == 12]


def test_gradients_are_reduced_once_a_step():
    over_data = [collective for collective in eight_gpus()[0].collectives if "data" in collective.axes]
    assert sum(collective.bytes for collective in over_data) == pytest.approx(4 * 124.4e6 / 2, rel=0.02)
    assert not [collective for collective in over_data if collective.loops]


def test_a_tensor_parallel_layer_has_two_all_reduces_each_way():
    found = [(c.kind, c.axes, c.loops[-1].name) for c in in_layers(eight_gpus()[0].collectives)]
    assert found == [("all-reduce", ("tensor",), f"layers_0-11{way}") for way in ("", "", "_backward", "_backward")]


def test_no_collective_across_stages_sits_in_a_conditional_or_a_loop_over_layers():
    settings = {"parallel__pipeline": 2, "parallel__virtual_stages": 2, "parallel__tensor": 2, "parallel__zero": 2}
    program, _, _ = compiled("h100:8", train__precision="fp16", model__bias=False, **settings)
    across = [collective for collective in program.collectives if "stage" in collective.axes]
    assert [collective.kind for collective in across if collective.loops] == ["collective-permute"] * 2
    assert not [collective for collective in across if collective.in_conditional] and not in_layers(across)
    assert any(collective.in_conditional for collective in program.collectives)


def test_domino_hides_the_tensor_collectives():
    shape = {"model__hidden_size": 2048, "model__num_attention_heads": 16, "train__micro_batch_size": 8}
    program, _, _ = compiled("h100:8", parallel__tensor=8, parallel__domino=2, **shape)
    hidden = [bool(collective.overlapped) for collective in in_layers(program.collectives)]
    assert len(hidden) >= 7 and sum(hidden) >= 0.8 * len(hidden)
    assert len(in_layers(program.matmuls)) == 2 * (12 + 2)  # and nothing is computed twice


@pytest.mark.smoke
def test_document_masks_keep_cudnn_with_no_dense_mask():
    shape = {"model__num_query_groups": 4, "model__seq_length": 1280, "model__bias": False}
    program, _, text = compiled("h100", data__reset_attention_mask=True, **shape)
    assert kernels(program) == ["cudnn_forward", "cudnn_backward"]
    assert "PADDING_CAUSAL" in text and "1280,1280]" not in text
