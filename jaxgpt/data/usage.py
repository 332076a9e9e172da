"""How much of each source a run has trained on, over all of its phases."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgpt.data.order import Phase, counts_at, has_counts, phases_of, shares_of, source_of

MANY_EPOCHS = 4
"""Up to here, repeated data is nearly as good as new (Muennighoff et al., 2023)."""

_LEAST_COUNTED_SHARE = 1e-7  # finding a blend's exact state takes time in proportion to its reciprocal


class Usage(NamedTuple):
    name: str
    size: int
    """The tokens of its training split."""
    tokens: int
    epochs: float


def source_usage(order: Phase, consumed: int, skipped: Sequence[Sequence[int]] = ()) -> list[Usage]:
    """Up to a position in the order, less the `skipped` ranges. Sources whose size is not recorded are left out."""
    phases, sources, tokens = phases_of(order), {}, dict[str, int]()
    for phase, end in zip(phases, [*(later["first_sample"] for later in phases[1:]), consumed], strict=True):
        if not has_counts(phase):
            continue
        first, end = phase["first_sample"], min(end, consumed)
        counts = _counts(phase, first, end) - sum(
            _counts(phase, max(low, first), min(high, end)) for low, high in skipped
        )
        for source, count in zip(phase["datasets"], counts.tolist(), strict=True):
            if "tokens" in source:
                sources[key := source_of(source)] = source
                tokens[key] = tokens.get(key, 0) + count * phase["seq_length"]
    return [
        Usage(source["path"], source["tokens"], tokens[key], tokens[key] / source["tokens"])
        for key, source in sources.items()
    ]


def _counts(phase: Phase, first: int, end: int) -> np.ndarray:
    shares = shares_of(phase)
    if end <= first or shares.min() < _LEAST_COUNTED_SHARE:
        return np.rint(shares * max(end - first, 0)).astype(np.int64)
    return counts_at(phase, end) - counts_at(phase, first)
