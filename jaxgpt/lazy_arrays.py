"""Arrays that stay on disk until they are sliced, so that a model never has to fit in memory at once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SLAB_BYTES = 2**31


@dataclass(frozen=True)
class LazyArray:
    shape: tuple[int, ...]
    read: Callable[[tuple[slice, ...]], np.ndarray]

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        return self.read(index if isinstance(index, tuple) else (index,))


def open_stored(folder: Path, name: str) -> LazyArray:
    """An array of a tree that Orbax wrote. Orbax itself can only restore whole arrays."""
    import tensorstore

    files = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve()}/"}, "path": name}
    store = tensorstore.open({"driver": "zarr", "kvstore": files, "fill_missing_data_reads": False}, read=True).result()
    return LazyArray(store.shape, lambda index: store[index].read().result())


def each_layer(stack: Any) -> Iterator[np.ndarray]:
    """The layers of a stacked parameter. Several are read at once, because a checkpoint's chunks span layers."""
    layers, count = stack.shape[0], max(SLAB_BYTES // (4 * math.prod(stack.shape[1:])), 1)
    for first in range(0, layers, count):
        yield from np.asarray(stack[first : min(first + count, layers)])
