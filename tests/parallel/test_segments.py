import random

import pytest

from jaxgpt.parallel.mesh import abstract_mesh
from jaxgpt.parallel.segments import loops_of, make_segments
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from tests.parallel.draws import random_strategy


def layers_as_run(segments, stage, chunk):
    """A loop makes as many trips as its first stack has layers, and each trip takes a row of every stack."""
    for loop in loops_of(segments):
        stacks = [segments[index] for index in loop]
        for row in range((stacks[0].numbers[stage, chunk] >= 0).sum()):
            yield from ((stack.numbers[stage, chunk, row], stack.kind, stack.strategy) for stack in stacks)


@pytest.mark.parametrize("unrolled", [False, True])
def test_the_loops_run_every_layer_once_in_order_with_its_kind_and_strategy(unrolled):
    for seed in range(500):
        draw = random.Random(seed)
        pattern = [draw.randrange(3) for _ in range(draw.randint(1, 4))]
        strategy = random_strategy(draw, draw.choice([1, 2, 6, 8, 12]), len(pattern), most_periods=5)
        segments = make_segments(strategy, abstract_mesh(strategy), pattern)
        segments = [part for segment in segments for part in segment.unrolled()] if unrolled else segments
        chunks = [divmod(chunk, strategy.pipeline) for chunk in range(len(strategy.stage_layers))]
        found = [list(layers_as_run(segments, stage, virtual)) for virtual, stage in chunks]
        expected = [(number, pattern[number % len(pattern)], layer) for number, layer in enumerate(strategy.layers)]
        assert [layer for chunk in found for layer in chunk] == expected, seed
        assert tuple(map(len, found)) == strategy.stage_layers, seed
        assert sum(segment.layers for segment in segments) == len(expected), seed


@pytest.mark.parametrize("periods", [2, 30])
def test_the_program_does_not_grow_with_the_depth(periods):
    layer = LayerStrategy()
    strategy = Strategy(2, (layer,) * 6 * periods, layer, 1, 1, (3 * periods,) * 2, pipeline=2)
    segments = make_segments(strategy, abstract_mesh(strategy), [0, 0, 1])
    assert [(segment.kind, segment.length) for segment in segments] == [(0, periods), (0, periods), (1, periods)]
    assert loops_of(segments) == [[0, 1, 2]]
