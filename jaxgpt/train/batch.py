"""A global batch on the devices, and which of its rows each process supplies."""

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgpt.parallel.mesh import Layout
from jaxgpt.parallel.sbp import Placement, S
from jaxgpt.parallel.strategy import Strategy


class Batch(NamedTuple):
    tokens: jax.Array
    """[micro-batch, row, seq_length + 1]"""
    first_sample: jax.Array
    """The first row's number in the run, modulo 2**32. It seeds dropout."""
    size: jax.Array
    """Rows from here on are padding."""


class BatchPlacer:
    def __init__(self, strategy: Strategy, seq_length: int, layout: Layout, mesh: Mesh) -> None:
        self._rows = np.arange(strategy.global_batch_size).reshape(strategy.micro_batches, -1)
        specs = [layout.spec(Placement(data=S(1)), 3), PartitionSpec(), PartitionSpec()]
        self.specs = Batch._make(specs)
        shapes = [((*self._rows.shape, seq_length + 1), np.int32), ((), np.uint32), ((), np.int32)]
        self.abstract = Batch._make(
            jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, spec))
            for shape, spec in zip(shapes, specs, strict=True)
        )

    def host_rows(self) -> np.ndarray:
        tokens = self.abstract.tokens
        shares = tokens.sharding.addressable_devices_indices_map(tokens.shape).values()
        return np.unique(np.concatenate([self._rows[share[:2]].ravel() for share in shares if share]))

    def place(self, tokens: np.ndarray, host_rows: np.ndarray, first_sample: int, size: int) -> Batch:
        expected = (len(host_rows), self.abstract.tokens.shape[-1])
        if tokens.shape != expected:
            raise ValueError(f"This process supplies tokens of shape {expected}, not {tokens.shape}.")
        readers = [
            lambda share: np.asarray(tokens[np.searchsorted(host_rows, self._rows[share[:2]])], np.int32),
            lambda _: np.array(first_sample % 2**32, np.uint32),
            lambda _: np.array(size, np.int32),
        ]
        return Batch._make(
            jax.make_array_from_callback(leaf.shape, leaf.sharding, reader)
            for leaf, reader in zip(self.abstract, readers, strict=True)
        )
