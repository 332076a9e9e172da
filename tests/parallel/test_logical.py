import random

import jax
import numpy as np
import pytest

from jaxgpt.parallel.logical import LogicalParameter, put
from jaxgpt.parallel.mesh import build_mesh
from jaxgpt.parallel.segments import make_segments
from jaxgpt.parallel.zero import place
from tests.parallel.draws import random_declaration, random_strategy


def assert_each_device_holds_its_part(array, whole):
    assert array.shape == whole.shape
    for share in array.addressable_shards:
        np.testing.assert_array_equal(share.data, whole[share.index])


@pytest.mark.parametrize("seed", range(12))
def test_a_parameter_is_cut_into_padded_stacks_and_joined_again(seed):
    draw = random.Random(seed)
    strategy, declared = random_strategy(draw, draw.choice([4, 6, 8]), most_periods=4), random_declaration(draw)
    mesh = build_mesh(strategy, jax.devices()[: strategy.devices])
    segments, shape = make_segments(strategy, mesh, [0]), (len(strategy.layers), *declared.shape)
    pieces = [place(declared, each.layout, each.strategy.zero, mesh.shape, stacked=True) for each in segments]
    parameter = LogicalParameter(shape, pieces, [segment.numbers.ravel() for segment in segments], mesh)
    whole = 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)

    stacks = jax.block_until_ready(parameter.cut(put(whole, parameter.abstract.sharding)))
    for segment, piece, stack in zip(segments, pieces, stacks, strict=True):
        expected = np.zeros((segment.numbers.size, *piece.padded_shape), np.float32)
        for row, number in enumerate(segment.numbers.flat):
            if number >= 0:
                expected[row, *map(slice, declared.shape)] = whole[number]
        assert_each_device_holds_its_part(stack, expected)
        assert stack.sharding.is_equivalent_to(jax.NamedSharding(mesh, piece.spec), stack.ndim)
    assert_each_device_holds_its_part(parameter.join(stacks), whole)

    if (padded := parameter.padded) is not parameter:
        joined = padded.join(stacks)
        extra = [(0, held - size) for held, size in zip(joined.shape, shape, strict=True)]
        assert_each_device_holds_its_part(joined, np.pad(whole, extra))
        assert padded.is_stored_as_is or joined.addressable_shards[0].data.size * strategy.devices == joined.size
        for stack, again in zip(stacks, jax.block_until_ready(padded.cut(joined)), strict=True):
            assert_each_device_holds_its_part(again, np.asarray(stack))
