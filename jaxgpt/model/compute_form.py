"""The layers' weights as a step multiplies by them: Q, K and V apart, and when unrolled, each layer apart.

They are cut from the stored stacks once a step, and their gradients are joined once. So the state and its checkpoints
are the same either way.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpt.model.sections import join_sections, split_sections
from jaxgpt.model.storage import Storage
from jaxgpt.parallel.zero import ShardedParameter
from jaxgpt.util.trees import Tree


class ComputeForm:
    """`segments` and `sharded` are as in `Storage`. `cut` and `join` work on one device's share."""

    def __init__(self, storage: Storage, unrolled: bool, by_chunk: bool = False) -> None:
        """With `by_chunk`, unrolling also parts a stage's virtual chunks, whose segments then come in turn."""
        self._stored, self.is_by_chunk = storage.sharded["layers"], unrolled and by_chunk
        self._pieces = [segment.unrolled(by_chunk) if unrolled else [segment] for segment in storage.segments]
        # Which piece of which stack, in running order.
        self._order = sorted(
            ((stack, row) for stack, pieces in enumerate(self._pieces) for row in range(len(pieces))),
            key=lambda at: (at[1] // storage.segments[at[0]].length, self._pieces[at[0]][at[1]].places[0]),
        )
        self.segments = [self._pieces[stack][row] for stack, row in self._order]
        apart = jax.tree.map(_apart, self._stored)
        self.sharded = storage.sharded | {"layers": [apart[stack] for stack, _ in self._order]}

    def cut(self, stored: Tree) -> Tree:
        def piece(row: int, count: int, sharded: ShardedParameter, stack: jax.Array) -> Any:
            rows = jax.lax.slice_in_dim(stack, row, None, count)  # one from each virtual chunk
            return split_sections(rows, sections) if (sections := sharded.declared.sections) else rows

        layers = [
            jax.tree.map(functools.partial(piece, row, len(self._pieces[n])), self._stored[n], stored["layers"][n])
            for n, row in self._order
        ]
        return stored | {"layers": layers}

    def join(self, cut: Tree) -> Tree:
        def stack(sharded: ShardedParameter, *pieces: Any) -> jax.Array:
            sections = sharded.declared.sections
            rows = jnp.stack([join_sections(piece, sections) if sections else piece for piece in pieces], axis=1)
            return rows.reshape(-1, *rows.shape[2:])

        trees = dict(zip(self._order, cut["layers"], strict=True))
        layers = [
            jax.tree.map(stack, self._stored[number], *(trees[number, row] for row in range(len(pieces))))
            for number, pieces in enumerate(self._pieces)
        ]
        return cut | {"layers": layers}


def _apart(sharded: ShardedParameter) -> Any:
    def narrowed(width: int) -> ShardedParameter:
        shape, padded = ((*s[:-1], s[-1] * width // sum(sections)) for s in (sharded.shape, sharded.padded_shape))
        return dataclasses.replace(
            sharded, declared=dataclasses.replace(sharded.declared, shape=shape), padded_shape=padded
        )

    sections = sharded.declared.sections
    return tuple(map(narrowed, sections)) or sharded
