"""The model's weights on a mesh, and the way between that and the logical, layout-free form.

On the devices the weights are {"ends": {"embedding", "head"}, "layers": [one stack for each segment]}, padded to
split evenly. A stack's first dimension runs over (stage, virtual chunk, place in the chunk).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxgpt.model.parts import Gpt, Part
from jaxgpt.parallel.logical import LogicalParameter
from jaxgpt.parallel.mesh import layout_of
from jaxgpt.parallel.stack import Tree, make_segments
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.parallel.zero import ShardedParameter, shard


class Storage:
    def __init__(self, gpt: Gpt, strategy: Strategy, mesh: Mesh) -> None:
        self.gpt, self.mesh = gpt, mesh
        self.segments = make_segments(strategy, mesh)
        self.vocabulary = layout_of(strategy.vocabulary, mesh)
        ends: dict[str, Part] = {"embedding": gpt.embedding, "head": gpt.head}
        self.sharded: Tree = {
            "ends": {name: self._shard(part, strategy.vocabulary, stacked=False) for name, part in ends.items()},
            "layers": [self._shard(gpt.block, segment.strategy, stacked=True) for segment in self.segments],
        }
        self.specs = jax.tree.map(lambda sharded: sharded.spec, self.sharded)
        self.shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), self.specs)

        self._logical_structure: Any
        logical_shapes, self._logical_structure = jax.tree.flatten(gpt.logical_shapes())
        self._parameters = [
            LogicalParameter(shape.shape, pieces, [s.numbers.ravel() for s in self.segments], mesh)
            for shape, pieces in zip(logical_shapes, self._by_parameter(self.sharded), strict=True)
        ]

    def _shard(self, part: Part, layer: LayerStrategy, stacked: bool) -> Tree:
        layout = layout_of(layer, self.mesh)
        tile = 1 if stacked else self.gpt.config.make_vocab_size_divisible_by
        return jax.tree.map(
            lambda leaf, declared: shard(leaf.shape, declared, layout, layer.zero, self.mesh, stacked, tile),
            part.shapes,
            part.placements,
        )

    def abstract(self) -> Tree:
        def leaf(stack: tuple[int, ...], sharded: ShardedParameter) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(self.mesh, sharded.spec)
            return jax.ShapeDtypeStruct((*stack, *sharded.padded_shape), jnp.float32, sharding=sharding)

        stacks = zip(self.segments, self.sharded["layers"], strict=True)
        return {
            "ends": jax.tree.map(functools.partial(leaf, ()), self.sharded["ends"]),
            "layers": [jax.tree.map(functools.partial(leaf, (s.numbers.size,)), tree) for s, tree in stacks],
        }

    def initial_weights(self, seed: jax.Array) -> Tree:
        """To be jitted with `shardings` as its output: each device then draws only its own share."""
        embedding_key, head_key, layers_key = jax.random.split(jax.random.key(seed, impl="threefry2x32"), 3)

        def layer(number: jax.Array) -> Tree:
            weights = self.gpt.block.initial_weights(jax.random.fold_in(layers_key, number))
            return jax.tree.map(lambda weight: jnp.where(number >= 0, weight, 0), weights)

        embedding, head = self.gpt.embedding.initial_weights(embedding_key), self.gpt.head.initial_weights(head_key)
        layers = [jax.vmap(layer)(jnp.asarray(segment.numbers.ravel())) for segment in self.segments]
        return jax.tree.map(
            ShardedParameter.pad, self.sharded, {"ends": {"embedding": embedding, "head": head}, "layers": layers}
        )

    def abstract_logical(self) -> Tree:
        return self._logical_structure.unflatten([parameter.abstract for parameter in self._parameters])

    def to_logical(self, weights: Tree) -> Tree:
        """A parameter that is already stored in its logical form is returned as it is, with no copy."""
        pairs = zip(self._parameters, self._by_parameter(weights), strict=True)
        return self._logical_structure.unflatten([parameter.join(pieces) for parameter, pieces in pairs])

    def from_logical(self, logical: Tree) -> Tree:
        """Consumes the JAX arrays among its leaves, so that a model is never held twice."""
        leaves = self._logical_structure.flatten_up_to(logical)
        parts = self._logical_structure.unflatten(
            [p.cut(leaf) for p, leaf in zip(self._parameters, leaves, strict=True)]
        )

        def piece(number: int, tree: Tree) -> Tree:
            return jax.tree.map(lambda pieces: pieces[number], tree, is_leaf=lambda node: isinstance(node, list))

        layers = parts.pop("layers")
        return {"ends": piece(0, parts), "layers": [piece(number, layers) for number in range(len(self.segments))]}

    def _by_parameter(self, stored: Tree) -> list[list[Any]]:
        """For each logical parameter, the leaves of a stored tree that hold it."""
        ends = jax.tree.map(lambda leaf: [leaf], stored["ends"])
        layers = jax.tree.map(lambda *leaves: list(leaves), *stored["layers"])
        return self._logical_structure.flatten_up_to({**ends, "layers": layers})
