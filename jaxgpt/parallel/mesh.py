"""The device mesh, and each layer's view of it.

The mesh is (stage, then the devices of a stage factored into prime-sized axes). A layer gives each of those axes to
data or to tensor parallelism, so layers with different strategies share one mesh.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgpt.parallel import sbp
from jaxgpt.parallel.sbp import Axes, B, P, Placement, S, Sbp
from jaxgpt.parallel.strategy import LayerStrategy, Strategy

STAGE = "stage"
BRANCH_INPUT, BRANCH_OUTPUT = "branch_input", "branch_output"
"""The names of the values between which a layer computes with no tensor collective."""
Result = TypeVar("Result")


@dataclass(frozen=True)
class Layout:
    """The mesh axes behind each named axis, for one layer. The default is a single device."""

    data: Axes = ()
    tensor: Axes = ()
    sequence: bool = False

    @property
    def residual(self) -> Sbp:
        """The residual stream's placement on the tensor axis. On the data axis it is S(0)."""
        return S(1) if self.sequence else B

    @property
    def axes(self) -> dict[str, Axes]:
        """By the names that a `Placement` has."""
        return {"stage": (STAGE,), "data": self.data, "tensor": self.tensor}

    def spec(self, placement: Placement, rank: int) -> PartitionSpec:
        return placement.spec(rank, self.axes)

    def to_columns(self, x: jax.Array) -> jax.Array:
        """From the residual stream to the input of a column-parallel matmul."""
        return checkpoint_name(sbp.convert(x, self.tensor, self.residual, B, gradient=P), BRANCH_INPUT)

    def from_rows(self, x: jax.Array) -> jax.Array:
        """From the output of a row-parallel matmul to the residual stream."""
        return sbp.convert(checkpoint_name(x, BRANCH_OUTPUT), self.tensor, P, self.residual)

    def move(self, x: jax.Array, target: "Layout") -> jax.Array:
        """Hand the residual stream, or its gradient, to a layer with another layout."""
        return sbp.resplit(x, *((each.data, each.tensor if each.sequence else ()) for each in (self, target)))


def build_mesh(strategy: Strategy, devices: Sequence[jax.Device]) -> Mesh:
    if len(devices) != strategy.devices:
        raise ValueError(f"The strategy is for {strategy.devices} devices, but there are {len(devices)}.")
    avoid_unsafe_cache(devices)
    # On GPUs, a slice is the devices of one host.
    ordered = sorted(devices, key=lambda device: (getattr(device, "slice_index", 0), device.process_index, device.id))
    shape = abstract_mesh(strategy)
    return Mesh(np.array(ordered).reshape(shape.axis_sizes), shape.axis_names)


def abstract_mesh(strategy: Strategy) -> AbstractMesh:
    """Adjacent devices share a host, and adjacent tensor groups take the innermost axes."""
    degrees = sorted({(layer.strided, layer.tensor) for layer in (*strategy.layers, strategy.vocabulary)})
    innermost_first: list[int] = []
    for degree in [degree for strided, degree in degrees if not strided]:
        innermost_first += (_prime_factors(degree) - Counter(innermost_first)).elements()
    rest = (_prime_factors(strategy.stage_devices) - Counter(innermost_first)).elements()
    outer = sorted(rest, key=lambda prime: not any(strided and degree % prime == 0 for strided, degree in degrees))
    sizes = [*outer, *reversed(innermost_first)]
    return AbstractMesh((strategy.pipeline, *sizes), (STAGE, *(f"axis{number}" for number in range(len(sizes)))))


def avoid_unsafe_cache(devices: Sequence[jax.Device]) -> None:
    """A CPU program read back from the compilation cache no longer runs its collectives in order, and can deadlock."""
    if len(devices) > 1 and devices[0].platform == "cpu":
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)


def layout_of(layer: LayerStrategy, mesh: Mesh | AbstractMesh) -> Layout:
    axes = [axis for axis in mesh.axis_names if axis != STAGE]
    tensor, left = [], layer.tensor
    for axis in axes if layer.strided else reversed(axes):
        if left % mesh.shape[axis] == 0:
            tensor.append(axis)
            left //= mesh.shape[axis]
    # In this order the axis that a smaller degree would give back comes last, where one all-to-all can move it.
    return Layout(tuple(axis for axis in axes if axis not in tensor), tuple(tensor), layer.sequence)


def plain_layout(layer: LayerStrategy, data: int) -> tuple[Layout, dict[str, int]]:
    """A layer's layout on a mesh of its own, and that mesh's shape: enough to count and to trace."""
    layout = Layout(("data",) * (data > 1), ("tensor",) * (layer.tensor > 1), layer.sequence)
    return layout, {"data": data, "tensor": layer.tensor}


def _prime_factors(number: int) -> Counter[int]:
    factors: Counter[int] = Counter()
    prime = 2
    while number > 1:
        if number % prime:
            prime += 1
        else:
            factors[prime] += 1
            number //= prime
    return factors


def dispatched(result: Result, mesh: Mesh) -> Result:
    """Pass on what a program returns. Virtual CPU devices share a few threads, and two programs in flight can each
    hold some while waiting for the rest, for ever. So there, and only there, wait for it."""
    return jax.block_until_ready(result) if mesh.size > 1 and mesh.devices.flat[0].platform == "cpu" else result
