"""Kernels priced by hand at an H100's rates."""

import pytest

from jaxgpt.cluster.profile import data_sheet
from jaxgpt.cluster.targets import Target
from jaxgpt.explain.hlo import parse_module
from jaxgpt.explain.program import read_program
from jaxgpt.explain.roofline import MATMULS, Kernel
from jaxgpt.explain.step_time import _idle_seconds, model_step_time
from jaxgpt.explain.structure import Place, WhileLoop
from jaxgpt.kernels.attention import KERNELS, CallWork, Cudnn
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.train.step import Trainer
from jaxgpt.train.strategy import strategy_from_config
from tests.explain.test_program import CUBLAS, listing
from tests.support import small_config

N, MEMORY = 8192, 2.8e12
SQUARE = f"bf16[{N},{N}]"
ARRAYS = f"  %x = {SQUARE} parameter(0)\n  %w = {SQUARE} parameter(1)\n"
GEMM = CUBLAS.replace("bf16[8,4]", SQUARE)
GEMM_SECONDS, PASS_SECONDS = 2 * N**3 / 700e12, 2 * N * N / MEMORY


def time_of(entry, cluster="h100:8", **computations):
    config, target = small_config(train__precision="bf16"), Target.parse(cluster)
    trainer = Trainer(config, strategy_from_config(config, 8))
    module = parse_module(listing(entry, **computations))
    return model_step_time(module, read_program(module, trainer), trainer, target.gpu.card, data_sheet(target))


def loop(trips=""):
    return f"  %loop = (f32[]) while(%x), condition=%more, body=%trip{trips}\n"


def test_a_kernel_takes_the_longest_of_its_flops_its_bytes_and_a_launch():
    trip = ARRAYS + GEMM + f"  %sum = {SQUARE} fusion(%x, %w), calls=%add\n  %one = f32[4] copy(%few)\n"
    time = time_of(
        ARRAYS + loop(', backend_config={"known_trip_count":{"n":"3"}}'),
        trip="  %few = f32[4] parameter(2)\n" + trip,
        add=ARRAYS + f"  ROOT %y = {SQUARE} add(%x, %w)",
    )
    expected = {"matmuls": GEMM_SECONDS, "norms, residuals and dropout": 3 * PASS_SECONDS, "small kernels": 2e-6}
    assert time.by_kind == pytest.approx({kind: 3 * seconds for kind, seconds in expected.items()})
    assert not time.unpriced


def test_fp8_has_its_own_rate():
    time = time_of(ARRAYS.replace("bf16", "f8e4m3fn") + GEMM.replace("lt$matmul", "lt$matmul$f8"))
    assert time.seconds == pytest.approx(2 * N**3 / 1250e12)


def test_a_row_of_a_stack_costs_only_that_row():
    stack = f"  %stack = bf16[12,{N},{N}] parameter(2)\n"
    time = time_of(
        f"{ARRAYS}{stack}  %put = bf16[12,{N},{N}] fusion(%x, %w, %stack), calls=%update",
        update=f"{ARRAYS}{stack}  ROOT %y = bf16[12,{N},{N}] dynamic-update-slice(%stack, %x)",
    )
    assert time.by_kind == pytest.approx({"stash and weight slices": 2 * PASS_SECONDS})


def test_our_attention_costs_its_bytes_and_seven_twelfths_of_the_square():
    queries = "bf16[2,4096,8,128]"
    calls = [
        f'  %{name} = {queries} custom-call(%q), custom_call_target="mosaic_gpu_v2", metadata={{op_name="{name}/b"}}\n'
        for name in ("flash_forward", "flash_dq", "flash_dkv")
    ]
    time, values = time_of(f"  %q = {queries} parameter(0)\n{''.join(calls)}"), 2 * 4096 * 8 * 128
    assert time.by_kind == pytest.approx({"attention": 7 / 12 * 12 * 4096 * values / 250e12 + 12 * values / MEMORY})


def test_cudnn_costs_half_of_its_seven_products():
    queries, scores = "bf16[2,4096,8,128]", '{"intermediate_tensor_shape":{"dimensions":["2","8","4096","4096"]}}'
    calls = [
        f'  %{name} = {queries} custom-call(%q), custom_call_target="__cudnn$fmha{name}", backend_config={scores}\n'
        for name in ("Softmax", "SoftmaxBackward")
    ]
    time = time_of(f"  %q = {queries} parameter(0)\n{''.join(calls)}")
    assert time.by_kind == pytest.approx({"attention": 7 * 2 * 8 * 4096**2 * 128 / 450e12})


def test_a_new_attention_kernel_is_found_and_priced_as_it_states(monkeypatch):
    class Novel(Cudnn):
        name, h100_flops_per_second = "novel", 1e12

        def work_in(self, call):
            return CallWork(False, 10**9 * call.first_input[0]) if call.target == "novel_call" else None

    monkeypatch.setitem(KERNELS, "novel", Novel())
    time = time_of(ARRAYS + f'  %y = {SQUARE} custom-call(%x), custom_call_target="novel_call"\n')
    assert time.by_kind == pytest.approx({"attention": 10**9 * N / 2 / 1e12})


def test_what_cannot_be_priced_is_named_and_not_free():
    unknown = f'  %odd = {SQUARE} custom-call(%x), custom_call_target="mystery"\n'
    time = time_of(ARRAYS + unknown + loop(), trip=ARRAYS + GEMM)
    assert time.by_kind == pytest.approx({"matmuls": GEMM_SECONDS, "unknown kernels": 2 * PASS_SECONDS})
    assert "mystery" in time.unpriced[0] and "trips" in time.unpriced[1]


@pytest.mark.parametrize(
    ("pairs", "rate", "latency"),
    [("{0,3},{3,0},{4,7},{7,4}", 360e9, 5e-6), ("{2,3},{3,4},{4,5},{5,2}", 40e9, 15e-6)],
    ids=["far apart in a host", "neighbours, some on two hosts"],
)
def test_a_permute_takes_as_long_as_its_slowest_pair(monkeypatch, pairs, rate, latency):
    monkeypatch.setattr("jaxgpt.explain.structure._host", lambda device: device.id // 4)
    time = time_of(f"{ARRAYS}  %send = {SQUARE} collective-permute(%x), source_target_pairs={{{pairs}}}\n", "h100:2x4")
    assert time.seconds == pytest.approx(2 * N * N / rate + latency)


def test_a_collective_counts_as_far_as_no_matmul_hides_it():
    start = f"  %start = {SQUARE} all-reduce-start(%x), replica_groups={{}}\n"
    done = f"  %done = {SQUARE} all-reduce-done(%start)\n"
    bare, hidden = (
        time_of(ARRAYS + order).by_kind["collectives, where not hidden"]
        for order in (start + done + GEMM, start + GEMM + done)
    )
    assert bare == pytest.approx(2 * 7 / 8 * 2 * N * N / 360e9 + 30e-6)
    assert hidden == pytest.approx(0.15 * bare)


def test_stages_wait_for_a_head_that_only_its_loop_names():
    strategy = Strategy(4, (LayerStrategy(),) * 4, LayerStrategy(), 8, 8, (1,) * 4, pipeline=4)
    kernel = Kernel("fusion", MATMULS, "logits", Place((WhileLoop("head", 2),)), 0, 1.0, None)
    assert _idle_seconds([kernel], strategy) == 3
