"""The samples of one split, by number."""

import math

import numpy as np

from jaxgpt.data.blend import blend_order, normalise
from jaxgpt.data.cache import Cache
from jaxgpt.data.sample_index import Part, appended_index, megatron_index, window_count
from jaxgpt.errors import UserError


class Samples:
    """Samples `first` to `size` of a dataset or a blend.

    The order is Megatron's for a run of `planned` samples, and does not depend on `size`: past the plan, each dataset
    gives the rest of its last epoch, and then new epochs.
    """

    def __init__(
        self,
        parts: list[Part],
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
        self._size, self._vocab_size = size, vocab_size
        if weights is not None:
            requests = [math.ceil(math.ceil(planned * weight) * 1.005) for weight in weights]
        elif len(parts) > 1:  # weighted by size: one epoch of each
            requests = [0] * len(parts)
            weights = [max(window_count(part.tokens, seq_length), 1) for part in parts]
        else:
            requests = [planned]
        self._blend, counts = None, [size - first]
        if weights is not None and len(parts) > 1:
            shares, total = normalise(weights), max(size - first, 1)
            self._blend = cache.arrays("blend", [shares, total], lambda: blend_order(shares, total))
            counts = self._blend["counts"].tolist()
        self._indexes = []
        for part, request, count in zip(parts, requests, counts, strict=True):
            indexes = [megatron_index(part, seq_length, seed, request, cache)]
            if count > len(indexes[0]):
                indexes.append(appended_index(part, seq_length, seed, count - len(indexes[0]), cache))
            self._indexes.append(indexes)
        self.epochs = [count * seq_length / part.tokens for part, count in zip(parts, counts, strict=True)]
        """How many passes over each of `parts` these samples make."""

    def __len__(self) -> int:
        return self._size

    def read(self, sample_numbers: np.ndarray) -> np.ndarray:
        """int32 [len(sample_numbers), seq_length + 1]."""
        numbers = np.asarray(sample_numbers, np.int64)
        if len(numbers) and not self.first <= numbers.min() <= numbers.max() < self._size:
            raise IndexError(f"samples {numbers.min()} to {numbers.max()} are not in [{self.first}, {self._size})")
        ranks, choices = numbers - self.first, np.zeros(len(numbers), np.int64)
        if self._blend is not None:
            ranks, choices = self._blend["ranks"][ranks].astype(np.int64), self._blend["choices"][ranks]
        batch = np.empty((len(numbers), self.seq_length + 1), np.int32)
        for choice in np.unique(choices).tolist():
            skipped = 0
            for index in self._indexes[choice]:
                rows = np.flatnonzero((choices == choice) & (ranks >= skipped) & (ranks < skipped + len(index)))
                if len(rows):
                    tokens = index.read(ranks[rows] - skipped)
                    check_ids(tokens, self._vocab_size, self.parts[choice].name)
                    batch[rows] = tokens
                skipped += len(index)
        return batch


def check_ids(tokens: np.ndarray, vocab_size: int, dataset: str) -> None:
    low, high = int(tokens.min(initial=0)), int(tokens.max(initial=0))
    if low < 0 or high >= vocab_size:
        raise UserError(
            f"The dataset {dataset} holds the token id {low if low < 0 else high}, and the model's vocabulary of "
            f"{vocab_size} ends at {vocab_size - 1}. Set data.tokenizer to the tokenizer that made the dataset, "
            "or set model.vocab_size."
        )
