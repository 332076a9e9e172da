"""Which layers share one stack of weights, and which stacks share one loop."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxgpt.parallel.mesh import Layout, layout_of
from jaxgpt.parallel.strategy import LayerStrategy, Strategy


@dataclass(frozen=True, eq=False)
class Segment:
    """Layers of one kind and one strategy, at evenly spaced places of each chunk. Their weights are one stack."""

    kind: int
    strategy: LayerStrategy
    layout: Layout
    places: range
    numbers: np.ndarray
    """[stage, virtual chunk, place]: the layer held there, or -1 where a chunk is shorter than the others."""

    @property
    def length(self) -> int:
        return len(self.places)

    @property
    def layers(self) -> int:
        return int((self.numbers >= 0).sum())

    @property
    def zero(self) -> int:
        return self.strategy.zero if self.layout.of_weights.data else 0

    @property
    def name(self) -> str:
        first, last, step = min(self.numbers[self.numbers >= 0], default=-1), self.numbers.max(), self.places.step
        return f"layer_{first}" if first == last else f"layers_{first}-{last}" + f"_by_{step}" * (step > 1)

    def unrolled(self, by_chunk: bool = False) -> list["Segment"]:
        """A segment for each of its places, and if asked for each virtual chunk, in the order of its stack's rows."""
        chunks = np.split(self.numbers, self.numbers.shape[1] if by_chunk else 1, axis=1)
        return [
            dataclasses.replace(self, places=range(place, place + 1), numbers=numbers[..., [row]])
            for numbers in chunks
            for row, place in enumerate(self.places)
        ]


def make_segments(strategy: Strategy, mesh: Mesh | AbstractMesh, pattern: Sequence[int]) -> list[Segment]:
    """`pattern` gives the kinds of layer in one period, and every chunk starts a period."""
    period, slots = len(pattern), np.arange(max(strategy.stage_layers))
    first, counts = np.array(strategy.first_layers)[:, None], np.array(strategy.stage_layers)[:, None]
    numbers = np.where(slots < counts, first + slots, -1).reshape(-1, strategy.pipeline, len(slots)).swapaxes(0, 1)
    layers = [strategy.layers[slot[0]] for slot in strategy.slots()]
    # A trip of a loop runs a whole period, so no chunk may end within one.
    ends = {place for place in slots[1:].tolist() if layers[place] != layers[place - 1]}
    ends |= set(strategy.stage_layers) if period > 1 else {len(slots)}
    spans = []
    for start, stop in itertools.pairwise([0, *sorted(ends)]):
        rest = stop - (stop - start) % period
        spans += [range(place, rest, period) for place in range(start, min(start + period, rest))]
        spans += [range(place, place + 1) for place in range(rest, stop)]
    layouts = [layout_of(layer, mesh, strategy.context_method) for layer in layers]
    return [
        Segment(pattern[span[0] % period], layers[span[0]], layouts[span[0]], span, numbers[..., span])
        for span in spans
    ]


def loops_of(segments: Sequence[Segment]) -> list[list[int]]:
    """The segments' indices in running order. Those whose layers alternate are in one list."""
    loops: list[list[int]] = []
    for index in sorted(range(len(segments)), key=lambda index: segments[index].places[0]):
        if not loops or segments[index].places[0] > segments[loops[-1][0]].places[-1]:
            loops.append([])
        loops[-1].append(index)
    return loops
