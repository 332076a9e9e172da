"""Arrays that stay on disk until they are sliced, so that a model never has to fit in memory at once."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SLAB_BYTES = 2**31
BLOCK_BYTES = 2**27


@dataclass(frozen=True)
class LazyArray:
    shape: tuple[int, ...]
    read: Callable[[tuple[slice, ...]], np.ndarray]
    reads_single_layers: bool = False
    """Whether a layer costs no more alone than with others. A checkpoint's chunks span layers."""

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        return self.read(index if isinstance(index, tuple) else (index,))


def row_blocks(shape: tuple[int, ...]) -> list[slice]:
    """Cuts an array into blocks that are small in fp32."""
    count = max(BLOCK_BYTES // max(4 * math.prod(shape[1:]), 1), 1)
    return [slice(first, min(first + count, shape[0])) for first in range(0, shape[0], count)]


def each_layer(stack: Any, scratch: Path | None = None) -> Iterator[np.ndarray]:
    """The layers of a stacked parameter. If they can't be read singly, a slab is held, or with `scratch` a file."""
    layers, count = stack.shape[0], max(SLAB_BYTES // (4 * math.prod(stack.shape[1:])), 1)
    if not isinstance(stack, LazyArray) or stack.reads_single_layers:
        count = 1
    elif scratch and 4 * math.prod(stack.shape) > BLOCK_BYTES:
        yield from _through_file(stack, scratch)
        return
    for first in range(0, layers, count):
        yield from np.asarray(stack[first : min(first + count, layers)])


def _through_file(stack: LazyArray, scratch: Path) -> Iterator[np.ndarray]:
    """Reads some rows of every layer at a time, which suits the chunks, and sorts them by layer on disk."""
    layers, rows, *rest = stack.shape
    row = math.prod(rest)
    with tempfile.TemporaryFile(dir=scratch) as file:
        for block in row_blocks((rows, layers, row)):
            for layer, part in enumerate(stack[:, block]):
                kind = part.dtype
                file.seek(kind.itemsize * row * (layer * rows + block.start))
                file.write(np.ascontiguousarray(part).data)
            del part  # a view, which would keep its whole block while the next is read
        file.seek(0)
        for _ in range(layers):
            yield np.frombuffer(file.read(kind.itemsize * row * rows), kind).reshape(rows, *rest)
