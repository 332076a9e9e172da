"""Flash attention: the kernels in Pallas's interpreter and in the H100 compiler, and the code around them on a CPU."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgpt.cluster.runtime import GPU_OPTIONS
from jaxgpt.cluster.targets import Target
from jaxgpt.explain.compiling import WITHOUT_DRIVER
from jaxgpt.kernels.flash import BLOCK, LARGEST_HEAD, flash_passes, padded_head_size
from jaxgpt.kernels.flash.ranges import key_ranges, query_ranges
from tests.kernels.one_device import ring_on_one_device
from tests.kernels.problems import EVERYTHING, TOLERANCE, errors, problem, run, with_gradients
from tests.kernels.reference import dense_attention
from tests.kernels.stand_ins import stand_in_for_flash

flash_attention = flash_passes()
CASES = {
    "causal": {},
    "one token past a block": {"length": BLOCK + 1},
    "shorter than a block": {"length": 19},
    "dropout": {"dropout": 0.3},
    "documents": {"documents": True, "length": 210},
    "window": {"window": 135, "length": 210},
    "narrow window": {"window": 3},
    "soft cap": {"softcap": 1.5},
    "scale": {"scale": 0.4},
    "groups": {"heads": 4, "groups": 2, "length": 70},
    "fp16": {"precision": "fp16"},
    "padded head": {"size": 72, "length": 70},
    "widest head for one walk": {"size": 128, "length": 70},
    "widest head": {"size": LARGEST_HEAD, "length": 70, "heads": 2, "dropout": 0.2, "softcap": 2.0},
    "everything": EVERYTHING | {"length": 210, "size": 24},
}


def assert_matches_dense(attend, case):
    spec, arrays = problem(**CASES[case])
    found = errors(run(attend, spec, arrays), run(dense_attention, spec, arrays))
    assert (found < TOLERANCE[spec.precision]).all(), found


@pytest.fixture
def interpreted():
    """Flash attention in the interpreter, which fills fresh memory with NaN. A data race fails the test."""
    if jax.__version_info__ < (0, 12, 1):
        pytest.skip("Pallas's interpreter runs these kernels only from JAX 0.12.1")
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return flash_passes(InterpretGPUParams(detect_races=True, on_race="raise"))


@pytest.mark.interpreted
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_match_dense_attention(interpreted, case):
    assert_matches_dense(interpreted, case)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("window", "by_block", "poisoned", "clean"), [(None, [0, 1, 2], 1, [0, 2]), (BLOCK + 1, [0, 0, 0], 0, [2])]
)
def test_masked_blocks_are_never_read(interpreted, window, by_block, poisoned, clean):
    """A block that was read and then masked would spread its NaN, since zero times NaN is NaN."""
    spec, (*arrays, _, _) = problem(length=3 * BLOCK, window=window)
    documents, blocks = np.repeat(np.int32([by_block]), BLOCK, axis=1), np.arange(3 * BLOCK) // BLOCK
    expected = run(dense_attention, spec, (*arrays, documents, None))
    for x in arrays:
        x[:, blocks == poisoned] = np.nan
    results = run(interpreted, spec, (*arrays, documents, None))
    assert all(np.isnan(x[:, blocks == poisoned]).all() for x in results)
    found = errors(*([x[:, np.isin(blocks, clean)] for x in xs] for xs in (results, expected)))
    assert (found < TOLERANCE["bf16"]).all(), found


@pytest.mark.interpreted
def test_the_kernels_match_dense_attention_in_a_ring(interpreted):
    assert_matches_dense(ring_on_one_device(interpreted, 2), "everything")


@pytest.mark.interpreted
def test_scores_far_beyond_the_exponents_range_stay_finite(interpreted):
    spec, arrays = problem(scale=30.0, documents=True, length=100)
    results, expected = run(interpreted, spec, arrays), run(dense_attention, spec, arrays)
    assert all(np.isfinite(x).all() for x in results)
    assert errors(results, expected)[0] < TOLERANCE["bf16"]


@pytest.mark.parametrize("mistake", ["window", "documents", "dropout"])
def test_the_tolerance_would_catch_a_mask_that_is_off_by_one(mistake):
    spec, (*arrays, documents, keys) = problem(**CASES["everything"])
    wrong = {
        "window": (replace(spec, window=spec.window + 1), (*arrays, documents, keys)),
        "documents": (spec, (*arrays, np.pad(documents, [(0, 0), (1, 0)])[:, :-1], keys)),
        "dropout": (spec, (*arrays, documents, keys + 1)),
    }[mistake]
    found = errors(run(dense_attention, *wrong), run(dense_attention, spec, (*arrays, documents, keys)))
    assert (found > TOLERANCE["bf16"]).all(), found


@pytest.mark.h100
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("size", "precision"), [(64, "bf16"), (72, "fp16"), pytest.param(LARGEST_HEAD, "bf16", marks=pytest.mark.long)]
)
def test_the_kernels_compile_for_an_h100_with_names_and_queries_first(size, precision):
    spec, arrays = problem(**EVERYTHING, length=4 * BLOCK, size=size, precision=precision)
    mesh, whole = Mesh(np.array(Target.parse("h100").devices()), ("data",)), PartitionSpec()
    both_ways = partial(with_gradients, flash_attention, spec)
    program = jax.jit(jax.shard_map(both_ways, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, whole)) for x in arrays]
    text = program.lower(*shapes).compile(GPU_OPTIONS | WITHOUT_DRIVER).as_text()
    launches = re.findall(r'custom-call\(%([\w.-]+).*"mosaic_gpu.*op_name="[^"]*?(flash_[a-z]+)', text)
    assert sorted(name for _, name in launches) == ["flash_dkv", "flash_dq", "flash_forward"]
    if padded_head_size(size) == size:
        assert all(re.fullmatch(r"q\.\d+", first) for first, _ in launches)  # q itself, and no copy


@pytest.mark.parametrize("window", [None, 1, 2, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK - 1, 2 * BLOCK, 200, 2**40])
@pytest.mark.parametrize("packed", [False, True])
def test_ranges_visit_and_mask_exactly_the_tiles_that_need_it(window, packed):
    rows, blocks = 12, 6
    places = np.arange(blocks * BLOCK)
    opens = np.random.default_rng(0).random((rows, len(places))) < np.geomspace(0.002, 1, rows)[:, None]
    opens[:3] = [(places + shift) % (3 * BLOCK) == 0 for shift in (-1, 0, 1)]
    documents = (opens & (places > 0) & packed).cumsum(axis=1, dtype=np.int32)
    gap = places[:, None] - places
    visible = (gap >= 0) & (gap < (window or np.inf)) & (documents[:, :, None] == documents[:, None])
    for find, seen, furthest in [(key_ranges, visible, np.nanmin), (query_ranges, visible.swapaxes(1, 2), np.nanmax)]:
        ranges = find(rows, len(places), window, *[documents if packed else None] * 2)
        tiles = seen.reshape(rows, blocks, BLOCK, blocks, BLOCK)
        np.testing.assert_array_equal(ranges.bounds, furthest(np.where(seen, places, np.nan), axis=2))
        np.testing.assert_array_equal(ranges.steps, tiles.any(axis=(2, 4)).sum(axis=2))
        np.testing.assert_array_equal(ranges.unmasked, tiles.all(axis=(2, 4)).sum(axis=2))


@pytest.mark.parametrize("case", ["shorter than a block", "everything"])
def test_the_code_around_the_kernels_matches_dense_attention(monkeypatch, case):
    stand_in_for_flash(monkeypatch.setattr)
    assert_matches_dense(flash_attention, case)


@pytest.mark.parametrize(("names", "forward_launches"), [(("qkv", "attention"), 1), (("qkv",), 2)])
def test_a_checkpoint_keeps_the_named_results_and_nothing_else(monkeypatch, capsys, names, forward_launches):
    stand_in_for_flash(monkeypatch.setattr)
    spec, (q, k, v, _, documents, keys) = problem(**CASES["everything"])

    @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*names))
    def loss(qkv, documents, keys):
        return flash_attention(spec, *(checkpoint_name(-x, "qkv") for x in qkv), documents, keys).sum()

    # Of the three stand-ins, only the forward one takes a logarithm.
    assert str(jax.make_jaxpr(jax.grad(loss))((q, k, v), documents, keys)).count("= log ") == forward_launches
    print_saved_residuals(loss, (q, k, v), documents, keys)
    kept = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "from the argument" not in line]
    results = ["bf16[2,210,4,24]", "f32[2,4,210]"] if "attention" in names else []
    assert sorted(kept) == sorted(["bf16[2,210,4,24]", "bf16[2,210,2,24]", "bf16[2,210,2,24]", *results])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"precision": "fp32"}, "bf16 or all fp16"),
        ({"size": LARGEST_HEAD + 8}, "head size of at most"),
        ({"heads": 3, "groups": 2}, "evenly"),
        ({"rows": 2**16, "size": 8}, "at most 65535 rows"),
        ({"scale": -1.0}, "positive scale"),
    ],
)
def test_what_the_kernels_cannot_serve_is_refused(settings, complaint):
    spec, (q, k, v, *_) = problem(length=1, **settings)
    with pytest.raises(ValueError, match=complaint):
        flash_attention(spec, *map(jnp.asarray, (q, k, v)), None, None)


def test_importing_the_package_leaves_pallas_unloaded():
    check = "import sys, jaxgpt.kernels.flash; sys.exit('jax.experimental.pallas' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
