"""A parameter's logical form, as checkpoints hold it: layers in order and no padding, but still spread over devices."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import STAGE, dispatched
from jaxgpt.parallel.sbp import Axes
from jaxgpt.parallel.zero import ShardedParameter
from jaxgpt.util.trees import Tree, map_named, named_leaves, nest


@dataclass(frozen=True)
class Padded:
    """A logical array whose dimensions had to grow at their ends, since JAX splits only evenly. No file has them so."""

    array: Any
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.array.dtype.itemsize

    def block_until_ready(self) -> "Padded":
        self.array.block_until_ready()
        return self


def held(leaf: Any) -> Any:
    """What the devices hold of a logical array."""
    return leaf.array if isinstance(leaf, Padded) else leaf


class LogicalParameter:
    """Joins the stored pieces of one parameter, and cuts them out again.

    `numbers` gives the logical row of each row of each piece, or -1 for an empty row. A parameter outside the layers
    has one piece. If it `pads`, the joined array keeps the first piece's padding, and gets what more it needs to split.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        pieces: list[ShardedParameter],
        numbers: list[np.ndarray],
        mesh: Any,
        pads: bool = False,
    ) -> None:
        self._pieces, self._numbers, self._mesh, self._pads = pieces, numbers, mesh, pads
        self._stacked = len(shape) - len(pieces[0].shape)
        self._shape = [*shape[: self._stacked], *pieces[0].padded_shape] if pads else list(shape)
        in_order = not self._stacked or np.array_equal(numbers[0], np.arange(shape[0]))
        self.is_stored_as_is = in_order and not any(self._growth(pieces[0]))
        self._axes = _axes_of(pieces[0]) if self.is_stored_as_is else self._spread()
        self._spec = PartitionSpec(*(axes or None for axes in self._axes))
        self.abstract = jax.ShapeDtypeStruct(self._shape, jnp.float32, sharding=NamedSharding(mesh, self._spec))

    @functools.cached_property
    def padded(self) -> "LogicalParameter":
        """The same with padding, if without it several devices would each make the same copy of a matrix."""
        if self.is_stored_as_is or self._devices(*self._axes) == self._mesh.size or len(self._pieces[0].shape) < 2:
            return self
        return LogicalParameter(self.abstract.shape, self._pieces, self._numbers, self._mesh, pads=True)

    def join(self, arrays: Sequence[jax.Array]) -> jax.Array:
        return arrays[0] if self.is_stored_as_is else dispatched(self._join(*arrays), self._mesh)

    def cut(self, logical: jax.Array) -> list[jax.Array]:
        return [logical] if self.is_stored_as_is else self._cut(logical)

    def working_values(self, arrays: Sequence[jax.ShapeDtypeStruct]) -> int:
        """How many values a device holds of the stored arrays halfway through a join or a cut."""
        total = 0
        for piece, array in zip(self._pieces, arrays, strict=True):
            size = math.prod(size + max(more, 0) for size, more in zip(array.shape, self._growth(piece), strict=True))
            total += size // min(self._devices(*self._halfway(piece)), self._devices(*_axes_of(piece)))
        return total

    def _devices(self, *splits: Axes) -> int:
        return math.prod(self._mesh.shape[axis] for axes in splits for axis in axes)

    def _spread(self) -> list[Axes]:
        """Split the copy over every axis that divides it, but not by layer, so that reordering layers is local."""
        stored, whole = _axes_of(self._pieces[0]), self._must_be_whole(self._pieces[0])
        axes = [() if dimension in whole else kept for dimension, kept in enumerate(stored)]
        # In the order that `resplit` frees them, so that each moves by an all-to-all.
        freed = [axis for dimension in sorted(whole, reverse=True) for axis in reversed(stored[dimension])]
        for axis in (*freed, *(axis for axis in self._mesh.axis_names if not any(axis in kept for kept in stored))):
            parts = {
                dimension: self._devices(axes[dimension], (axis,))
                for dimension in sorted(set(range(len(axes))) - whole)
            }
            if even := [dimension for dimension, count in parts.items() if self._shape[dimension] % count == 0]:
                axes[even[0]] += (axis,)
            elif self._pads:
                # A dimension is gathered before it grows, so the one that is split least does.
                grown = min(parts, key=lambda each: (self._devices(stored[each]), parts[each] / self._shape[each]))
                self._shape[grown] += -self._shape[grown] % parts[grown]
                axes[grown] = (axis, *axes[grown])
        return axes

    def _growth(self, piece: ShardedParameter) -> list[int]:
        """Of each dimension, from the piece to the joined array."""
        sizes = zip(self._shape[self._stacked :], piece.padded_shape, strict=True)
        return [0] * self._stacked + [joined - stored for joined, stored in sizes]

    def _resized(self, piece: ShardedParameter, array: jax.Array, way: int) -> jax.Array:
        return jax.lax.pad(array, jnp.zeros((), array.dtype), [(0, way * more, 0) for more in self._growth(piece)])

    def _must_be_whole(self, piece: ShardedParameter) -> set[int]:
        """The dimensions that a device needs all of to reorder or unpad the piece."""
        return {*range(self._stacked), *(dimension for dimension, more in enumerate(self._growth(piece)) if more)}

    def _halfway(self, piece: ShardedParameter) -> list[Axes]:
        """While it is resized. The layers stay on their stages, unless another dimension can take those already."""
        axes = [() if more else own for more, own in zip(self._growth(piece), self._axes, strict=True)]
        return [(STAGE,), *axes[1:]] if self._stacked and not any(STAGE in own for own in axes) else axes

    @functools.cached_property
    def _join(self) -> Callable[..., jax.Array]:
        def unpad(piece: ShardedParameter, array: jax.Array) -> jax.Array:
            array = self._resized(piece, sbp.resplit(array, _axes_of(piece), self._halfway(piece)), +1)
            return sbp.resplit(array, self._halfway(piece), self._axes)

        def join(*arrays: jax.Array) -> jax.Array:
            whole = jnp.concatenate(list(map(unpad, self._pieces, arrays)))
            return whole[np.argsort(np.concatenate(self._numbers))[-self._shape[0] :]] if self._stacked else whole

        return self._on_devices(join, tuple(piece.spec for piece in self._pieces), self._spec)

    @functools.cached_property
    def _cut(self) -> Callable[..., list[jax.Array]]:
        def pad(piece: ShardedParameter, array: jax.Array) -> jax.Array:
            array = self._resized(piece, sbp.resplit(array, self._axes, self._halfway(piece)), -1)
            return sbp.resplit(array, self._halfway(piece), _axes_of(piece))

        def cut(whole: jax.Array) -> list[jax.Array]:
            if not self._stacked:
                return [pad(self._pieces[0], whole)]
            rows = [whole.at[n].get(mode="fill", fill_value=0, wrap_negative_indices=False) for n in self._numbers]
            return list(map(pad, self._pieces, rows))

        return self._on_devices(cut, self._spec, [piece.spec for piece in self._pieces])

    def _on_devices(self, function: Callable, inputs: object, outputs: object) -> Callable:
        return jax.jit(jax.shard_map(function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False))


class LogicalTree:
    """A tree of arrays in both forms: as the devices store it, and as nested dictionaries of logical arrays.

    `sources` has, by logical name, each array's parameter and the names of its stored pieces. The rest of `stored`
    is the same in both. Where a method is asked for `padded` arrays, those that would not split otherwise are `Padded`.
    """

    def __init__(self, stored: Tree, sources: Mapping[str, tuple[LogicalParameter, list[str]]]) -> None:
        self.stored, self.sources, leaves = stored, sources, named_leaves(stored)
        pieces = {piece for _, names in sources.values() for piece in names}
        self._shapes = {name: leaf for name, leaf in leaves.items() if name not in pieces}
        self._shapes |= {name: p.abstract.update(dtype=leaves[names[0]].dtype) for name, (p, names) in sources.items()}

    def abstract(self, padded: bool = False) -> Tree:
        return nest({name: self._abstract(name, padded) for name in self._shapes})

    def copies(self) -> list[tuple[jax.ShapeDtypeStruct, int]]:
        """The arrays that `join` makes for a checkpoint, which may be padded, each with a device's bytes halfway."""
        leaves, copies = named_leaves(self.stored), []
        for name, (parameter, names) in self.sources.items():
            if not parameter.padded.is_stored_as_is:
                copy = held(self._abstract(name, True))
                values = parameter.padded.working_values([leaves[each] for each in names])
                copies.append((copy, values * copy.dtype.itemsize))
        return copies

    def join(self, stored: Tree, padded: bool = False) -> Tree:
        """An array that is already stored in its logical form is returned as it is, with no copy."""
        leaves = named_leaves(stored)
        joined = dict[str, Any]()
        for name, (parameter, names) in self.sources.items():
            chosen = parameter.padded if padded else parameter
            array = chosen.join([leaves[piece] for piece in names])
            joined[name] = array if chosen is parameter else Padded(array, parameter.abstract.shape)
        return nest({name: joined[name] if name in joined else leaves[name] for name in self._shapes})

    def cut(self, logical: Mapping[str, Any]) -> dict[str, jax.Array]:
        """From some logical arrays to their stored pieces, both by name."""
        pieces = {name: array for name, array in logical.items() if name not in self.sources}
        for name in (name for name in logical if name in self.sources):
            parameter, names = self.sources[name]
            chosen = parameter.padded if isinstance(logical[name], Padded) else parameter
            pieces |= dict(zip(names, chosen.cut(held(logical[name])), strict=True))
        return pieces

    def load(self, logical: Tree) -> Tree:
        """Place arrays on the devices, and cut them. Consumes the JAX ones, so that a model is never held twice."""
        leaves, stored = named_leaves(logical), dict[str, jax.Array]()
        for name, wanted in self._shapes.items():
            if leaves[name].shape != wanted.shape:
                raise ValueError(f"Expected {name} to have the shape {wanted.shape}, not {leaves[name].shape}.")
            array = put_as(leaves[name], self._abstract(name, padded=not isinstance(leaves[name], jax.Array)))
            stored |= (pieces := jax.block_until_ready(self.cut({name: array})))
            if not any(piece is held(array) for piece in pieces.values()):
                held(array).delete()
        return map_named(lambda name, _: stored[name], self.stored)

    def _abstract(self, name: str, padded: bool) -> Any:
        plain, parameter = self._shapes[name], self.sources[name][0] if name in self.sources else None
        if not padded or parameter is None or parameter.padded is parameter:
            return plain
        return Padded(parameter.padded.abstract.update(dtype=plain.dtype), plain.shape)


def put_as(array: Any, wanted: Any) -> Any:
    """Like `put`, by an abstract array. If that is `Padded`, `array` must be padded alike, or be on the host."""
    if not isinstance(wanted, Padded):
        return put(array, wanted.sharding)
    shape, sharding = wanted.array.shape, wanted.array.sharding
    if isinstance(array, Padded):
        if array.array.shape != shape:
            raise ValueError(f"Expected an array padded to {shape}, not for another layout to {array.array.shape}.")
        return Padded(put(array.array, sharding), wanted.shape)

    def share(at: Any) -> np.ndarray:
        part = np.zeros(sharding.shard_shape(shape), wanted.array.dtype)
        real = tuple(slice(*cut.indices(size)[:2]) for cut, size in zip(at, wanted.shape, strict=True))
        if all(cut.start < cut.stop for cut in real):
            part[tuple(slice(cut.stop - cut.start) for cut in real)] = array[real]
        return part

    return Padded(jax.make_array_from_callback(shape, sharding, share), wanted.shape)


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Of an array on the host, which may be a lazy one, each process reads only its own shards."""
    if isinstance(array, jax.Array):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, lambda at: np.array(array[at]))


def _axes_of(piece: ShardedParameter) -> list[Axes]:
    return list(map(sbp.axes_in, piece.spec))
