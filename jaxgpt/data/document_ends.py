"""How a dataset's documents begin and end. One that Megatron made has no record to say, so a few are looked at."""

import numpy as np

from jaxgpt.data.dataset import Dataset
from jaxgpt.data.record import Record
from jaxgpt.data.tokenizer import Tokenizer

_LOOKED_AT = 15


def start_tokens_in(dataset: Dataset, record: Record | None, tokenizer: Tokenizer) -> tuple[int, ...] | None:
    """What most of its documents begin with. None if that can't be told."""
    if dataset.is_continuous:  # its sequences are not documents
        return None
    if record and record.prepended_bos:
        return record.prepended_bos
    if not (start := tokenizer.bos_tokens):
        return () if record else None
    # A document that is only its end token would pass for a start, where the two are one token.
    if not len(sequences := _spread(dataset, len(start) + 1)):
        return None
    counts = np.full(len(sequences), len(start))
    firsts = dataset.read(sequences, np.zeros_like(sequences), counts).reshape(len(sequences), -1)
    return start if (firsts == start).all(axis=1).mean() > 0.5 else ()


def last_tokens(dataset: Dataset) -> list[int]:
    sequences = _spread(dataset, 1)
    return dataset.read(sequences, dataset.lengths[sequences] - 1, np.ones_like(sequences)).tolist()


def _spread(dataset: Dataset, shortest: int) -> np.ndarray:
    """Sequences from all over the dataset, of at least that many tokens."""
    sequences = np.unique(np.linspace(0, len(dataset) - 1, min(_LOOKED_AT, len(dataset)), dtype=np.int64))
    return sequences[dataset.lengths[sequences] >= shortest]
