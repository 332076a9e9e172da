"""The order of one dataset's samples: Megatron's, and the epochs that follow it when a run is made longer.

Documents are shuffled and joined into one stream. Window k is tokens `k * S` to `k * S + S` of that stream, and the
samples are the windows, shuffled.
"""

import dataclasses
import functools
import itertools
import logging
import os

import numpy as np

from jaxgpt.data.cache import Cache
from jaxgpt.data.indexed import IndexedDataset
from jaxgpt.errors import UserError

_SLOW_INDEX_BYTES = 2**28

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Part:
    """The run of a dataset's sequences that belongs to one split."""

    name: str
    dataset: IndexedDataset
    start: int
    stop: int

    @functools.cached_property
    def tokens(self) -> int:
        return int(self.dataset.lengths[self.start : self.stop].sum(dtype=np.int64))


@dataclasses.dataclass(frozen=True)
class SampleIndex:
    dataset: IndexedDataset
    seq_length: int
    documents: np.ndarray
    ends: np.ndarray
    """Where each of `documents` ends in the stream."""
    windows: np.ndarray

    def __len__(self) -> int:
        return len(self.windows)

    def read(self, samples: np.ndarray) -> np.ndarray:
        begins = self.windows[samples].astype(np.int64) * self.seq_length
        first, last = np.searchsorted(self.ends, [begins, begins + self.seq_length], side="right")
        # One piece for each document that a sample touches.
        pieces = last - first + 1
        places = np.arange(pieces.sum()) + np.repeat(first - (np.cumsum(pieces) - pieces), pieces)
        documents, ends, begins = self.documents[places], self.ends[places], np.repeat(begins, pieces)
        starts = ends - self.dataset.lengths[documents]
        low, high = np.maximum(starts, begins), np.minimum(ends, begins + self.seq_length + 1)
        return self.dataset.read(documents, low - starts, high - low).reshape(len(samples), self.seq_length + 1)


def window_count(tokens: int, seq_length: int) -> int:
    return max(tokens - 1, 0) // seq_length


def megatron_index(part: Part, seq_length: int, seed: int, samples: int, cache: Cache) -> SampleIndex:
    """At least `samples` samples, and at least one epoch, in Megatron's order."""
    epochs = _epochs_for(samples, part.tokens, seq_length)
    from_last = samples - window_count((epochs - 1) * part.tokens, seq_length)
    # A last epoch that is used only in part is shuffled apart, so that the earlier ones are seen whole.
    apart = epochs > 1 and from_last < int(0.8 * window_count(part.tokens, seq_length))
    stops = [epochs - 1, epochs] if apart else [epochs]

    def compute() -> dict[str, np.ndarray]:
        generator = np.random.RandomState(seed)
        return _shuffle(part, seq_length, stops, generator, generator)

    key = [part.dataset.fingerprint, part.start, part.stop, seq_length, seed, stops]
    return SampleIndex(part.dataset, seq_length, **cache.arrays("samples", key, compute))


def appended_index(part: Part, seq_length: int, seed: int, samples: int, cache: Cache) -> SampleIndex:
    """Further epochs, each shuffled on its own, so that asking for more samples leaves the earlier ones in place."""
    epochs = _epochs_for(samples, part.tokens, seq_length)

    def compute() -> dict[str, np.ndarray]:
        generators = np.random.RandomState([seed, 1]), np.random.RandomState([seed, 2])
        return _shuffle(part, seq_length, list(range(1, epochs + 1)), *generators)

    key = [part.dataset.fingerprint, part.start, part.stop, seq_length, seed, epochs]
    return SampleIndex(part.dataset, seq_length, **cache.arrays("appended", key, compute))


def _epochs_for(samples: int, tokens: int, seq_length: int) -> int:
    return -(-(samples * seq_length + 1) // tokens)


def _shuffle(
    part: Part,
    seq_length: int,
    stops: list[int],
    document_generator: np.random.RandomState,
    window_generator: np.random.RandomState,
) -> dict[str, np.ndarray]:
    """Shuffle within each group of epochs. `stops` holds the epoch at which each group ends."""
    groups, count = list(itertools.pairwise([0, *stops])), part.stop - part.start
    total = window_count(stops[-1] * part.tokens, seq_length)
    announce_index(f"{total:,} samples of {part.name} ({stops[-1]:,} passes)", 16 * stops[-1] * count + 4 * total)
    documents = np.tile(np.arange(part.start, part.stop, dtype=index_dtype(part.stop)), stops[-1])
    for first, last in groups:
        document_generator.shuffle(documents[first * count : last * count])
    windows = np.arange(total, dtype=index_dtype(total))
    for group in groups:
        low, high = (window_count(epoch * part.tokens, seq_length) for epoch in group)
        window_generator.shuffle(windows[low:high])
    ends = np.array(part.dataset.lengths)[documents].astype(np.int64)  # the copy is aligned, and so quicker to index
    return {"documents": documents, "ends": np.cumsum(ends, out=ends), "windows": windows}


def announce_index(what: str, size: int) -> None:
    """Say so before a long wait, and refuse an index of `size` bytes if the system would kill the process for it."""
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UserError(
            f"The order of {what} takes {size / 2**30:,.0f} GiB to build, more memory than this host has. "
            "Make the run shorter, or its evaluations fewer. It can be made longer when it resumes."
        )
    if size > _SLOW_INDEX_BYTES:
        logger.info("Ordering %s, once.", what)


def index_dtype(count: int) -> type[np.integer]:
    return np.uint32 if count < 2**32 else np.int64
