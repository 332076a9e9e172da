"""Single arrays of a tree that Orbax wrote, opened by TensorStore. Orbax itself handles only whole arrays."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jaxgpt.util.lazy_arrays import LazyArray
from jaxgpt.util.paths import FolderAlias
from jaxgpt.util.progress import keep_alive

_CHUNKS_AT_ONCE = 8


def open_stored(folder: Path | FolderAlias, name: str) -> LazyArray:
    """Arrays that are opened through one alias share its file descriptor."""
    alias = folder if isinstance(folder, FolderAlias) else FolderAlias(folder)
    store = _open(alias, name)

    def read(index: tuple[slice, ...], _kept_open: FolderAlias = alias) -> np.ndarray:
        return store[index].read().result()

    return LazyArray(store.shape, read)


def read_through(folder: Path, shapes: dict[str, tuple[int, ...]], share: tuple[int, int]) -> None:
    """Read the named arrays a few chunks at a time, or raise. With `share` (i, n), every n-th chunk from the i-th."""
    alias, chunks = FolderAlias(folder), []
    for name, shape in shapes.items():
        store = _open(alias, name)
        if store.shape != shape:
            raise ValueError(f"{name} has the shape {store.shape}, and should have {shape}")
        cuts = [
            [slice(first, min(first + step, size)) for first in range(0, size, step)]
            for size, step in zip(shape, store.chunk_layout.read_chunk.shape or (), strict=True)
        ]
        chunks += [(store, index) for index in itertools.product(*cuts)]
    own = chunks[share[0] :: share[1]]
    for first in range(0, len(own), _CHUNKS_AT_ONCE):
        for reading in [store[index].read() for store, index in own[first : first + _CHUNKS_AT_ONCE]]:
            reading.result()
        keep_alive()


def trim_stored(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """Cut the named arrays down to these shapes. Only their descriptions are rewritten."""
    alias = FolderAlias(folder)
    for name, shape in shapes.items():
        _open(alias, name, write=True).resize(exclusive_max=shape, resize_metadata_only=True, shrink_only=True).result()


def join_stores(folder: Path) -> None:
    """Write the index over what each process wrote, which Orbax leaves out if it takes the path for a pattern."""
    alias, transaction = FolderAlias(folder), tensorstore.Transaction(atomic=True)
    open_store = functools.partial(tensorstore.KvStore.open, context=tensorstore.Context())
    whole = open_store(_files(alias.path)).result()
    for part in alias.path.glob("ocdbt.process_*"):
        open_store(_files(part)).result().experimental_copy_range_to(whole.with_transaction(transaction)).result()
    transaction.commit_sync()


def _open(folder: FolderAlias, name: str, write: bool = False) -> Any:
    spec = {"driver": "zarr", "kvstore": {**_files(folder.path), "path": name}, "fill_missing_data_reads": False}
    return tensorstore.open(spec, read=True, write=write).result()


def _files(folder: Path) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
