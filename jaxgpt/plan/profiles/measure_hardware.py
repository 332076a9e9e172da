"""Measure the devices at hand. Every process of the job takes part, and all get the same profile."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxgpt.cluster.profile import (
    COLLECTIVES,
    Group,
    HardwareProfile,
    Ladder,
    Link,
    Matmul,
    bus_factor,
    devices_at_hand,
    groups_of,
)
from jaxgpt.cluster.runtime import compiler_options
from jaxgpt.config import CompilerConfig
from jaxgpt.kernels.spec import DTYPES
from jaxgpt.parallel.mesh import avoid_unsafe_cache, build_mesh
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.plan.profiles.timing import Alive, Workload, device_seconds, repeats_for, seconds_in_turns, with_progress
from jaxgpt.util.trees import Tree

GROUP_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "slowest": max,
    "mean": statistics.mean,
    "first": lambda seconds: seconds[0],
}
_REPEATS = 8
_BEYOND_CACHES = 32 * 2**20  # for each of two arrays
_MOST_OVERLAPPED_MATMULS = 64


@dataclass(frozen=True)
class Ladders:
    message_bytes: Sequence[int]
    matmul_sizes: Sequence[int]
    precisions: Sequence[str]
    group: str = "slowest"
    """Which of the groups that run at once speaks for all."""
    overlap_multiple: float = 4.0
    """How much longer compute runs than traffic in the overlap test."""
    rounds: int = 5


def measure_hardware(ladders: Ladders, alive: Alive = None) -> HardwareProfile:
    built_in = devices_at_hand(warn=False)
    count = built_in.devices
    in_order = build_mesh(Strategy(count, (LayerStrategy(),), LayerStrategy(), count, 1, (1,)), jax.devices())
    meter = _Meter(in_order.devices.ravel(), ladders)
    matmul = {precision: meter.matmul(precision) for precision in with_progress(ladders.precisions, "Matmuls")}
    cases = list(itertools.product(groups_of(count), COLLECTIVES))
    per_host = built_in.devices_per_host
    links = [meter.link(name, group, per_host) for group, name in with_progress(cases, "Collectives", alive)]
    return dataclasses.replace(
        built_in,
        source=f"measurements of {built_in.hosts}x{built_in.devices_per_host} {built_in.device}",
        matmul=matmul,
        links=tuple(links),
        memory_bytes_per_second=meter.memory_rate(),
        overlap_slowdown=meter.overlap_slowdown() if count > 1 else 1.0,
        sharing_slowdown=meter.sharing_slowdown() if count > 1 else 1.0,
    )


def fit(ladder: Ladder) -> tuple[float, float]:
    """The latency and the rate of `seconds = latency + size / rate`, with the least relative error."""
    sizes, seconds = np.array(ladder, float).T
    if len(set(sizes)) > 1:
        slope, latency = np.polyfit(sizes, seconds, 1, w=1 / seconds)
        # Noise can make a flat ladder look endlessly fast, so no rate far above all that were seen is believed.
        if latency >= 0 and slope > (seconds / sizes).min() / 4:
            return float(latency), float(1 / slope)
    rate = float(sizes.max() / seconds[sizes.argmax()])
    return max(float(seconds[sizes.argmin()] - sizes.min() / rate), 0.0), rate


class _Meter:
    def __init__(self, devices: np.ndarray, ladders: Ladders) -> None:
        self.devices, self.ladders = devices, ladders
        self.options = compiler_options(CompilerConfig(), devices[0].platform)
        avoid_unsafe_cache(list(devices))
        self.all = Mesh(devices, ("group",))

    def matmul(self, precision: str) -> Matmul:
        sizes = self.ladders.matmul_sizes
        seconds = self._seconds(*(self._matmul(size, precision, self.all) for size in sizes))
        ladder = tuple(zip((2 * size**3 for size in sizes), seconds, strict=True))
        return Matmul(*fit(ladder), ladder)

    def sharing_slowdown(self) -> float:
        case, one = (max(self.ladders.matmul_sizes), self.ladders.precisions[0]), Mesh(self.devices[:1], ("group",))
        together, alone = self._seconds(self._matmul(*case, self.all), self._matmul(*case, one))
        return float(np.clip(together / alone, 1, len(self.devices)))

    def memory_rate(self) -> float:
        x = _floats(max(*self.ladders.message_bytes, _BEYOND_CACHES), 1)
        return 3 * 4 * x.size / self._seconds(Workload(jnp.add, x, x, self.all, _REPEATS))[0]

    def link(self, collective: str, group: Group, devices_per_host: int) -> Link:
        mesh = Mesh(self.devices.reshape(-1, group.devices, group.stride), ("outer", "group", "inner"))
        groups = mesh.device_ids.swapaxes(1, 2).reshape(-1, group.devices)
        ladder = []
        for size in self.ladders.message_bytes:
            x, repeats = _floats(size, group.devices), repeats_for(size, max(self.ladders.message_bytes), _REPEATS)
            workload = Workload(lambda x, _: _run(collective, x), x, (), mesh, repeats).compile(self.options)
            rounds = [seconds for (seconds,) in device_seconds([workload], self.ladders.rounds)]
            each = [
                statistics.median(max(map(seconds.__getitem__, members)) for seconds in rounds) for members in groups
            ]
            ladder.append((4 * x.size, GROUP_STATISTICS[self.ladders.group](each)))
        latency, rate = fit(tuple(ladder))
        place = (group.devices, group.per_host(devices_per_host), group.stride > 1)
        return Link(collective, *place, latency, rate * bus_factor(collective, group.devices), tuple(ladder))

    def overlap_slowdown(self) -> float:
        """Together, compute X and traffic C take max(X, C) + (slowdown - 1) x min(X, C)."""
        size, precision = max(self.ladders.matmul_sizes), self.ladders.precisions[0]
        square, message = _square(size, precision), _floats(max(self.ladders.message_bytes), 1)

        def work(matmuls: int, sums: bool) -> Workload:
            def body(carry: Tree, weight: jax.Array) -> Tree:
                x, message = carry
                for _ in range(matmuls):
                    x = jnp.clip(x @ weight, -1, 1)
                return x, lax.psum(message, "group") if sums else message

            return Workload(body, (square, message), square, self.all, _REPEATS)

        traffic, one_matmul = self._seconds(work(0, sums=True), work(1, sums=False))
        matmuls = int(np.clip(round(self.ladders.overlap_multiple * traffic / one_matmul), 1, _MOST_OVERLAPPED_MATMULS))
        compute, both = self._seconds(work(matmuls, sums=False), work(matmuls, sums=True))
        return float(np.clip(1 + (both - max(compute, traffic)) / min(compute, traffic), 1, 2))

    def _matmul(self, size: int, precision: str, mesh: Mesh) -> Workload:
        square, repeats = _square(size, precision), repeats_for(size**3, max(self.ladders.matmul_sizes) ** 3, _REPEATS)
        return Workload(lambda _, factors: factors[0] @ factors[1], square, (square, square), mesh, repeats)

    def _seconds(self, *workloads: Workload) -> list[float]:
        return seconds_in_turns([workload.compile(self.options) for workload in workloads], self.ladders.rounds)


def _run(collective: str, x: jax.Array) -> jax.Array:
    members = lax.axis_size("group")
    match collective:
        case "all_reduce":
            return lax.psum(x, "group")
        case "all_gather":
            return lax.all_gather(x[: len(x) // members], "group", tiled=True)
        case "reduce_scatter":
            return lax.dynamic_update_slice(x, lax.psum_scatter(x, "group", tiled=True), (0,))
        case _:
            return lax.ppermute(x, "group", [(rank, (rank + 1) % members) for rank in range(members)])


def _floats(size: int, multiple: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((max(size // 4 // multiple, 1) * multiple,), jnp.float32)


def _square(size: int, precision: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size, size), DTYPES[precision])
