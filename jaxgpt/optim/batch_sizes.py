"""The size of each step's batch, which may change in a run, and so the conversion between steps and samples."""

import bisect
import decimal
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxgpt.config import TrainConfig
from jaxgpt.errors import UserError, divisors, nearest

_MOST_INCREMENTS = 100_000
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class _Stretch(NamedTuple):
    """Steps of one size, and how many steps and samples come before them."""

    steps: int
    samples: float
    size: float


class BatchSizes:
    """Counts steps and samples from some point in a run."""

    def __init__(self, last: int, earlier: Iterable[tuple[int, int]] = ()) -> None:
        """`earlier` has each size before the `last`, with the count of samples at which it gives way to the next."""
        self._stretches: list[_Stretch] = []
        steps = samples = 0
        for size, until in earlier:
            if (count := -(-(until - samples) // size)) > 0:
                self._stretches.append(_Stretch(steps, samples, size))
                steps, samples = steps + count, samples + count * size
        self._stretches.append(_Stretch(steps, samples, last))

    @classmethod
    def of(cls, train: TrainConfig, seq_length: int, trained: int = 0, tokens: int = 0) -> "BatchSizes":
        """From where a run has trained on this many samples and tokens."""
        full = train.global_batch_size
        if train.batch_size_schedule is not None:
            starts, sizes = zip(*parse_schedule(train.batch_size_schedule, "train.batch_size_schedule"), strict=True)
            if max(sizes) != full:
                raise UserError(
                    f"The largest batch in train.batch_size_schedule is {max(sizes)}, and the step is compiled for "
                    f"train.global_batch_size={full}. Set that to {max(sizes)}."
                )
            ends = (start // seq_length - tokens // seq_length for start in starts[1:])
            return cls(sizes[-1], zip(sizes, ends, strict=False))
        first, increment, length = _parse_ramp(train) or (full, 1, 0)
        rises = (full - first) // increment
        return cls(full, ((first + increment * n, -(-(n + 1) * length // rises) - trained) for n in range(rises)))

    @classmethod
    def from_json(cls, stretches: list[list[Any]]) -> "BatchSizes":
        sizes = cls(1)
        sizes._stretches = [_Stretch(*stretch) for stretch in stretches]
        return sizes

    def to_json(self) -> list[list[Any]]:
        return [list(stretch) for stretch in self._stretches]

    def scaled(self, ratio: float) -> "BatchSizes":
        """Counted in samples of another length, of which a batch need not hold a whole number."""
        return BatchSizes.from_json(
            [[steps, samples * ratio, size * ratio] for steps, samples, size in self._stretches]
        )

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
        return round(stretch.samples + (steps - stretch.steps) * stretch.size)

    def steps_in(self, samples: int) -> int:
        """Those that are full."""
        stretch = self._stretches[max(bisect.bisect(self._stretches, samples, key=lambda s: round(s.samples)) - 1, 0)]
        return stretch.steps + int((samples - round(stretch.samples)) // stretch.size)


def parse_schedule(text: str, name: str) -> list[tuple[int, int]]:
    """Pairs of a count of tokens and the batch from there on, in order. `name` is the setting's."""
    entries = re.sub(r"\s*:\s*", ":", text).replace(",", " ").split()
    pairs = [tuple(map(parse_count, entry.split(":"))) for entry in entries]
    stages = sorted({pair[0]: pair[1] for pair in pairs if len(pair) == 2 and pair[0] >= 0 and pair[1] > 0}.items())
    if not stages or len(stages) < len(pairs) or stages[0][0]:
        raise UserError(
            f'{name} must be pairs of tokens and a batch size, from 0 and with no count twice, as "0:16 2.4B:320", '
            f"not {text!r}."
        )
    return stages


def parse_count(text: str) -> int:
    """A whole number written such as 2.4B or 1e9, or -1 if the text is none."""
    match = re.fullmatch(r"([0-9]{1,20}\.?[0-9]*(?:E[0-9]{1,2})?)([KMBT]?)", text.upper().replace("_", ""))
    count = decimal.Decimal(match[1]) * _SUFFIXES[match[2]] if match else -1
    return int(count) if count == int(count) else -1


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
