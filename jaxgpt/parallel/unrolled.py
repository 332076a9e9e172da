"""Layers as straight-line code, outside a pipeline. Nothing is copied into a stash, or sliced out of a stack.

XLA could move such work anywhere. Barriers hold it to the order of stack.py's loops, and so to their memory: ZeRO-3
gathers a layer's weights during the layer before, and ZeRO-2 and 3 reduce its gradients during the layer after.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpt.parallel.mesh import Layout
from jaxgpt.parallel.split_gradient import Layer, SplitGradient
from jaxgpt.parallel.stack import Segment, Tree, Turn
from jaxgpt.parallel.zero import ShardedParameter


class UnrolledStack:
    """A `Stack` whose segments have one layer each."""

    def __init__(
        self,
        segments: Sequence[Segment],
        layers: Sequence[Layer],
        shardings: Sequence[Tree],
        weights: Sequence[Tree],
        boundary: Layout,
    ) -> None:
        self.segments, self.shardings, self.boundary = segments, shardings, boundary
        self.weights = jax.tree.map(lambda stack: stack[0], list(weights))
        # cuBLASLt adds an fp32 gradient to its accumulator as it multiplies.
        self.halves = list(map(functools.cache(functools.partial(SplitGradient, fp32_gradients=True)), layers))

    def new_stash(self, x: jax.Array, contexts: Mapping[Layout, Tree]) -> list[Tree]:
        return [None] * len(self.segments)

    def forward(
        self, x: jax.Array, contexts: Mapping[Layout, Tree], stash: list[Tree] | None, turn: Turn
    ) -> tuple[jax.Array, list[Tree] | None]:
        layout, filled = self.boundary, []
        early, x = self._gather(0, after=x)
        for number, (segment, halves) in enumerate(zip(self.segments, self.halves, strict=True)):
            with jax.named_scope(segment.name):
                x = layout.move(x, segment.layout)
            early, (weights, x) = self._gather(number + 1, after=(early, x))
            with jax.named_scope(segment.name):
                arguments = weights, x, contexts[segment.layout], jnp.int32(number)
                x, kept = (halves.whole(*arguments), None) if stash is None else halves.forward(*arguments)
            layout = segment.layout
            filled.append(kept)
        return layout.move(x, self.boundary), stash and filled

    def backward(
        self, dx: jax.Array, contexts: Mapping[Layout, Tree], stash: list[Tree], totals: list[Tree], turn: Turn
    ) -> tuple[jax.Array, list[Tree]]:
        layout, totals, late = self.boundary, list(totals), None
        early, dx = self._gather(len(self.segments) - 1, after=dx, way="_backward")
        for number, segment in reversed(list(enumerate(self.segments))):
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
                late, dx = self.halves[number].backward(weights, contexts[segment.layout], jnp.int32(number), kept, dx)
            if segment.zero < 2 or number == 0:
                totals[number], late = self._add(number, totals[number], late), None
            layout = segment.layout
        return layout.move(dx, self.boundary), totals

    def _gather(self, number: int, after: Tree, way: str = "") -> tuple[Tree, Tree]:
        """A layer's weights, once `after` exists, and `after` again."""
        if not 0 <= number < len(self.segments):
            return None, after
        weights = self.weights[number]
        if self.segments[number].zero == 3:
            # Or XLA would merge the gathers, hoist them out of the step's loop, and keep them.
            weights, after = lax.optimization_barrier((weights, after))
        with jax.named_scope(self.segments[number].name + way):
            return jax.tree.map(ShardedParameter.for_use, self.shardings[number], weights), after

    def _add(self, number: int, totals: Tree, gradients: Tree) -> Tree:
        with jax.named_scope(f"{self.segments[number].name}_backward/accumulate"):
            gradients = jax.tree.map(ShardedParameter.for_accumulator, self.shardings[number], gradients)
            return jax.tree.map(lambda total, gradient: (total[0] + gradient)[None], totals, gradients)
