"""The model's weights on a mesh, and the way between that and the logical, layout-free form.

On the devices the weights are {"embedding", "head", "layers": [one stack for each segment]}, padded to split evenly.
A stack's first dimension runs over (stage, virtual chunk, place in the chunk).
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxgpt.model.definition import Layer, ModuleDef
from jaxgpt.model.gpt import Gpt, stack_name
from jaxgpt.parallel.logical import LogicalParameter, LogicalTree
from jaxgpt.parallel.mesh import Layout, layout_of
from jaxgpt.parallel.segments import Segment, make_segments
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.parallel.zero import ShardedParameter, place
from jaxgpt.util.trees import Tree, map_named, named_leaves


def place_module(module: ModuleDef, layout: Layout, zero: int, mesh_shape: Mapping[str, int]) -> Tree:
    """A tree of ShardedParameters."""
    if isinstance(module, Layer):
        layout, stacked, tile = dataclasses.replace(layout, sequence=module.inner(layout).sequence), True, 1
    else:
        stacked, tile = False, module.config.make_vocab_size_divisible_by
    return jax.tree.map(lambda declared: place(declared, layout, zero, mesh_shape, stacked, tile), module.declarations)


class Storage:
    """With an abstract mesh, it can still tell every shape and sharding."""

    def __init__(self, gpt: Gpt, strategy: Strategy, mesh: Mesh | AbstractMesh) -> None:
        self.gpt, self.mesh = gpt, mesh
        self.segments = make_segments(strategy, mesh, gpt.pattern)
        self.vocabulary = layout_of(strategy.vocabulary, mesh, strategy.context_method)
        self.sharded: Tree = {
            "embedding": place_module(gpt.embedding, self.vocabulary, strategy.vocabulary.zero, mesh.shape),
            "head": place_module(gpt.head, self.vocabulary, strategy.vocabulary.zero, mesh.shape),
            "layers": [place_module(gpt.kinds[s.kind], s.layout, s.strategy.zero, mesh.shape) for s in self.segments],
        }
        self.specs = jax.tree.map(lambda sharded: sharded.spec, self.sharded)
        self.shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), self.specs)
        self.logical = LogicalTree(self.abstract(), self._sources())

    def abstract(self) -> Tree:
        def array(name: str, sharded: ShardedParameter) -> jax.ShapeDtypeStruct:
            stack = [segment.numbers.size] if (segment := self.segment_of(name)) else []
            sharding = NamedSharding(self.mesh, sharded.spec)
            return jax.ShapeDtypeStruct((*stack, *sharded.padded_shape), jnp.float32, sharding=sharding)

        return map_named(array, self.sharded)

    def segment_of(self, name: str) -> Segment | None:
        """That of a stored array, such as `layers.0.mlp.up.weight`."""
        return self.segments[int(name.split(".")[1])] if name.startswith("layers.") else None

    def initial_weights(self, seed: jax.Array) -> Tree:
        """To be jitted with `shardings` as its output: each device then draws only its own share."""
        embedding_key, head_key, layers_key = jax.random.split(jax.random.key(seed, impl="threefry2x32"), 3)

        def layer(kind: int, number: jax.Array) -> Tree:
            weights = self.gpt.kinds[kind].initial_weights(jax.random.fold_in(layers_key, number))
            return jax.tree.map(lambda weight: jnp.where(number >= 0, weight, 0), weights)

        weights = {
            "embedding": self.gpt.embedding.initial_weights(embedding_key),
            "head": self.gpt.head.initial_weights(head_key),
            "layers": [jax.vmap(functools.partial(layer, s.kind))(jnp.ravel(s.numbers)) for s in self.segments],
        }
        return jax.tree.map(ShardedParameter.pad, self.sharded, weights)

    def _sources(self) -> dict[str, tuple[LogicalParameter, list[str]]]:
        sharded, layers = named_leaves(self.sharded), self.gpt.layers
        # Each layer's row in the logical stack of its kind. An empty place, -1, takes the last entry.
        rows = np.array([*(layers[:number].count(layer) for number, layer in enumerate(layers)), -1])
        pieces = collections.defaultdict(list)
        for name, parameter in sharded.items():
            segment = self.segment_of(name)
            pieces[f"{stack_name(segment.kind)}.{parameter.declared.name}" if segment else name].append(name)
        sources = {}
        for name, shape in named_leaves(self.gpt.logical_shapes()).items():
            numbers = [rows[segment.numbers.ravel()] for segment in map(self.segment_of, pieces[name]) if segment]
            parameter = LogicalParameter(shape.shape, [sharded[piece] for piece in pieces[name]], numbers, self.mesh)
            sources[name] = parameter, pieces[name]
        return sources
