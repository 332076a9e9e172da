"""The samples of one split, by number."""

import math
import threading
from collections.abc import Iterable

import numpy as np

from jaxgpt.data.blend import most_taken, normalise
from jaxgpt.data.blend_index import BlendIndex
from jaxgpt.data.cache import Cache
from jaxgpt.data.limits import check_samples
from jaxgpt.data.sample_index import DatasetSplit, SampleIndex, appended_shuffle, megatron_shuffle, window_count
from jaxgpt.errors import UserError

_INDEXED_AT_ONCE = 32  # datasets


class Samples:
    """Samples `first` to `size` of a dataset or a blend.

    The order is Megatron's for a run of `planned` samples, and does not depend on `size`: past the plan, each dataset
    gives the rest of its last epoch, and then new epochs.
    """

    def __init__(
        self,
        parts: list[DatasetSplit],
        weights: list[float] | None,
        *,
        size: int,
        planned: int,
        seq_length: int,
        seed: int,
        vocab_size: int,
        cache: Cache,
        first: int = 0,
    ) -> None:
        self.parts, self.seq_length, self.first = parts, seq_length, first
        self._size, self._vocab_size, self._cache = size, vocab_size, cache
        check_samples(max(size - first, planned))
        if weights is not None:
            requests = [math.ceil(math.ceil(planned * weight) * 1.005) for weight in weights]
        elif len(parts) > 1:  # weighted by size: one epoch of each
            requests = [0] * len(parts)
            weights = [max(window_count(part.tokens, seq_length), 1) for part in parts]
        else:
            requests = [planned]
        self._blend, shares, counts = None, np.ones(1), [size - first]
        if weights is not None and len(parts) > 1:
            shares = np.array(normalise(weights))
            self._blend, counts = BlendIndex(shares, cache), most_taken(shares, size - first).tolist()
        self._shuffles = []
        for part, request, count in zip(parts, requests, counts, strict=True):
            shuffles = [megatron_shuffle(part, seq_length, seed, request)]
            if count > shuffles[0].samples:
                shuffles.append(appended_shuffle(part, seq_length, seed, count - shuffles[0].samples))
            self._shuffles.append(shuffles)
        self._indexes: dict[tuple[int, bool], SampleIndex] = {}  # by dataset, and whether appended
        self._building = threading.Lock()
        self.epochs = [
            (size - first) * share * seq_length / part.tokens
            for part, share in zip(parts, shares.tolist(), strict=True)
        ]
        """How many passes over each of `parts` these samples make."""

    def prepare(self, start: int) -> None:
        """Get ready to read from sample `start`. In a large blend, a dataset is indexed only when it first comes up."""
        every = {(choice, each.appended): each for choice, shuffles in enumerate(self._shuffles) for each in shuffles}
        largest_first = sorted(every, key=lambda key: -every[key].nbytes)  # so that a refusal comes at once
        if len(self.parts) > _INDEXED_AT_ONCE:
            every[largest_first[0]].check()
        else:
            self._open_indexes(largest_first)
        if self._blend is not None and self.first <= start < self._size:
            choices, _ = self._blend.locate(np.array([start - self.first]))
            self._open_indexes([(int(choices[0]), False)])  # shows now whether the cache can be written

    def __len__(self) -> int:
        return self._size

    def read(self, sample_numbers: np.ndarray) -> np.ndarray:
        """int32 [len(sample_numbers), seq_length + 1]."""
        numbers = np.asarray(sample_numbers, np.int64)
        if len(numbers) and not self.first <= numbers.min() <= numbers.max() < self._size:
            raise IndexError(f"samples {numbers.min()} to {numbers.max()} are not in [{self.first}, {self._size})")
        ranks, choices = numbers - self.first, np.zeros(len(numbers), np.int64)
        if self._blend is not None:
            choices, ranks = self._blend.locate(ranks)
        wanted = {}
        for choice in np.unique(choices).tolist():
            skipped = 0
            for shuffle in self._shuffles[choice]:
                rows = np.flatnonzero((choices == choice) & (ranks >= skipped) & (ranks < skipped + shuffle.samples))
                if len(rows):
                    wanted[choice, shuffle.appended] = rows, ranks[rows] - skipped
                skipped += shuffle.samples
        if not all(key in self._indexes for key in wanted):
            self._open_indexes(wanted)
        batch = np.empty((len(numbers), self.seq_length + 1), np.int32)
        for key, (rows, samples) in wanted.items():
            tokens = self._indexes[key].read(samples)
            check_ids(tokens, self._vocab_size, self.parts[key[0]].name)
            batch[rows] = tokens
        return batch

    def _open_indexes(self, keys: Iterable[tuple[int, bool]]) -> None:
        """One at a time, as the check of memory assumes, and all of one batch's before any of the next one's."""
        with self._building:
            for choice, appended in keys:
                if (choice, appended) not in self._indexes:
                    self._indexes[choice, appended] = self._shuffles[choice][appended].index(self._cache)


def check_ids(tokens: np.ndarray, vocab_size: int, dataset: str) -> None:
    low, high = int(tokens.min(initial=0)), int(tokens.max(initial=0))
    if low < 0 or high >= vocab_size:
        raise UserError(
            f"The dataset {dataset} holds the token id {low if low < 0 else high}, and the model's vocabulary of "
            f"{vocab_size} ends at {vocab_size - 1}. Set data.tokenizer to the tokenizer that made the dataset, "
            "or set model.vocab_size."
        )
