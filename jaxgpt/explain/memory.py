"""What one device holds during a step, and how much it may hold."""

from dataclasses import dataclass

import jax

from jaxgpt.cluster.host_memory import host_memory_bytes
from jaxgpt.cluster.targets import Target
from jaxgpt.train.step import Trainer
from jaxgpt.train.step_memory import pool_bytes, shard_bytes, target_pool_bytes
from jaxgpt.util.trees import named_leaves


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
    storage, width = trainer.storage, 4 if trainer.config.train.precision == "fp32" else 2
    weights, optimizer = shard_bytes(storage.abstract()), shard_bytes(trainer.optimizer.state.stored)
    gradients = copies = 0
    for name, sharded in named_leaves(storage.sharded).items():
        segment = storage.segment_of(name)
        rows = segment.numbers[0].size if segment else 1
        gradients += rows * sharded.accumulator_bytes
        copies += rows * sharded.copy_bytes(width, is_cut=bool(segment) and trainer.unrolling.is_on)
    # With one micro-batch, XLA may use a gradient or a copy up before the next exists.
    temporary = peak - weights - optimizer
    gradients = min(gradients, temporary)
    copies = min(copies, temporary - gradients)
    return Memory(weights, optimizer, gradients, copies, temporary - gradients - copies)


def memory_limit(target: Target | None = None) -> int:
    """The bytes that JAX's allocator takes on one of the target's GPUs, or on one of the devices at hand."""
    if target is not None:
        return target_pool_bytes(target.gpu)
    return pool_bytes(jax.local_devices()[0]) or host_memory_bytes() // jax.local_device_count()
