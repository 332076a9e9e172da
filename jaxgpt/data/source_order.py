"""The order of one source's samples through all the phases of a run, as a chain of shuffles."""

import dataclasses
from typing import Any

import numpy as np

from jaxgpt.data.sample_index import DatasetSplit, SampleIndex, Shuffle, appended_shuffle, megatron_shuffle

_OWN_STREAM = 2**31  # of random numbers, which no phase's number reaches


@dataclasses.dataclass(frozen=True)
class Place:
    """Which order a source is read in, and how far."""

    taken: int = 0
    planned: int | None = None
    """For a source of the first phase: the samples for which Megatron's order was made."""
    left_at: int | None = None
    """How many of those the first phase took."""
    shuffle: int = 0
    """For any other: which of many independent orders it has."""

    def after(self, samples: int) -> "Place":
        leaves_now = self.planned is not None and self.left_at is None
        return dataclasses.replace(self, taken=self.taken + samples, left_at=samples if leaves_now else self.left_at)

    def to_json(self) -> dict[str, int]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


def shuffles_for(
    part: DatasetSplit, seq_length: int, seed: int, place: Place, samples: int
) -> list[tuple[Shuffle, int]]:
    """Shuffles, and how many samples each gives, that reach at least `samples` past the place."""
    chain: list[tuple[Shuffle, int]] = []
    if place.planned is not None and not part.dataset.is_packed:
        first = megatron_shuffle(part, seq_length, seed, place.planned)
        chain = [(first, first.samples)]
        # Megatron shuffles epochs together, so going on there would repeat tokens while others are unseen.
        if place.left_at is not None and first.stops[0] > 1 and place.left_at < first.windows_in(first.stops[0]):
            rest = _LeastSeenFirst(part, seq_length, seed, [1], True, _OWN_STREAM, earlier=first, seen=place.left_at)
            chain = [(first, place.left_at), (rest, rest.samples)]
    if (more := place.taken + samples - sum(count for _, count in chain)) > 0:
        last = appended_shuffle(part, seq_length, seed, more, place.shuffle)
        chain.append((last, last.samples))
    return chain


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LeastSeenFirst(Shuffle):
    """One epoch, whose samples come in order of how much of them the first `seen` samples of `earlier` held."""

    earlier: Shuffle
    seen: int

    @property
    def nbytes(self) -> int:
        return 8 * (super().nbytes + self.earlier.nbytes)

    @property
    def key(self) -> list[Any]:
        return [*super().key, self.earlier.key, self.seen]

    def arrays(self) -> dict[str, np.ndarray]:
        dataset, size = self.part.dataset, self.seq_length
        lengths = np.array(dataset.lengths, np.int64)
        origins = np.cumsum(lengths) - lengths
        pieces, starts, counts = SampleIndex(dataset, size, **self.earlier.arrays()).pieces(np.arange(self.seen))
        edges = [np.sort(origins[pieces] + starts + shift) for shift in (0, counts)]
        sums = [np.append(0, np.cumsum(each)) for each in edges]

        def seen_before(offsets: np.ndarray) -> np.ndarray:
            """The tokens seen, repeats included, that lie before these offsets in the dataset."""
            begun, ended = (np.searchsorted(each, offsets) for each in edges)
            return (begun - ended) * offsets - sums[0][begun] + sums[1][ended]

        documents, windows = map(super().arrays().__getitem__, ("documents", "windows"))
        seen = seen_before(origins[documents] + lengths[documents]) - seen_before(origins[documents])
        # Untouched documents lie together, so that few samples mix them with others. A flat file stays one text.
        order = np.argsort(seen / np.maximum(lengths[documents], 1) * (not dataset.is_continuous), kind="stable")
        documents, seen = documents[order], np.cumsum(seen[order])
        ends = np.cumsum(lengths[documents])
        cuts = np.arange(self.samples + 1) * size + 1  # a sample's targets begin at its second token
        at = np.searchsorted(ends, cuts)
        file_ends = origins[documents[at]] + lengths[documents[at]]
        by_window = np.diff(seen[at] - seen_before(file_ends) + seen_before(file_ends - (ends[at] - cuts)))
        return {"documents": documents, "ends": ends, "windows": windows[np.argsort(by_window[windows], kind="stable")]}
