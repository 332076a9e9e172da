"""Batches that are already on the devices when the step wants them."""

import collections
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np

from jaxgpt.data.loader import load_batches
from jaxgpt.data.samples import Samples
from jaxgpt.train.batch import Batch
from jaxgpt.train.progress import RemainingSteps, UnskippedSamples
from jaxgpt.train.step import Trainer

_AHEAD = 2


def training_batches(
    trainer: Trainer, samples: Samples, remaining: RemainingSteps, workers: int
) -> Generator[Batch, None, None]:
    loaded = load_batches(cast(Samples, UnskippedSamples(samples, remaining)), remaining, trainer.host_rows, workers)
    # Dropout is seeded by the position in the sample order.
    places = ((remaining.positions(first), size) for first, size in remaining)
    return _prefetched(trainer, loaded, places, workers)


def evaluation_batches(
    trainer: Trainer, samples: Samples, spans: Sequence[tuple[int, int]], workers: int
) -> Generator[Batch, None, None]:
    return _prefetched(trainer, load_batches(samples, spans, trainer.host_rows, workers), spans, workers)


def _prefetched(
    trainer: Trainer, loaded: Iterable[np.ndarray], spans: Iterable[tuple[int, int]], workers: int
) -> Generator[Batch, None, None]:
    """In a thread, because on a GPU the call that launches a step can return as late as the step ends."""
    batches = (trainer.place_batch(tokens, *span) for tokens, span in zip(loaded, spans, strict=True))
    if workers == 0:
        yield from batches
        return
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as thread:
        queue = collections.deque(thread.submit(next, batches, None) for _ in range(_AHEAD))
        while (batch := queue.popleft().result()) is not None:
            queue.append(thread.submit(next, batches, None))
            yield batch
