"""Arrays that stay on disk until they are sliced, so that a model never has to fit in memory at once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

SLAB_BYTES = 2**31


@dataclass(frozen=True)
class LazyArray:
    shape: tuple[int, ...]
    read: Callable[[tuple[slice, ...]], np.ndarray]

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        return self.read(index if isinstance(index, tuple) else (index,))


def each_layer(stack: Any) -> Iterator[np.ndarray]:
    """The layers of a stacked parameter. Several are read at once, because a checkpoint's chunks span layers."""
    layers, count = stack.shape[0], max(SLAB_BYTES // (4 * math.prod(stack.shape[1:])), 1)
    for first in range(0, layers, count):
        yield from np.asarray(stack[first : min(first + count, layers)])
