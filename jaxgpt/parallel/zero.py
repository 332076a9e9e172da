"""ZeRO, as changes of one parameter's placement on the data axis.

| stage | master weights, Adam | gradient accumulator | weights for compute |
|-------|----------------------|----------------------|---------------------|
| 0     | B                    | P                    | B                   |
| 1     | S                    | P                    | B                   |
| 2     | S                    | S                    | B                   |
| 3     | S                    | S                    | S, gathered at use  |
"""

import dataclasses
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jaxgpt.parallel import sbp
from jaxgpt.parallel.mesh import STAGE, Layout
from jaxgpt.parallel.sbp import B, P, Placement, S, Sbp, Split


@dataclass(frozen=True)
class ShardedParameter:
    """How one parameter is held. Dimensions count from the end, so that a stack of layers is placed like one layer."""

    shape: tuple[int, ...]
    """As the model defines it, for one layer."""
    padded_shape: tuple[int, ...]
    """With zeros added so that it splits evenly. Their gradient is zero, so they stay zero."""
    master: Placement
    layout: Layout
    zero: int

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1

    @property
    def spec(self) -> PartitionSpec:
        return self.layout.spec(self.master, len(self.shape) + (self.master.stage != B))

    def pad(self, x: jax.Array, by: int = 1) -> jax.Array:
        """`x` must hold the whole of each padded dimension."""
        stacked = [0] * (x.ndim - len(self.shape))
        extra = stacked + [padded - size for size, padded in zip(self.shape, self.padded_shape, strict=True)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, by * width, 0) for width in extra])

    def unpad(self, x: jax.Array) -> jax.Array:
        return self.pad(x, by=-1)

    # The rest run inside the step's shard_map, in this order.

    def for_step(self, master: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Matrices travel in the compute precision. Vectors are too small to gain by it."""
        weight = master.astype(dtype) if self.is_matrix else master
        return self._gather(weight) if self.zero < 3 else weight

    def for_use(self, weight: jax.Array) -> jax.Array:
        return self._gather(weight) if self.zero == 3 else weight

    def new_accumulator(self, weight: jax.Array) -> jax.Array:
        shape = list(weight.shape)
        if self.zero == 2 and isinstance(split := self.master.data, Split):
            shape[split.dimension] = self.padded_shape[split.dimension] // sbp.size(self.layout.data)
        return jnp.zeros(shape, jnp.float32)

    def for_accumulator(self, gradient: jax.Array) -> jax.Array:
        gradient = gradient.astype(jnp.float32)
        return self._reduce(gradient) if self.zero >= 2 else gradient

    def for_optimizer(self, total: jax.Array) -> jax.Array:
        if self.zero < 2:
            total = self._reduce(total)
        # Under sequence parallelism a replicated parameter has seen only this device's positions.
        partial_over = self.layout.tensor if self.layout.sequence and self.master.tensor == B else ()
        if self.master.stage == B and sbp.size((STAGE,)) > 1:
            partial_over += (STAGE,)
        return sbp.convert(total, partial_over, P, B)

    def _gather(self, weight: jax.Array) -> jax.Array:
        if not isinstance(split := self.master.data, Split):
            return weight
        whole = sbp.convert(weight, self.layout.data, split, B)
        return jax.lax.slice_in_dim(whole, 0, self.shape[split.dimension], axis=split.dimension % whole.ndim)

    def _reduce(self, gradient: jax.Array) -> jax.Array:
        if isinstance(split := self.master.data, Split):
            widths = [(0, 0)] * gradient.ndim
            widths[split.dimension] = (0, self.padded_shape[split.dimension] - self.shape[split.dimension])
            gradient = jnp.pad(gradient, widths)
        return sbp.convert(gradient, self.layout.data, P, self.master.data)


def shard(
    shape: tuple[int, ...], declared: Placement, layout: Layout, zero: int, mesh: Mesh, stacked: bool, tile: int = 1
) -> ShardedParameter:
    """Place a parameter. A tensor-split dimension is padded until each device's share is a multiple of `tile`."""
    rank, padded = len(shape), list(shape)
    tensor: Sbp = B
    if isinstance(declared.tensor, Split):
        tensor = S(declared.tensor.dimension - rank)
        padded[tensor.dimension] = _round_up(shape[tensor.dimension], tile * _degree(layout.tensor, mesh))
    data: Sbp = B
    # Vectors stay whole: they are a thousandth of the model, and each would cost a collective of its own.
    if zero and layout.data and rank > 1:
        data = next(S(dimension) for dimension in range(-rank, 0) if S(dimension) != tensor)
        padded[data.dimension] = _round_up(shape[data.dimension], _degree(layout.data, mesh))
    master = dataclasses.replace(declared, stage=S(0) if stacked else B, data=data, tensor=tensor)
    return ShardedParameter(shape, tuple(padded), master, layout, zero if data != B else 0)


def _degree(axes: sbp.Axes, mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
