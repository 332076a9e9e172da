"""The memory that a compiled step needs on a device, and what the device has for it."""

import math
from typing import Any

import jax
from jax.sharding import Mesh

from jaxgpt.cluster.hardware import GPUS, Gpu
from jaxgpt.cluster.host_memory import spare_memory_bytes
from jaxgpt.cluster.processes import from_each, own_devices
from jaxgpt.cluster.runtime import gpu_memory_fraction

POOL_SHARE = 0.95
"""Of the memory that JAX takes. The compiler's figure leaves out the batches that wait, and gaps between buffers."""


def compiled_peak_bytes(compiled: jax.stages.Compiled) -> int:
    """XLA takes all temporary values as one block, so this can be a little more than what is alive at any one time."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
    new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + new_outputs


def shard_bytes(abstract: Any) -> int:
    """What one device holds of a tree of arrays."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(abstract))


def require_host_memory(each: int, mesh: Mesh) -> None:
    """Of `each` more bytes a device. A GPU refuses too much at once; a CPU grants it, and later kills the process."""
    needed = each * sum(device.platform == "cpu" for device in own_devices(mesh))
    if needed > spare_memory_bytes():
        raise MemoryError(f"allocating {needed} bytes")


def pool_bytes(device: jax.Device) -> int | None:
    """What JAX's allocator takes of a GPU that is this process's, or only compiled for. None for a CPU."""
    if device in jax.local_devices():
        return (device.memory_stats() or {}).get("bytes_limit")
    return next((target_pool_bytes(gpu) for gpu in GPUS.values() if gpu.kind == device.device_kind), None)


def target_pool_bytes(gpu: Gpu) -> int:
    return int(gpu.memory_bytes * gpu_memory_fraction())


def is_tight(compiled: jax.stages.Compiled, mesh: Mesh) -> bool:
    """Whether the step leaves too little room on any of the mesh's GPUs. Every process of the mesh calls this."""
    pool = pool_bytes((own_devices(mesh) or [mesh.devices.flat[0]])[0])
    return any(from_each(mesh, pool is not None and compiled_peak_bytes(compiled) > POOL_SHARE * pool).values())


def largest_peak(compiled: jax.stages.Compiled, mesh: Mesh) -> int:
    """Every process of the mesh calls this."""
    return max(from_each(mesh, compiled_peak_bytes(compiled)).values())
