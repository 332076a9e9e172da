"""Listings cut down from what XLA's GPU compiler prints, on both ends of the JAX range."""

import pytest

from jaxgpt.explain.hlo import Instruction, device_groups, parse_module
from jaxgpt.explain.program import read_program
from jaxgpt.explain.structure import scope_names
from jaxgpt.train.step import Trainer
from jaxgpt.train.strategy import strategy_from_config
from tests.support import small_config


@pytest.fixture(scope="module")
def trainer():
    """Devices 0-3 are the first stage. Neighbours are a tensor group."""
    config = small_config(model__num_layers=3, parallel__pipeline=2, parallel__tensor=2, train__accumulation_steps=4)
    return Trainer(config, strategy_from_config(config, 8))


def listing(entry, **computations):
    called = "".join(f"%{name} (p: f32[]) -> f32[] {{\n{body}\n}}\n\n" for name, body in computations.items())
    return (
        f'HloModule step, is_scheduled=true\n\nFileNames\n1 "a.py"\n\n{called}ENTRY %main () -> f32[] {{\n{entry}\n}}\n'
    )


ARRAYS = "  %x = bf16[8,16]{1,0} parameter(0)\n  %w = bf16[16,4]{1,0} parameter(1)\n"
DOT = "  %dot = bf16[8,4]{1,0} dot(%x, %w), lhs_contracting_dims={1}, rhs_contracting_dims={0}\n"
CUBLAS = (
    '  %gemm = (bf16[8,4]{1,0}, s8[1024]{0}) custom-call(%x, %w), custom_call_target="__cublas$lt$matmul", '
    'backend_config={"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],'
    '"rhs_contracting_dimensions":["0"],"lhs_batch_dimensions":[],"rhs_batch_dimensions":[]}}}\n'
)
PAIRS = "replica_groups={{0,1},{2,3},{4,5},{6,7}}"


@pytest.mark.parametrize(
    ("notation", "expected"),
    [
        ("replica_groups={{0,2},{1,3}}, to_apply=%add", [[0, 2], [1, 3]]),
        ("source_target_pairs={{0,4},{1,5}}", [[0, 4], [1, 5]]),
        ("replica_groups={}, to_apply=%add", [[0, 1, 2, 3, 4, 5, 6, 7]]),
        ("replica_groups=[2,4]<=[8], to_apply=%add", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("replica_groups=[4,2]<=[2,4]T(1,0)", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("replica_groups=mesh['stage'=2,'a'=2,'b'=2] {'a'}, dimensions={0}", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("replica_groups=mesh['stage'=2,'a'=2,'b'=2] {'b','stage'}", [[0, 4, 1, 5], [2, 6, 3, 7]]),
        ("replica_groups=mesh['a'=2,'b'=4] {'b':(1)2}", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("replica_groups=mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", [[0, 2, 4, 6], [1, 3, 5, 7]]),
    ],
)
def test_every_notation_for_groups(notation, expected):
    groups = device_groups(Instruction("sum", "all-reduce", "f32[]", (), f", {notation}"), 8)
    assert list(map(list, groups)) == expected


def test_what_cannot_be_read_is_an_error():
    with pytest.raises(ValueError, match="unknown notation"):
        device_groups(Instruction("sum", "all-reduce", "f32[]", (), ", replica_groups=ring(8)"), 8)
    with pytest.raises(ValueError, match="no entry"):
        parse_module("module @step {}")


def test_scopes_lose_the_names_of_transformations():
    scope = "jit(_step)/shard_map/while/body/layers_0-2_backward/while/body/transpose(jvp(jvp()))/checkpoint/"
    assert scope_names(scope + "jvp(mlp)/dot_general") == ["layers_0-2_backward", "mlp", "dot_general"]
    merged = "jit(_step)/(shard_map/reduce_gradients/psum:optimizer/reduce_sum)"
    assert scope_names(merged) == ["reduce_gradients", "psum"]


@pytest.mark.parametrize(
    ("start", "done", "asynchronous"),
    [
        (f'bf16[8,16] all-reduce-start(%x), {PAIRS}, backend_config={{"is_sync":false}}', "all-reduce-done", True),
        (f'bf16[8,16] all-reduce-start(%x), {PAIRS}, backend_config={{"is_sync":true}}', "all-reduce-done", False),
        (f"((bf16[8,16]), bf16[8,16]) all-reduce-start(%x), {PAIRS}", "all-reduce-done", True),
        ("((bf16[8,16]), bf16[8,16]) fusion-start(%x), kind=kCustom, calls=%wrapped", "fusion-done", True),
        ("((bf16[8,16]), bf16[8,16]) async-start(%x), calls=%wrapped", "async-done", True),
        (f"bf16[8,16] all-reduce(%x), {PAIRS}", "bitcast", False),
    ],
)
def test_only_what_runs_between_start_and_done_overlaps(trainer, start, done, asynchronous):
    entry = f"{ARRAYS}{DOT}  %start = {start}\n{CUBLAS}  %done = bf16[8,16] {done}(%start)\n"
    text = listing(
        entry + DOT.replace("%dot", "%late"), wrapped=f"{ARRAYS}  ROOT %sum = bf16[8,16] all-reduce(%x), {PAIRS}"
    )
    program = read_program(text, trainer)
    (collective,) = program.collectives
    assert (collective.kind, collective.bytes, collective.dtype, collective.axes) == (
        "all-reduce",
        256,
        "bf16",
        ("tensor",),
    )
    assert collective.asynchronous == asynchronous
    assert [matmul.name for matmul in collective.overlapped] == ["gemm"] * asynchronous
    assert [matmul.flops for matmul in program.matmuls] == [2 * 8 * 16 * 4] * 3


def test_sizes_are_of_the_whole_array(trainer):
    data = "replica_groups={{0,2},{1,3},{4,6},{5,7}}"
    entry = (
        f"{ARRAYS}  %gather = (bf16[16,16], bf16[32,4]) all-gather(%x, /*index=1*/%w), {data}\n"
        f"  %scatter = bf16[4,16] reduce-scatter(%x), {data}\n"
        "  %send = bf16[8,16] collective-permute(%x), source_target_pairs={{0,4},{1,5},{2,6},{3,7}}"
    )
    found = [(each.bytes, each.axes) for each in read_program(listing(entry), trainer).collectives]
    assert found == [(2 * (256 + 128), ("data",)), (256, ("data",)), (256, ("stage",))]


def test_the_strategy_gives_the_trips_that_the_text_leaves_out(trainer):
    def loop(body, scope, known=""):
        return (
            f'  %{body}.loop = (f32[]) while(%x), condition=%c, body=%{body}, metadata={{op_name="{scope}"}}{known}\n'
        )

    tick = (
        loop("layer", "jit(_step)/while/body/layers_0-2/while")
        + "  %if = (f32[]) conditional(%x, %x, %x), true_computation=%head, false_computation=%idle\n"
        + loop("other", "jit(_step)/while/body/sort/while")
    )
    entry = ARRAYS + loop("tick", "jit(_step)/while", ', backend_config={"known_trip_count":{"n":"6"}}')
    work = dict.fromkeys(["layer", "head", "idle", "other", "never_called"], ARRAYS + DOT)
    program = read_program(listing(entry, tick=ARRAYS + tick, **work), trainer)
    # Four micro-batches pass three layers and one head, shared between two stages, in six ticks.
    assert [(list(map(str, each.loops)), each.in_conditional, each.runs) for each in program.matmuls] == [
        (["ticks x6", "layers_0-2"], False, 6),
        (["ticks x6"], True, 4),
        (["ticks x6"], True, 2),
        (["ticks x6", "sort"], False, None),
    ]
    assert program.flops() is None


def test_copies_are_kernels_that_do_nothing_else(trainer):
    big = "  %x = f32[512,512]{1,0} parameter(0)\n"
    turn = big + "  %t = f32[512,512]{0,1} copy(%x)\n"
    entry = (
        f"{big}  %small = f32[4] parameter(1)\n  %a = f32[4] copy(%small)\n  %b = f32[512,512] copy(%x)\n"
        "  %c = f32[512,512] fusion(%x), kind=kLoop, calls=%turn\n  %d = f32[512,512] fusion(%x), calls=%work"
    )
    text = listing(entry, turn=turn, work=turn + "  ROOT %sum = f32[512,512] add(%t, %x)")
    assert [(copy.name, copy.bytes) for copy in read_program(text, trainer).copies] == [("b", 2**20), ("c", 2**20)]
