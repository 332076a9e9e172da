"""A pipeline, as XLA's GPU compiler makes it."""

import re

import pytest

from tests.h100.test_compiled_step import compiled

pytestmark = [pytest.mark.h100, pytest.mark.long]


@pytest.mark.parametrize(
    ("settings", "trips"),
    [({}, [4, 4, 8, 8]), ({"parallel__context": 2, "parallel__context_method": "ring"}, [6, 6])],
    ids=["balanced", "ring"],
)
def test_every_loop_over_layers_has_a_fixed_length_and_the_stash_is_not_copied(settings, trips):
    step = compiled("h100:8", parallel__pipeline=2, parallel__zero=3, train__micro_batch_size=8, **settings)
    loops = [line for line in step.text.splitlines() if " while(" in line]
    assert all("known_trip_count" in line for line in loops)
    over_layers = [line for line in loops if re.search(r'op_name="[^"]*/layers_[^/]*/while"', line)]
    assert sorted(int(re.findall(r'known_trip_count": ?\{"n": ?"(\d+)', line)[0]) for line in over_layers) == trips
    assert all(copy.bytes < 2**26 for copy in step.program.copies if copy.loops)


def test_unrolled_chunks_add_their_gradients_in_place():
    layout = {"parallel__pipeline": 2, "parallel__virtual_stages": 2, "parallel__stage_layers": "1,1,1,1"}
    scanned, unrolled = (
        compiled("h100:2", model__num_layers=4, compiler__unroll_layers=each, **layout).time for each in (False, True)
    )
    assert unrolled.by_kind.get("gradient accumulator", 0) < 0.2 * scanned.by_kind["gradient accumulator"]
    assert unrolled.by_kind["matmuls"] == pytest.approx(scanned.by_kind["matmuls"], rel=0.02)
