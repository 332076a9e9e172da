"""What one device holds during a step, and how much it may hold."""

import math
from dataclasses import dataclass

import jax

from jaxgpt.cluster.host_memory import host_memory_bytes
from jaxgpt.cluster.targets import Target
from jaxgpt.parallel.sbp import B
from jaxgpt.train.step import Trainer
from jaxgpt.train.step_memory import pool_bytes, target_pool_bytes


@dataclass(frozen=True)
class Memory:
    """Bytes on one device. The total is the compiler's; the placements divide it into kinds."""

    weights: int
    optimizer: int
    gradients: int
    compute_weights: int
    """Copies that are cast, cut or gathered for the length of the step."""
    activations: int
    """All the rest: the batch, buffers of collectives and the kernels' workspace too."""

    @property
    def peak(self) -> int:
        return sum(vars(self).values())


def memory_by_kind(trainer: Trainer, peak: int) -> Memory:
    storage, itemsize = trainer.storage, 4 if trainer.config.train.precision == "fp32" else 2
    weights = gradients = copies = 0
    is_cut = {
        "ends": jax.tree.map(lambda _: False, storage.sharded["ends"]),
        "layers": [
            jax.tree.map(
                lambda _, sections: trainer.unrolling.is_on or bool(sections), tree, storage.gpt.block.sections
            )
            for tree in storage.sharded["layers"]
        ],
    }
    for array, sharded, cut in zip(*map(jax.tree.leaves, (storage.abstract(), storage.sharded, is_cut)), strict=True):
        share = math.prod(array.sharding.shard_shape(array.shape))
        replicas = math.prod(trainer.mesh.shape[axis] for axis in sharded.layout.data)
        gathered = share * (1 if sharded.master.data == B else replicas)
        weights += 4 * share
        gradients += 4 * (share if sharded.zero >= 2 else gathered)
        if sharded.is_matrix and (itemsize < 4 or cut or sharded.zero in (1, 2)):
            copies += itemsize * (share if sharded.zero == 3 else gathered)
    # With one micro-batch, XLA may use a gradient or a copy up before the next exists.
    temporary = peak - 3 * weights
    gradients = min(gradients, temporary)
    copies = min(copies, temporary - gradients)
    return Memory(weights, 2 * weights, gradients, copies, temporary - gradients - copies)


def memory_limit(target: Target | None = None) -> int:
    """The bytes that JAX's allocator takes on one of the target's GPUs, or on one of the devices at hand."""
    if target is not None:
        return target_pool_bytes(target.gpu)
    return pool_bytes(jax.local_devices()[0]) or host_memory_bytes() // jax.local_device_count()
