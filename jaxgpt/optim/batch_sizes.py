"""The size of each step's batch, which a ramp-up makes grow, and so the conversion between steps and samples."""

import bisect
from typing import NamedTuple

from jaxgpt.config import TrainConfig
from jaxgpt.errors import UserError, divisors, nearest

_MOST_INCREMENTS = 100_000


class _Stretch(NamedTuple):
    """Steps of one size, and how many steps and samples come before them."""

    steps: int
    samples: int
    size: int


class BatchSizes:
    """Counts steps and samples from the point where a run has trained on `trained` samples."""

    def __init__(self, full: int, ramp: tuple[int, int, int] | None = None, trained: int = 0) -> None:
        """`ramp` is Megatron's: the first size, the increment, and the samples that it takes to reach `full`."""
        first, increment, length = ramp or (full, 1, 0)
        rises, steps, samples = (full - first) // increment, 0, 0
        self._stretches = []
        while rises and trained + samples < length:
            level = (trained + samples) * rises // length
            size, next_level_at = first + increment * level, -(-(level + 1) * length // rises)
            count = -(-(next_level_at - trained - samples) // size)
            self._stretches.append(_Stretch(steps, samples, size))
            steps, samples = steps + count, samples + count * size
        self._stretches.append(_Stretch(steps, samples, full))

    @classmethod
    def of(cls, train: TrainConfig, trained: int = 0) -> "BatchSizes":
        return cls(train.global_batch_size, _parse_ramp(train), trained)

    @classmethod
    def from_json(cls, stretches: list[list[int]]) -> "BatchSizes":
        sizes = cls(1)
        sizes._stretches = [_Stretch(*stretch) for stretch in stretches]
        return sizes

    def to_json(self) -> list[list[int]]:
        return [list(stretch) for stretch in self._stretches]

    def then(self, steps: int, later: "BatchSizes") -> "BatchSizes":
        """These sizes for this many steps, and the others from there on."""
        samples, joined = self.samples_in(steps), [list(each) for each in self._stretches if each.steps < steps]
        for stretch in later._stretches:
            if not joined or joined[-1][2] != stretch.size:
                joined.append([steps + stretch.steps, samples + stretch.samples, stretch.size])
        return BatchSizes.from_json(joined)

    def samples_in(self, steps: int) -> int:
        """Before the first step, batches count as the first one's size."""
        stretch = self._stretches[max(bisect.bisect_right(self._stretches, steps, key=lambda s: s.steps) - 1, 0)]
        return stretch.samples + (steps - stretch.steps) * stretch.size

    def steps_in(self, samples: int) -> int:
        """Those that are full."""
        stretch = self._stretches[max(bisect.bisect_right(self._stretches, samples, key=lambda s: s.samples) - 1, 0)]
        return stretch.steps + (samples - stretch.samples) // stretch.size


def _parse_ramp(train: TrainConfig) -> tuple[int, int, int] | None:
    if train.rampup_batch_size is None:
        return None
    words, full = train.rampup_batch_size.replace(",", " ").split(), train.global_batch_size
    if len(words) != 3 or not all(word.isdecimal() and len(word) < 19 for word in words) or 0 in map(int, words[:2]):
        raise UserError(
            f"train.rampup_batch_size={train.rampup_batch_size!r} must be three whole numbers of up to 18 digits, such "
            'as "32 32 100000": the first batch, the increment (both above 0), and the samples that the ramp takes.'
        )
    first, increment, length = map(int, words)
    if first > full:
        raise UserError(f"train.rampup_batch_size starts at {first}, above train.global_batch_size={full}. Lower it.")
    if (full - first) % increment:
        raise UserError(
            f"train.rampup_batch_size can't reach train.global_batch_size={full} from {first} in increments of "
            f"{increment}. Use an increment of {nearest(increment, divisors(full - first))}."
        )
    if (full - first) // increment > _MOST_INCREMENTS:
        raise UserError(f"train.rampup_batch_size may take at most {_MOST_INCREMENTS:,} increments. Make them larger.")
    return first, increment, length
