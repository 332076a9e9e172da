"""Any Optax transformation on a mesh. Its state is opaque: a leaf that is named and shaped like a parameter is placed
and saved like it, and the rest are replicated.

An elementwise one works on the weights as they are stored. Any other gets the logical ones, with no padding and with
the layers in order, so that no layout can change what it computes.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxgpt.optim.optimizers  # noqa: F401  (it registers them)
from jaxgpt.config import Config
from jaxgpt.config.extensions import registered
from jaxgpt.errors import UserError
from jaxgpt.model.gpt import Gpt
from jaxgpt.model.storage import Storage
from jaxgpt.parallel.logical import LogicalTree
from jaxgpt.util.trees import Tree, map_named, named_leaves


class Optimizer:
    """The one that a config names, and the size of its state."""

    def __init__(self, config: Config) -> None:
        extension, gpt = registered("optimizer.name", config.optimizer.name), Gpt(config.model)
        self.name, self.is_elementwise = config.optimizer.name, extension.traits["elementwise"]
        self.build = extension.bind(config)
        params = gpt.logical_shapes()
        init = jax.make_jaxpr(lambda rates, params: self.init(gpt.declarations, params, *rates), return_shape=True)
        traced, state = init((0.0, 0.0), params)
        if _reaches_outputs(traced.jaxpr, traced.jaxpr.invars[:2]):
            raise UserError(
                f"The optimizer {self.name} keeps learning_rate or weight_decay in its state, as inject_hyperparams "
                "does, so the schedules would never reach it. Use them only in its updates."
            )
        self.owners = _owners(state, params)
        """The parameter that a leaf of the state is like, both by logical name."""
        self.bytes_per_value: dict[str, int] = collections.defaultdict(int)
        """For each parameter."""
        self.replicated_bytes = 0
        for name, leaf in named_leaves(state).items():
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                raise UserError(f"The optimizer {self.name} can't save the key {name}. Keep its jax.random.key_data.")
            if name in self.owners:
                self.bytes_per_value[self.owners[name]] += leaf.dtype.itemsize
            elif self.is_elementwise and _owners({name: leaf}, params, any_shape=True):
                raise UserError(
                    f"The optimizer {self.name} is registered as elementwise, but its state {name} is not shaped like "
                    "its parameter. Leave out elementwise=True."
                )
            else:
                self.replicated_bytes += leaf.size * leaf.dtype.itemsize

    def init(self, declarations: Tree, params: Tree, learning_rate: Any = 0.0, weight_decay: Any = 0.0) -> Tree:
        """A state that is not a dictionary is put in one, so that every leaf has a name."""
        state = self.build(jnp.asarray(learning_rate), jnp.asarray(weight_decay), declarations).init(params)
        return state if isinstance(state, dict) and "state" not in state else {"state": state}


class ShardedOptimizer:
    def __init__(self, config: Config, storage: Storage) -> None:
        self._optimizer, self._weights = Optimizer(config), storage.logical
        if self._optimizer.is_elementwise:
            self._declarations, params = jax.tree.map(lambda s: s.declared, storage.sharded), storage.abstract()
            sources = {
                name: (parameter, [name.removesuffix(owner) + piece for piece in pieces])
                for name, owner in self._optimizer.owners.items()
                for parameter, pieces in [storage.logical.sources[owner]]
            }
        else:
            self._declarations, params, sources = storage.gpt.declarations, storage.logical.abstract(), {}
        state = jax.eval_shape(lambda params: self._optimizer.init(self._declarations, params), params)
        owners, arrays = _owners(state, params), named_leaves(params)

        def placed(name: str, leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = arrays[owners[name]].sharding if name in owners else NamedSharding(storage.mesh, PartitionSpec())
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        self.state = LogicalTree(map_named(placed, state), sources)

    def init(self, params: Tree) -> Tree:
        return self._optimizer.init(self._declarations, self._as_seen(params))

    def update(
        self, params: Tree, state: Tree, gradients: Tree, learning_rate: jax.Array, weight_decay: jax.Array
    ) -> tuple[Tree, Tree]:
        """The new weights and state."""
        transformation = self._optimizer.build(learning_rate, weight_decay, self._declarations)
        updates, new = transformation.update(self._as_seen(gradients), state.get("state", state), self._as_seen(params))
        if not self._optimizer.is_elementwise:
            updates = self._weights.cut(updates)
        new = jax.tree.map(
            lambda old, leaf: jnp.asarray(leaf, old.dtype), state, {"state": new} if "state" in state else new
        )
        return optax.apply_updates(params, updates), new

    def _as_seen(self, stored: Tree) -> Tree:
        return stored if self._optimizer.is_elementwise else self._weights.join(stored)


def _owners(state: Tree, params: Tree, any_shape: bool = False) -> dict[str, str]:
    """Optax keeps a tree like the parameters' within its state, so such a leaf's name ends with its parameter's."""
    arrays, owners = named_leaves(params), {}
    for name, leaf in named_leaves(state).items():
        endings = (name.split(".", count)[-1] for count in range(name.count(".") + 1))
        if owner := next(
            (end for end in endings if end in arrays and (any_shape or arrays[end].shape == leaf.shape)), None
        ):
            owners[name] = owner
    return owners


def _reaches_outputs(jaxpr: Any, inputs: list[Any]) -> bool:
    reached = set(map(id, inputs))
    for equation in jaxpr.eqns:
        if reached.intersection(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return not reached.isdisjoint(map(id, jaxpr.outvars))
