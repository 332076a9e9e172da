"""Layers as straight-line code. Nothing is sliced out of a stack or, outside a pipeline, copied into a stash.

XLA could move such work anywhere. Barriers hold it to the order of stack.py's loops, and so to their memory: ZeRO-3
gathers a layer's weights during the layer before, and ZeRO-2 and 3 reduce its gradients during the layer after.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpt.parallel.mesh import Layout
from jaxgpt.parallel.split_gradient import Sums, add_sums
from jaxgpt.parallel.stack import Chunk, Contexts, Stack, StackedLayers
from jaxgpt.util.trees import Tree


class UnrolledStack:
    """A `Stack` whose segments have one layer each, and stand in order."""

    def __init__(self, layers: Sequence[StackedLayers], boundary: Layout) -> None:
        self.layers, self.boundary = layers, boundary

    def new_stash(self, x: jax.Array, contexts: Contexts) -> list[Tree]:
        return [None] * len(self.layers)

    def forward(
        self, x: jax.Array, contexts: Contexts, stash: list[Tree] | None, sums: Sums, chunk: Chunk
    ) -> tuple[jax.Array, list[Tree] | None, Sums]:
        layout, filled = self.boundary, []
        early, x = self._gather(0, after=x)
        for number, (segment, halves, _, _) in enumerate(self.layers):
            with jax.named_scope(segment.name):
                x = layout.move(x, segment.layout)
            early, (weights, x) = self._gather(number + 1, after=(early, x))
            with jax.named_scope(segment.name):
                arguments = weights, x, contexts[segment.layout], jnp.int32(number)
                (x, more), kept = (halves.whole(*arguments), None) if stash is None else halves.forward(*arguments)
            layout, sums = segment.layout, add_sums(sums, more)
            filled.append(kept)
        return layout.move(x, self.boundary), stash and filled, sums

    def backward(
        self, dx: jax.Array, contexts: Contexts, stash: list[Tree], totals: list[Tree], chunk: Chunk
    ) -> tuple[jax.Array, list[Tree]]:
        layout, totals, late = self.boundary, list(totals), None
        early, dx = self._gather(len(self.layers) - 1, after=dx, way="_backward")
        for number, (segment, halves, _, _) in reversed(list(enumerate(self.layers))):
            with jax.named_scope(f"{segment.name}_backward"):
                dx = layout.move(dx, segment.layout)
            # This also keeps XLA from merging recomputed values with the first ones, and keeping those.
            done = slice(number + 1, number + 3)
            early, kept, dx, late, totals[done] = lax.optimization_barrier(
                (early, stash[number], dx, late, totals[done])
            )
            early, (weights, dx) = self._gather(number - 1, after=(early, dx), way="_backward")
            if late is not None:
                totals[number + 1] = self._add(number + 1, totals[number + 1], late)
            with jax.named_scope(f"{segment.name}_backward"):
                late, dx = halves.backward(weights, contexts[segment.layout], jnp.int32(number), kept, dx)
            if segment.zero < 2 or number == 0:
                totals[number], late = self._add(number, totals[number], late), None
            layout = segment.layout
        return layout.move(dx, self.boundary), totals

    def _gather(self, number: int, after: Tree, way: str = "") -> tuple[Tree, Tree]:
        if not 0 <= number < len(self.layers):
            return None, after
        with jax.named_scope(self.layers[number].segment.name + way):
            return self.layers[number].gather(0, after)

    def _add(self, number: int, totals: Tree, gradients: Tree) -> Tree:
        with jax.named_scope(f"{self.layers[number].segment.name}_backward"):
            return self.layers[number].add(totals, 0, gradients)


class ChunkStacks:
    """A pipeline's stage, with a `Stack` of single layers for each virtual chunk. They share one stash.

    A branch is compiled for one chunk, so matmuls read their weights and add to their accumulators in place.
    """

    def __init__(self, layers: Sequence[StackedLayers], boundary: Layout, chunks: int) -> None:
        self.places = len(layers) // chunks
        self.stacks = [Stack(layers[self._own(number)], boundary) for number in range(chunks)]
        self.new_stash = self.stacks[0].new_stash

    def forward(self, x: jax.Array, contexts: Contexts, stash: list[Tree] | None, sums: Sums, chunk: Chunk) -> Tree:
        return self.stacks[int(chunk.number)].forward(x, contexts, stash, sums, chunk._replace(number=0))

    def backward(self, dx: jax.Array, contexts: Contexts, stash: list[Tree], totals: list[Tree], chunk: Chunk) -> Tree:
        stack, own, totals = self.stacks[int(chunk.number)], self._own(int(chunk.number)), list(totals)
        dx, totals[own] = stack.backward(dx, contexts, stash, totals[own], chunk._replace(number=0))
        return dx, totals

    def _own(self, number: int) -> slice:
        return slice(number * self.places, (number + 1) * self.places)
