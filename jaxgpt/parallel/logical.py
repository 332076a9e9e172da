"""A parameter's logical form, as checkpoints hold it: layers in order and no padding, but still spread over devices."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import dispatched
from jaxgpt.parallel.sbp import Axes
from jaxgpt.parallel.zero import ShardedParameter


class LogicalParameter:
    """Joins the stored pieces of one parameter, and cuts them out again.

    `numbers` gives the layer in each row of each piece, or -1 for an empty row. A parameter outside the layers
    has one piece.
    """

    def __init__(
        self, shape: tuple[int, ...], pieces: list[ShardedParameter], numbers: list[np.ndarray], mesh: Mesh
    ) -> None:
        self._shape, self._pieces, self._mesh = shape, pieces, mesh
        self._numbers = numbers if len(shape) > len(pieces[0].shape) else None
        in_order = self._numbers is None or np.array_equal(numbers[0], np.arange(shape[0]))
        self._is_stored_as_is = in_order and pieces[0].shape == pieces[0].padded_shape
        self._axes = _axes_of(pieces[0]) if self._is_stored_as_is else self._spread()
        self._spec = PartitionSpec(*(axes or None for axes in self._axes))
        self.abstract = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, self._spec))

    def join(self, arrays: Sequence[jax.Array]) -> jax.Array:
        return arrays[0] if self._is_stored_as_is else dispatched(self._join(*arrays), self._mesh)

    def cut(self, logical: jax.Array | np.ndarray) -> list[jax.Array]:
        """Consumes a JAX array."""
        if logical.shape != self._shape:
            raise ValueError(f"Expected a parameter of shape {self._shape}, not {logical.shape}.")
        if isinstance(logical, jax.Array):
            array = jax.device_put(logical.astype(jnp.float32), self.abstract.sharding)
        else:
            array = jax.make_array_from_callback(
                self._shape, self.abstract.sharding, lambda index: np.array(logical[index], np.float32)
            )
        if self._is_stored_as_is:
            return [array]
        pieces = jax.block_until_ready(self._cut(array))
        array.delete()
        return pieces

    def _spread(self) -> list[Axes]:
        """Split the copy over every axis that divides it, but not by layer, so that reordering layers is local."""
        stored, whole = _axes_of(self._pieces[0]), self._must_be_whole(self._pieces[0])
        axes = [() if dimension in whole else kept for dimension, kept in enumerate(stored)]
        # In the order that `resplit` frees them, so that each moves by an all-to-all.
        freed = [axis for dimension in sorted(whole, reverse=True) for axis in reversed(stored[dimension])]
        for axis in (*freed, *(axis for axis in self._mesh.axis_names if not any(axis in kept for kept in stored))):
            for dimension in sorted(set(range(len(axes))) - whole):
                if self._shape[dimension] % math.prod(self._mesh.shape[a] for a in (*axes[dimension], axis)) == 0:
                    axes[dimension] += (axis,)
                    break
        return axes

    def _must_be_whole(self, piece: ShardedParameter) -> set[int]:
        """The dimensions that a device needs all of to reorder or unpad the piece."""
        stacked = int(self._numbers is not None)
        sizes = enumerate(zip(piece.shape, piece.padded_shape, strict=True), start=stacked)
        return {*range(stacked), *(dimension for dimension, (size, padded) in sizes if size != padded)}

    def _halfway(self, piece: ShardedParameter) -> list[Axes]:
        return [() if dimension in self._must_be_whole(piece) else axes for dimension, axes in enumerate(self._axes)]

    @functools.cached_property
    def _join(self) -> Callable[..., jax.Array]:
        def unpad(piece: ShardedParameter, array: jax.Array) -> jax.Array:
            array = piece.unpad(sbp.resplit(array, _axes_of(piece), self._halfway(piece)))
            return sbp.resplit(array, self._halfway(piece), self._axes)

        def join(*arrays: jax.Array) -> jax.Array:
            whole = jnp.concatenate(list(map(unpad, self._pieces, arrays)))
            return (
                whole if self._numbers is None else whole[np.argsort(np.concatenate(self._numbers))[-self._shape[0] :]]
            )

        return self._on_devices(join, tuple(piece.spec for piece in self._pieces), self._spec)

    @functools.cached_property
    def _cut(self) -> Callable[..., list[jax.Array]]:
        def pad(piece: ShardedParameter, array: jax.Array) -> jax.Array:
            array = piece.pad(sbp.resplit(array, self._axes, self._halfway(piece)))
            return sbp.resplit(array, self._halfway(piece), _axes_of(piece))

        def cut(whole: jax.Array) -> list[jax.Array]:
            if self._numbers is None:
                return [pad(self._pieces[0], whole)]
            rows = [whole.at[n].get(mode="fill", fill_value=0, wrap_negative_indices=False) for n in self._numbers]
            return list(map(pad, self._pieces, rows))

        return self._on_devices(cut, self._spec, [piece.spec for piece in self._pieces])

    def _on_devices(self, function: Callable, inputs: object, outputs: object) -> Callable:
        return jax.jit(jax.shard_map(function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False))


def _axes_of(piece: ShardedParameter) -> list[Axes]:
    return [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in piece.spec]
