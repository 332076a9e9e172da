"""Bytes on one device while a checkpoint is saved. No step runs then, but logical.py may copy the state."""

from jaxgpt.config import Config
from jaxgpt.model.gpt import Gpt
from jaxgpt.model.storage import Storage
from jaxgpt.optim.sharded import ShardedOptimizer
from jaxgpt.parallel.mesh import abstract_mesh
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.train.step_memory import shard_bytes


def saving_bytes(config: Config, strategy: Strategy) -> int:
    """The state, the copy, and twice what a device holds of the largest array while that is being copied."""
    if not config.checkpoint.save:
        return 0
    storage = Storage(Gpt(config.model), strategy, abstract_mesh(strategy))
    trees = storage.logical, ShardedOptimizer(config, storage).state
    copies = [copy for tree in trees for copy in tree.copies()]
    largest = max((halfway for _, halfway in copies), default=0)
    return shard_bytes([tree.stored for tree in trees] + [logical for logical, _ in copies]) + 2 * largest
