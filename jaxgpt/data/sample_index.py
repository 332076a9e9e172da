"""The order of one dataset's samples: Megatron's, and the epochs that follow it when a run is made longer.

Documents are shuffled and joined into one stream. Window k is tokens `k * S` to `k * S + S` of that stream, and the
samples are the windows, shuffled.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgpt.data.cache import Cache
from jaxgpt.data.dataset import Dataset
from jaxgpt.data.limits import check_index
from jaxgpt.util.progress import keep_alive

_SLOW_INDEX_BYTES = 2**28
_CHUNK = 1 << 20

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DatasetSplit:
    """The run of a dataset's sequences that belongs to one split."""

    name: str
    dataset: Dataset
    start: int
    stop: int
    unpacked: "DatasetSplit | None" = None
    """The conversations, if these are their rows."""

    @functools.cached_property
    def tokens(self) -> int:
        return int(self.dataset.lengths[self.start : self.stop].sum(dtype=np.int64))

    def samples(self, seq_length: int, epochs: int = 1) -> int:
        return window_count(epochs * self.tokens + self.dataset.is_packed, seq_length)


@dataclasses.dataclass(frozen=True)
class SampleIndex:
    dataset: Dataset
    seq_length: int
    documents: np.ndarray
    ends: np.ndarray
    """Where each of `documents` ends in the stream."""
    windows: np.ndarray

    def __len__(self) -> int:
        return len(self.windows)

    def read(self, samples: np.ndarray) -> np.ndarray:
        return self.dataset.read(*self.pieces(samples)).reshape(len(samples), self.seq_length + 1)

    def pieces(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each document that each sample touches: its number, where the piece starts in it, and its length."""
        begins = self.windows[samples].astype(np.int64) * self.seq_length
        first, last = np.searchsorted(self.ends, [begins, begins + self.seq_length], side="right")
        pieces = last - first + 1
        places = np.arange(pieces.sum()) + np.repeat(first - (np.cumsum(pieces) - pieces), pieces)
        documents, ends, begins = self.documents[places], self.ends[places], np.repeat(begins, pieces)
        starts = ends - self.dataset.lengths[documents]
        low, high = np.maximum(starts, begins), np.minimum(ends, begins + self.seq_length + 1)
        return documents, low - starts, high - low


def window_count(tokens: int, seq_length: int) -> int:
    return max(tokens - 1, 0) // seq_length


@dataclasses.dataclass(frozen=True)
class Shuffle:
    """How a `SampleIndex` is made. It knows the index's length and cost before any work is done."""

    part: DatasetSplit
    seq_length: int
    seed: int
    stops: Sequence[int]
    """Epochs are shuffled in groups, and these are the epochs at which the groups end."""
    appended: bool
    stream: int = 0
    """Appended shuffles with different numbers here are independent."""

    @functools.cached_property
    def samples(self) -> int:
        return self.windows_in(self.stops[-1])

    @property
    def nbytes(self) -> int:
        documents = self.stops[-1] * (self.part.stop - self.part.start)
        document, window = (np.dtype(index_dtype(count)).itemsize for count in (self.part.stop, self.samples))
        return (document + 8) * documents + window * self.samples

    def __str__(self) -> str:
        return f"{self.samples:,} samples of {self.part.name} ({self.stops[-1]:,} passes)"

    def check(self) -> None:
        check_index(str(self), self.stops[-1], self.nbytes + 4 * len(self.part.dataset))

    @property
    def key(self) -> list[Any]:
        part, stops = self.part, self.stops[-1] if self.appended else self.stops
        return [part.dataset.fingerprint, part.start, part.stop, self.seq_length, self.seed, stops, *self._streams]

    @property
    def _streams(self) -> list[int]:
        return [self.stream] if self.stream else []

    def index(self, cache: Cache) -> SampleIndex:
        arrays = cache.arrays("appended" if self.appended else "samples", self.key, self.arrays)
        return SampleIndex(self.part.dataset, self.seq_length, **arrays)

    def arrays(self) -> dict[str, np.ndarray]:
        self.check()
        if self.nbytes > _SLOW_INDEX_BYTES:
            logger.info("Ordering %s, once.", self)
        if self.appended:
            for_documents, for_windows = (np.random.RandomState([self.seed, n, *self._streams]) for n in (1, 2))
        else:
            for_documents = for_windows = np.random.RandomState(self.seed)
        part, count = self.part, self.part.stop - self.part.start
        documents = np.tile(np.arange(part.start, part.stop, dtype=index_dtype(part.stop)), self.stops[-1])
        for first, last in itertools.pairwise(itertools.chain([0], self.stops)):
            if not part.dataset.is_continuous:
                for_documents.shuffle(documents[first * count : last * count])
            keep_alive()
        if part.dataset.is_packed:  # a sample ends with the next row's first token, so the last row needs one too
            documents = np.append(documents, documents[0])
        windows = np.arange(self.samples, dtype=index_dtype(self.samples))
        for low, high in itertools.pairwise(itertools.chain([0], map(self.windows_in, self.stops))):
            for_windows.shuffle(windows[low:high])
            keep_alive()
        lengths = np.array(part.dataset.lengths)  # the copy is aligned, and so quicker to index
        part.dataset.release_pages()
        ends = np.empty(len(documents), np.int64)
        for start in range(0, len(ends), _CHUNK):
            ends[start : start + _CHUNK] = lengths[documents[start : start + _CHUNK]]
            keep_alive()
        return {"documents": documents, "ends": np.cumsum(ends, out=ends), "windows": windows}

    def windows_in(self, epochs: int) -> int:
        return self.part.samples(self.seq_length, epochs)


def megatron_shuffle(part: DatasetSplit, seq_length: int, seed: int, samples: int) -> Shuffle:
    """At least `samples` samples, and at least one epoch, in Megatron's order."""
    epochs = _epochs_for(samples, part.tokens, seq_length)
    from_last = samples - window_count((epochs - 1) * part.tokens, seq_length)
    # A last epoch that is used only in part is shuffled apart, so that the earlier ones are seen whole.
    apart = epochs > 1 and from_last < int(0.8 * window_count(part.tokens, seq_length))
    return Shuffle(part, seq_length, seed, [epochs - 1, epochs] if apart else [epochs], appended=False)


def appended_shuffle(part: DatasetSplit, seq_length: int, seed: int, samples: int, stream: int) -> Shuffle:
    """Further epochs, each shuffled on its own, so that asking for more samples leaves the earlier ones in place."""
    return Shuffle(part, seq_length, seed, range(1, _epochs_for(samples, part.tokens, seq_length) + 1), True, stream)


def _epochs_for(samples: int, tokens: int, seq_length: int) -> int:
    return -(-(samples * seq_length + 1) // tokens)


def index_dtype(count: int) -> type[np.integer]:
    return np.uint32 if count < 2**32 else np.int64
