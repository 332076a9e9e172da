"""Megatron's blend: position i goes to the dataset with the largest `weight * max(i, 1) - taken`."""

import math

import numpy as np

from jaxgpt.data.sample_index import announce_index, index_dtype

_CELLS = 1 << 15  # lanes x datasets: small enough to stay in the processor's cache


def normalise(weights: list[float]) -> list[float]:
    """With NumPy's sum, as in Megatron: the last bit decides ties."""
    return (np.array(weights, np.float64) / np.sum(weights, dtype=np.float64)).tolist()


def blend_order(weights: list[float], size: int) -> dict[str, np.ndarray]:
    """For each position its dataset (`choices`) and its sample there (`ranks`), and each dataset's total (`counts`).

    The rule is sequential, but it soon forgets where it started. So stretches of positions run side by side as lanes,
    each from a guess at `taken`. A lane whose start is not where the lane before it ended runs again from there, until
    all join up. The first lane starts from the truth, so the result is exactly that of the plain loop.
    """
    announce_index(f"a blend's {size:,} samples", 5 * size)
    shares = np.array(weights, np.float64)
    length = min(4096, 2 * math.isqrt(size) + 1)
    lanes, at_once = -(-size // length), min(max(_CELLS // len(shares), 1), 1024)
    choices = np.empty((lanes, length), np.min_scalar_type(len(shares)))
    ranks = np.empty((lanes, length), index_dtype(lanes * length))
    taken = np.zeros(len(shares))
    counts = np.zeros(len(shares), np.int64)
    for first in range(0, lanes, at_once):
        group = np.arange(first, min(first + at_once, lanes))
        starts = _guess(shares, group * length)
        starts[0] = taken
        ends, again = np.empty_like(starts), np.arange(len(group))
        while len(again):
            rows = group[again]
            choices[rows], ranks[rows], ends[again] = _run(shares, rows * length, starts[again], length)
            again = 1 + np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1))
            starts[again] = ends[again - 1]
        taken = ends[-1]
        counts += np.bincount(choices[group].ravel()[: size - first * length], minlength=len(shares))
    return {"choices": choices.ravel()[:size], "ranks": ranks.ravel()[:size], "counts": counts}


def _guess(shares: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each dataset's due at each position, rounded down, with what is left going to the largest remainders."""
    due = positions[:, None] * shares
    whole = np.floor(due)
    standing = np.argsort(np.argsort(whole - due, axis=1, kind="stable"), axis=1)
    return whole + (standing < (positions - whole.sum(axis=1))[:, None])


def _run(shares: np.ndarray, positions: np.ndarray, starts: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    taken, behind = starts.copy(), np.empty_like(starts)
    cells, row_starts = taken.ravel(), np.arange(len(positions)) * len(shares)
    choices, ranks = np.empty((2, length, len(positions)), np.int64)
    for step in range(length):
        np.multiply(np.maximum(positions + step, 1.0)[:, None], shares, out=behind)
        behind -= taken
        choices[step] = behind.argmax(axis=1)
        chosen = row_starts + choices[step]
        ranks[step] = cells[chosen]
        cells[chosen] += 1
    return choices.T, ranks.T, taken
