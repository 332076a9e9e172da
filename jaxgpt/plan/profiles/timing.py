"""Time a small program on every device at once."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from rich.console import Console
from rich.progress import track

from jaxgpt.cluster import processes
from jaxgpt.util.trees import Tree

logger = logging.getLogger(__name__)
T = TypeVar("T")
Alive = Callable[[str], None] | None
"""Told of each piece of work as it starts, as a watchdog needs."""
_MOST_STRETCH = 4


class Workload:
    """`body(carry, inputs) -> carry`, repeated inside one program so that dispatch counts for little.

    Each device has its own copy of the arrays. Those given only as shapes are filled with random values.
    """

    def __init__(self, body: Callable[[Tree, Tree], Tree], carry: Tree, inputs: Tree, mesh: Mesh, repeats: int) -> None:
        self._arguments, self.repeats = (carry, inputs), repeats
        self._sharding, self._is_cpu = NamedSharding(mesh, PartitionSpec()), mesh.devices.flat[0].platform == "cpu"

        def repeated(carry: Tree, inputs: Tree) -> Tree:
            # Without the barrier, XLA would hoist the work out of the loop.
            return lax.fori_loop(0, repeats, lambda _, carry: body(*lax.optimization_barrier((carry, inputs))), carry)

        whole = PartitionSpec()
        program = jax.shard_map(repeated, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding), self._arguments
        )
        self.lowered = jax.jit(program, donate_argnums=0).lower(*shapes)

    def compile(self, options: dict[str, Any]) -> Self:
        # For a CPU, XLA drops the barrier before it looks for work to hoist.
        in_loop = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"} if self._is_cpu else {}
        self.compiled = self.lowered.compile(options | in_loop)
        return self

    def runs(self) -> Iterator[dict[int, float]]:
        """For each run, the seconds of one repeat on each of this process's devices, by id."""
        devices: set[Any] = self._sharding.addressable_devices
        carry, inputs = jax.block_until_ready(jax.tree.map(self._place, self._arguments)) if devices else (None, None)
        with ThreadPoolExecutor(max(len(devices), 1)) as pool:
            while True:
                processes.barrier("timing")
                start, shards = time.perf_counter(), []
                if devices:
                    carry = self.compiled(carry, inputs)
                    shards = jax.tree.leaves(carry)[0].addressable_shards
                yield {device: (end - start) / self.repeats for device, end in pool.map(_finished, shards)}

    def _place(self, leaf: Any) -> jax.Array:
        values = random_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, self._sharding, lambda _: values.copy())


def repeats_for(work: float, largest: float, fewest: int) -> int:
    """A small case repeats more often than the largest, or starting it would be much of its time."""
    return round(fewest * min(largest / work, _MOST_STRETCH))


def seconds_in_turns(workloads: Sequence[Workload], rounds: int, alive: Alive = None) -> list[float]:
    """Of one repeat of each, on its slowest device."""
    times = device_seconds(workloads, rounds, alive)
    return without_drift([[max(devices.values()) for devices in turn] for turn in times])


def device_seconds(workloads: Sequence[Workload], rounds: int, alive: Alive = None) -> list[list[dict[int, float]]]:
    """[round][workload][device id]. Every process must call this, even one with no part in it."""
    runs, own = [workload.runs() for workload in workloads], []
    for _ in range(rounds + 1):  # the first warms up
        if alive:
            alive("timing")
        own.append([next(each) for each in runs])
    return [
        [
            {int(device): seconds for found in turn for device, seconds in found.items()}
            for turn in zip(*each, strict=True)
        ]
        for each in zip(*processes.gather(own[1:]).values(), strict=True)
    ]


def without_drift(seconds: Sequence[Sequence[float]]) -> list[float]:
    """The median of each column of [round][case], once each round is brought to the machine's usual speed."""
    slowness = np.median(seconds / np.median(seconds, axis=0), axis=1, keepdims=True)
    return (np.median(seconds / slowness, axis=0) * np.median(slowness)).tolist()


def random_like(shape: jax.ShapeDtypeStruct) -> np.ndarray:
    """A GPU draws less power on zeros, and so runs faster than it would in training."""
    generator, count = np.random.default_rng(0), min(shape.size, 1_000_003)
    is_whole = jnp.issubdtype(shape.dtype, jnp.integer)
    values = generator.integers(0, 2**31, count) if is_whole else generator.normal(0, 0.05, count)
    return np.resize(values.astype(shape.dtype), shape.shape)


def with_progress(items: Sequence[T], description: str, alive: Alive = None) -> Iterator[T]:
    console = Console(stderr=True)
    if processes.rank() == 0 and not console.is_terminal:
        logger.info("%s: %d to do.", description, len(items))
    hidden = processes.rank() > 0 or not console.is_terminal
    # It is drawn only between items, so that it takes no time from them.
    for item in track(items, description, console=console, transient=True, auto_refresh=False, disable=hidden):
        if alive:
            alive(f"profiling {item}")
        yield item


def _finished(shard: jax.Shard) -> tuple[int, float]:
    shard.data.block_until_ready()
    return shard.device.id, time.perf_counter()
