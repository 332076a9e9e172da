"""A stage's layers, run forward and backward as loops over stacked weights.

The backward loop is written out rather than left to `jax.grad`. That lets each layer's gradient go straight into the
accumulator, lets ZeRO-3 gather a layer for just as long as it is used, and lets a pipeline run the two passes apart.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import STAGE, Layout
from jaxgpt.parallel.segments import Segment, loops_of
from jaxgpt.parallel.split_gradient import SplitGradient, Sums, add_sums
from jaxgpt.parallel.zero import ShardedParameter
from jaxgpt.util.trees import Tree

Index = jax.Array | int
Contexts = Mapping[Layout, Tree]


def repeat(count: Index, body: Callable[[Any, Tree], Tree], carry: Tree) -> Tree:
    return body(0, carry) if isinstance(count, int) and count == 1 else lax.fori_loop(0, count, body, carry)


class Chunk(NamedTuple):
    """Which of a stage's virtual chunks runs, and where its activations are stashed."""

    number: Index = 0
    slot: Index = 0
    length: Index | None = None
    """How many layers run. None outside a pipeline, where all do."""
    live: jax.Array | None = None
    """How many of those count, if not all. The rest run only to join in other stages' collectives."""


class StackedLayers(NamedTuple):
    """A segment, with its code and its weights."""

    segment: Segment
    halves: SplitGradient
    sharded: Tree
    weights: Tree

    def gather(self, row: Index, after: Tree = None) -> tuple[Tree, Tree]:
        """A row's weights, once `after` exists, and `after` again."""
        weights = _take(self.weights, row)
        if self.segment.zero == 3 and after is not None:
            # Or XLA would merge a fixed row's gathers, hoist them out of the step's loop, and keep them.
            weights, after = lax.optimization_barrier((weights, after))
        return jax.tree.map(ShardedParameter.for_use, self.sharded, weights), after

    @jax.named_scope("accumulate")
    def add(self, totals: Tree, row: Index, gradients: Tree) -> Tree:
        gradients = jax.tree.map(ShardedParameter.for_accumulator, self.sharded, gradients)
        return _put(totals, row, jax.tree.map(jnp.add, _take(totals, row), gradients))


class Stack:
    """The layers of one stage. Activations come in and go out in the `boundary` layout.

    The stash and the gradient totals are lists, with an entry for each of `layers`.
    """

    def __init__(self, layers: Sequence[StackedLayers], boundary: Layout) -> None:
        self.layers, self.boundary = layers, boundary
        loops = loops_of([each.segment for each in layers])
        self.loops = [_LayerLoop({index: layers[index] for index in loop}) for loop in loops]

    def new_stash(self, x: jax.Array, contexts: Contexts, slots: int = 1, spare: bool = False) -> list[Tree]:
        """A `spare` row, the last, takes what a chunk with no live layer would keep."""

        def stash(layers: StackedLayers) -> list[jax.Array]:
            layout, length = layers.segment.layout, layers.segment.length
            arguments = layers.gather(0)[0], self.boundary.move(x, layout), contexts[layout], jnp.int32(0)
            _, kept = jax.eval_shape(layers.halves.forward, *arguments)
            return [lax.empty((slots * length + spare, *array.shape), array.dtype) for array in kept]

        return list(map(stash, self.layers))

    def forward(
        self, x: jax.Array, contexts: Contexts, stash: list[Tree] | None, sums: Sums, chunk: Chunk
    ) -> tuple[jax.Array, list[Tree] | None, Sums]:
        """With no stash, nothing is kept for a backward pass."""
        layout, filled = self.boundary, dict(enumerate(stash or ()))
        for loop in self._reached(chunk):
            with jax.named_scope(loop.segment.name):
                x, layout = layout.move(x, loop.segment.layout), loop.segment.layout
                x, own, sums = loop.forward(x, contexts[layout], stash and loop.own(stash), sums, chunk)
            filled |= own or {}
        return layout.move(x, self.boundary), stash and list(filled.values()), sums

    def backward(
        self, dx: jax.Array, contexts: Contexts, stash: list[Tree], totals: list[Tree], chunk: Chunk
    ) -> tuple[jax.Array, list[Tree]]:
        """The input's gradient, and `totals` with the weights' gradients added."""
        layout, added = self.boundary, dict(enumerate(totals))
        for loop in reversed(self._reached(chunk)):
            with jax.named_scope(f"{loop.segment.name}_backward"):
                dx, layout = layout.move(dx, loop.segment.layout), loop.segment.layout
                dx, own = loop.backward(dx, contexts[layout], loop.own(stash), loop.own(totals), chunk)
            added |= own
        return layout.move(dx, self.boundary), list(added.values())

    def _reached(self, chunk: Chunk) -> list["_LayerLoop"]:
        length = chunk.length
        return [loop for loop in self.loops if not isinstance(length, int) or loop.segment.places[0] < length]


class _LayerLoop:
    """A loop whose every trip runs one period of the pattern: a row of each of its stacks.

    A collective can hide only behind work of its own trip. So ZeRO-3 gathers each layer's weights one layer early, and
    ZeRO-2 and 3 reduce each layer's gradient one layer late. The row past the end that this reaches is clamped: what is
    fetched there is not used, and what is added there is zero.
    """

    def __init__(self, stacks: dict[int, StackedLayers]) -> None:
        self.stacks, self.order = stacks, list(stacks)
        self.segment = stacks[self.order[0]].segment
        self.gathers_early, self.reduces_late = (self.segment.length > 1 and self.segment.zero >= n for n in (3, 2))

    def own(self, entries: list[Tree]) -> dict[int, Tree]:
        return {index: entries[index] for index in self.order}

    def forward(self, x: jax.Array, context: Tree, stash: Tree, sums: Sums, chunk: Chunk) -> Tree:
        first, count = self._span(chunk)
        start, period = chunk.number * self.segment.length, len(self.order)

        def one_period(place: Index, carry: Tree) -> Tree:
            x, stash, sums, early = carry
            for phase, (index, layers) in enumerate(self.stacks.items()):
                weights, early, x = self._weights(start + place, phase, +1, early, x)
                arguments = weights, x, context, first + place * period + phase
                if stash is None:
                    y, more = layers.halves.whole(*arguments)
                else:
                    (y, more), kept = layers.halves.forward(*arguments)
                    row = chunk.slot * self.segment.length + place
                    if chunk.live is not None and kept:
                        row = jnp.where(chunk.live > 0, row, len(stash[index][0]) - 1)
                    stash = stash | {index: _put(stash[index], row, kept)}
                x, sums = self._if_live(chunk, place, (y, add_sums(sums, more)), (x, sums))
            return x, stash, sums, early

        early, x = self.stacks[self.order[0]].gather(start, after=x) if self.gathers_early else (None, x)
        return repeat(count, one_period, (x, stash, sums, early))[:3]

    def backward(self, dx: jax.Array, context: Tree, stash: Tree, totals: Tree, chunk: Chunk) -> tuple[jax.Array, Tree]:
        first, count = self._span(chunk)
        start, period = chunk.number * self.segment.length, len(self.order)

        def add(totals: Tree, row: Index, phase: int, gradients: Tree) -> Tree:
            index = self.order[phase % period]
            return totals | {index: self.stacks[index].add(totals[index], row + phase // period, gradients)}

        def one_period(done: Index, carry: Tree) -> Tree:
            dx, totals, early, late = carry
            place = count - 1 - done
            for phase, (index, layers) in reversed(list(enumerate(self.stacks.items()))):
                weights, early, dx = self._weights(start + place, phase, -1, early, dx)
                kept = _take(stash[index], chunk.slot * self.segment.length + place)
                if self.segment.length == 1 or period > 1:
                    # Or XLA would merge recomputed values with the first ones, or recompute a whole period at once.
                    weights, kept, dx = lax.optimization_barrier((weights, kept, dx))
                found = layers.halves.backward(weights, context, first + place * period + phase, kept, dx)
                gradients, dx = self._if_live(chunk, place, found, (jax.tree.map(lambda _: 0, found[0]), dx))
                if self.reduces_late:
                    gradients, late = late, gradients
                totals = add(totals, start + place, phase + self.reduces_late, gradients)
            return dx, totals, early, late

        opening, closing = self.stacks[self.order[0]], self.stacks[self.order[-1]]
        early, dx = closing.gather(start + count - 1, after=dx) if self.gathers_early else (None, dx)
        late = jax.tree.map(jnp.zeros_like, opening.gather(0)[0]) if self.reduces_late else None
        dx, totals, _, late = repeat(count, one_period, (dx, totals, early, late))
        return dx, add(totals, start, 0, late) if self.reduces_late else totals

    def _weights(self, row: Index, phase: int, way: int, early: Tree, x: jax.Array) -> tuple[Tree, Tree, jax.Array]:
        """A layer's weights, those of the next one along `way` if they are gathered early, and `x` again."""
        if not self.gathers_early:
            weights, x = self.stacks[self.order[phase]].gather(row, after=x)
            return weights, None, x
        rows_on, phase = divmod(phase + way, len(self.order))
        # Untied, all of a period's gathers could start at once.
        following, tied = self.stacks[self.order[phase]].gather(row + rows_on, x if len(self.order) > 1 else None)
        return early, following, x if tied is None else tied

    def _span(self, chunk: Chunk) -> tuple[jax.Array, Index]:
        """The first layer's number, and how many trips run."""
        if chunk.length is None:
            return jnp.int32(self.segment.numbers[0, 0, 0]), self.segment.length
        first = jnp.asarray(self.segment.numbers, jnp.int32)[sbp.index((STAGE,)), chunk.number, 0]
        return first, self._trips(chunk.length)

    def _trips(self, layers: Index) -> Index:
        """Those that lie within a chunk's first layers."""
        trips = (layers > np.array(self.segment.places)).sum()
        return int(trips) if isinstance(layers, int) else trips

    def _if_live(self, chunk: Chunk, place: Index, result: Tree, otherwise: Tree) -> Tree:
        """A choice and not a product, since what does not count need not be finite."""
        if chunk.live is None:
            return result
        return jax.tree.map(functools.partial(jnp.where, place < self._trips(chunk.live)), result, otherwise)


def _take(stacks: Tree, row: Index) -> Tree:
    return jax.tree.map(
        lambda stack: lax.dynamic_index_in_dim(stack, row, 0, False, allow_negative_indices=False), stacks
    )


def _put(stacks: Tree, row: Index, values: Tree) -> Tree:
    def put(stack: jax.Array, value: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(stack, value, row, 0, allow_negative_indices=False)

    return jax.tree.map(put, stacks, values)
