"""The layers' weights as a step multiplies by them: Q, K and V apart, and when unrolled, each layer apart.

They are cut from the stored stacks once a step, and their gradients are joined once. So the state and its checkpoints
are the same either way.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpt.model.sections import Sections, join_sections, split_sections
from jaxgpt.model.storage import Storage
from jaxgpt.parallel.stack import Tree
from jaxgpt.parallel.zero import ShardedParameter


class ComputeForm:
    """`segments` and `sharded` are as in `Storage`. `cut` and `join` work on one device's share."""

    def __init__(self, storage: Storage, unrolled: bool) -> None:
        self._sections = storage.gpt.block.sections
        self._pieces = [segment.unrolled() if unrolled else [segment] for segment in storage.segments]
        self.segments = [piece for pieces in self._pieces for piece in pieces]

        def apart(sharded: ShardedParameter, sections: Sections) -> Any:
            return tuple(_narrowed(sharded, width, sum(sections)) for width in sections) or sharded

        layers = [jax.tree.map(apart, tree, self._sections) for tree in storage.sharded["layers"]]
        self.sharded = storage.sharded | {
            "layers": [tree for tree, pieces in zip(layers, self._pieces, strict=True) for _ in pieces]
        }

    def cut(self, stored: Tree) -> Tree:
        def piece(place: int, count: int, stack: jax.Array, sections: Sections) -> Any:
            rows = jax.lax.slice_in_dim(stack, place, None, count)  # one from each virtual chunk
            return split_sections(rows, sections) if sections else rows

        layers = [
            jax.tree.map(functools.partial(piece, place, len(pieces)), stacks, self._sections)
            for stacks, pieces in zip(stored["layers"], self._pieces, strict=True)
            for place in range(len(pieces))
        ]
        return stored | {"layers": layers}

    def join(self, cut: Tree) -> Tree:
        def stack(sections: Sections, *pieces: Any) -> jax.Array:
            rows = jnp.stack([join_sections(piece, sections) if sections else piece for piece in pieces], axis=1)
            return rows.reshape(-1, *rows.shape[2:])

        trees = iter(cut["layers"])
        layers = [
            jax.tree.map(stack, self._sections, *(next(trees) for _ in pieces), is_leaf=lambda x: isinstance(x, tuple))
            for pieces in self._pieces
        ]
        return cut | {"layers": layers}


def _narrowed(sharded: ShardedParameter, width: int, whole: int) -> ShardedParameter:
    shape, padded = ((*sizes[:-1], sizes[-1] * width // whole) for sizes in (sharded.shape, sharded.padded_shape))
    return dataclasses.replace(sharded, shape=shape, padded_shape=padded)
