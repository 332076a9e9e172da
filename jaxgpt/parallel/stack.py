"""A stage's layers, run forward and backward as loops over stacked weights.

The backward loop is written out rather than left to `jax.grad`. That lets each layer's gradient go straight into the
accumulator, lets ZeRO-3 gather a layer for just as long as it is used, and lets a pipeline run the two passes apart.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import STAGE, Layout, layout_of
from jaxgpt.parallel.split_gradient import Layer, SplitGradient
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.parallel.zero import ShardedParameter

Tree = Any
Index = jax.Array | int


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive layers of each chunk that share a strategy, and so one loop and one stack of weights."""

    strategy: LayerStrategy
    layout: Layout
    numbers: np.ndarray
    """[stage, virtual chunk, place]: the layer held there, or -1 where a chunk is shorter than the others."""

    @property
    def length(self) -> int:
        return self.numbers.shape[-1]

    @property
    def zero(self) -> int:
        return self.strategy.zero if self.layout.data else 0

    @property
    def name(self) -> str:
        first, last = self.numbers[self.numbers >= 0].min(), self.numbers.max()
        return f"layer_{first}" if first == last else f"layers_{first}-{last}"

    def unrolled(self) -> list["Segment"]:
        """A segment for each of its places."""
        return [Segment(self.strategy, self.layout, self.numbers[..., [place]]) for place in range(self.length)]


def make_segments(strategy: Strategy, mesh: Mesh) -> list[Segment]:
    places = np.arange(max(strategy.stage_layers))
    first, counts = np.array(strategy.first_layers)[:, None], np.array(strategy.stage_layers)[:, None]
    numbers = np.where(places < counts, first + places, -1).reshape(-1, strategy.pipeline, len(places)).swapaxes(0, 1)
    layers = [strategy.layers[slot[0]] for slot in strategy.slots()]
    runs = itertools.groupby(places, key=layers.__getitem__)
    return [Segment(layer, layout_of(layer, mesh), numbers[..., list(run)]) for layer, run in runs]


def repeat(count: Index, body: Callable[[Any, Tree], Tree], carry: Tree) -> Tree:
    return body(0, carry) if isinstance(count, int) and count == 1 else lax.fori_loop(0, count, body, carry)


class Turn(NamedTuple):
    """Which of a stage's chunks runs, and where its activations are stashed. An inactive turn runs no layer."""

    chunk: Index = 0
    slot: Index = 0
    active: jax.Array | None = None


class Stack:
    """The layers of one stage. Activations come in and go out in the `boundary` layout."""

    def __init__(
        self,
        segments: Sequence[Segment],
        layers: Sequence[Layer],
        shardings: Sequence[Tree],
        weights: Sequence[Tree],
        boundary: Layout,
    ) -> None:
        self.boundary = boundary
        halves = map(functools.cache(SplitGradient), layers)  # segments that share a layer are traced once
        self.loops = [_Loop(*parts) for parts in zip(segments, halves, shardings, weights, strict=True)]

    def new_stash(self, x: jax.Array, contexts: Mapping[Layout, Tree], slots: int = 1) -> list[Tree]:
        return [loop.new_stash(self.boundary.move(x, loop.layout), contexts[loop.layout], slots) for loop in self.loops]

    def forward(
        self, x: jax.Array, contexts: Mapping[Layout, Tree], stash: list[Tree] | None, turn: Turn
    ) -> tuple[jax.Array, list[Tree] | None]:
        """With no stash, nothing is kept for a backward pass."""
        layout, filled = self.boundary, []
        for loop, part in zip(self.loops, stash or [None] * len(self.loops), strict=True):
            with jax.named_scope(loop.segment.name):
                x, part = loop.forward(layout.move(x, loop.layout), contexts[loop.layout], part, turn)
            layout = loop.layout
            filled.append(part)
        return layout.move(x, self.boundary), stash and filled

    def backward(
        self, dx: jax.Array, contexts: Mapping[Layout, Tree], stash: list[Tree], totals: list[Tree], turn: Turn
    ) -> tuple[jax.Array, list[Tree]]:
        """The input's gradient, and `totals` with the weights' gradients added."""
        layout, totals = self.boundary, list(totals)
        for number, loop in reversed(list(enumerate(self.loops))):
            with jax.named_scope(f"{loop.segment.name}_backward"):
                dx = layout.move(dx, loop.layout)
                dx, totals[number] = loop.backward(dx, contexts[loop.layout], stash[number], totals[number], turn)
            layout = loop.layout
        return layout.move(dx, self.boundary), totals


class _Loop:
    """One segment's layers.

    A collective can hide only behind work of its own iteration. So ZeRO-3 gathers each layer's weights one iteration
    early, and ZeRO-2 and 3 reduce each layer's gradient one iteration late. The row past the end that this reaches is
    clamped: what is fetched there is not used, and what is added there is zero.
    """

    def __init__(self, segment: Segment, halves: SplitGradient, sharding: Tree, weights: Tree) -> None:
        self.segment, self.layout, self.halves = segment, segment.layout, halves
        self.sharding, self.weights = sharding, weights
        self.gathers_early, self.reduces_late = (segment.length > 1 and segment.zero >= stage for stage in (3, 2))

    def new_stash(self, x: jax.Array, context: Tree, slots: int) -> list[jax.Array]:
        _, kept = jax.eval_shape(self.halves.forward, self._weights_at(0, x)[0], x, context, jnp.int32(0))
        return [lax.empty((slots * self.segment.length, *array.shape), array.dtype) for array in kept]

    def forward(self, x: jax.Array, context: Tree, stash: Tree, turn: Turn) -> tuple[jax.Array, Tree]:
        first, count = self._span(turn)
        start = turn.chunk * self.segment.length

        def one_layer(place: Index, carry: Tree) -> Tree:
            x, stash, early = carry
            if self.gathers_early:
                weights, early = early, self._gather(_take(self.weights, start + place + 1))
            else:
                weights, x = self._weights_at(start + place, x)
            if stash is None:
                return self.halves.whole(weights, x, context, first + place), None, early
            x, kept = self.halves.forward(weights, x, context, first + place)
            return x, _put(stash, turn.slot * self.segment.length + place, kept), early

        early, x = self._weights_at(start, x) if self.gathers_early else (None, x)
        return repeat(count, one_layer, (x, stash, early))[:2]

    def backward(self, dx: jax.Array, context: Tree, stash: Tree, totals: Tree, turn: Turn) -> tuple[jax.Array, Tree]:
        first, count = self._span(turn)
        start = turn.chunk * self.segment.length

        @jax.named_scope("accumulate")
        def add(totals: Tree, row: Index, gradients: Tree) -> Tree:
            gradients = jax.tree.map(ShardedParameter.for_accumulator, self.sharding, gradients)
            return _put(totals, row, jax.tree.map(jnp.add, _take(totals, row), gradients))

        def one_layer(done: Index, carry: Tree) -> Tree:
            dx, totals, early, late = carry
            place = count - 1 - done
            if self.gathers_early:
                weights, early = early, self._gather(_take(self.weights, start + place - 1))
            else:
                weights, dx = self._weights_at(start + place, dx)
            kept = _take(stash, turn.slot * self.segment.length + place)
            if self.segment.length == 1:
                # With no loop between the passes, XLA would merge recomputed values with the first, and keep those.
                weights, kept, dx = lax.optimization_barrier((weights, kept, dx))
            gradients, dx = self.halves.backward(weights, context, first + place, kept, dx)
            if self.reduces_late:
                gradients, late = late, gradients
            return dx, add(totals, start + place + self.reduces_late, gradients), early, late

        early, dx = self._weights_at(start + count - 1, dx) if self.gathers_early else (None, dx)
        late = jax.tree.map(jnp.zeros_like, self._weights_at(0, dx)[0]) if self.reduces_late else None
        dx, totals, _, late = repeat(count, one_layer, (dx, totals, early, late))
        return dx, add(totals, start, late) if self.reduces_late else totals

    def _span(self, turn: Turn) -> tuple[jax.Array, Index]:
        """The first layer's number, and how many layers run."""
        if turn.active is None:
            return jnp.int32(self.segment.numbers[0, 0, 0]), self.segment.length
        numbers = jnp.asarray(self.segment.numbers, jnp.int32)[sbp.index((STAGE,)), turn.chunk]
        return numbers[0], jnp.where(turn.active, (numbers >= 0).sum(), 0)

    def _weights_at(self, row: Index, x: jax.Array) -> tuple[Tree, jax.Array]:
        weights = _take(self.weights, row)
        if self.segment.zero == 3:
            # Tied to the activations, or XLA would hoist a fixed row's gather out of the step's loop, and keep it.
            weights, x = lax.optimization_barrier((weights, x))
        return self._gather(weights), x

    def _gather(self, weights: Tree) -> Tree:
        return jax.tree.map(ShardedParameter.for_use, self.sharding, weights)


def _take(stacks: Tree, row: Index) -> Tree:
    return jax.tree.map(
        lambda stack: lax.dynamic_index_in_dim(stack, row, 0, False, allow_negative_indices=False), stacks
    )


def _put(stacks: Tree, row: Index, values: Tree) -> Tree:
    def put(stack: jax.Array, value: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(stack, value, row, 0, allow_negative_indices=False)

    return jax.tree.map(put, stacks, values)
