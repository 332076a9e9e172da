"""Batches, read ahead of the training loop by Grain."""

import contextlib
from collections.abc import Iterator, Sequence

import grain
import numpy as np

from jaxgpt.data.samples import Samples


def load_batches(
    samples: Samples, spans: Sequence[tuple[int, int]], rows: np.ndarray, workers: int
) -> Iterator[np.ndarray]:
    """For each span of (first sample, size), the given rows of its batch. Rows at or past the size are zeros."""
    rows = np.asarray(rows, np.int64)

    def read(position: int) -> np.ndarray:
        first, size = spans[position]
        batch = np.zeros((len(rows), samples.seq_length + 1), np.int32)
        batch[rows < size] = samples.read(first + rows[rows < size])
        return batch

    if not len(spans):
        return
    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=2 * workers)
    with contextlib.closing(iter(grain.MapDataset.range(len(spans)).map(read).to_iter_dataset(options))) as batches:
        yield from batches
