"""Trees of arrays on disk. This is the only module that knows Orbax, whose API is still moving."""

import functools
import logging
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxgpt.checkpoint.stored_arrays import trim_stored
from jaxgpt.cluster import processes
from jaxgpt.parallel.logical import Padded, held
from jaxgpt.util.paths import FolderAlias
from jaxgpt.util.trees import named_leaves

# A reader fetches whole chunks, so small ones keep a restore under another layout from reading everything everywhere.
_CHUNK_BYTES = 32 * 2**20
# Replicas share the writing of an array only when each gets this much: every slice costs a small compile.
_LEAST_SHARE_BYTES = 4 * 2**20
_PATIENT_SECONDS = 24 * 3600  # ending a wait that is too long is the watchdog's job
# A failed save leaves writes in flight, so its alias must never come to mean another folder.
_BEING_WRITTEN: set[FolderAlias] = set()


class ArrayWriter:
    """Writes named trees in the background. Every process makes the same calls, and writes its own shards."""

    def __init__(self) -> None:
        _quieten_failures()
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        registry.add(None, ocp.args.PyTreeSave, _handler())
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=registry), timeout_secs=_PATIENT_SECONDS
        )

    def start(self, folder: Path, trees: Mapping[str, Any]) -> None:
        """Begin to write each tree to `folder/name`. On return the arrays are on the host, and may be donated."""
        self._trims = {
            f"{folder.name}/{name}": {key: x.shape for key, x in named_leaves(tree).items() if isinstance(x, Padded)}
            for name, tree in trees.items()
        }
        trees = jax.tree.map(held, dict(trees))
        chunked = ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)
        items = {name: ocp.args.PyTreeSave(tree, jax.tree.map(lambda _: chunked, tree)) for name, tree in trees.items()}
        self._parent = FolderAlias(folder.parent)
        _BEING_WRITTEN.add(self._parent)
        self._checkpointer.save(self._parent.path / folder.name, args=ocp.args.Composite(**items))

    def wait(self) -> None:
        """Return once all processes have written, or raise what went wrong. Safe in another thread."""
        self._checkpointer.wait_until_finished()
        if processes.rank() == 0:  # Orbax can't leave padding out as it writes
            for tree, shapes in self._trims.items():
                trim_stored(self._parent.path / tree, shapes)
        _BEING_WRITTEN.discard(self._parent)


def writing_process(file: str) -> int:
    """Which process wrote a file, from its path within the folder."""
    marks = [part.removeprefix("ocdbt.process_") for part in file.split("/")]
    return next((int(mark) for mark in marks[:-1] if mark.isdecimal()), 0)


def read_tree(folder: Path, abstract: Any = None) -> Any:
    """Arrays sharded as `abstract` says, or NumPy arrays without it. Each process reads only its own shards."""
    alias = FolderAlias(folder)
    handler, path = _handler(), epath.Path(alias.path)
    if abstract is None:
        on_host = ocp.RestoreArgs(restore_type=np.ndarray)
        how = jax.tree.map(lambda _: on_host, handler.metadata(path).tree)
        return handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=how))

    def how_to_read(wanted: Any) -> Any:
        """Where it is not strict, Orbax pads with zeros."""
        return ocp.checkpoint_utils.construct_restore_args(held(wanted), strict=not isinstance(wanted, Padded))

    item, how = jax.tree.map(held, abstract), jax.tree.map(how_to_read, abstract)
    arrays = handler.restore(path, args=ocp.args.PyTreeRestore(item=item, restore_args=how))
    return jax.tree.map(
        lambda wanted, x: Padded(x, wanted.shape) if isinstance(wanted, Padded) else x, abstract, arrays
    )


def array_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """The arrays that Orbax finds in a tree, by names such as `layers.mlp.up.weight`."""
    alias = FolderAlias(folder)
    return {name: tuple(x.shape) for name, x in named_leaves(_handler().metadata(epath.Path(alias.path)).tree).items()}


def _handler() -> Any:
    arrays = ocp.type_handlers.ArrayHandler(
        enable_write_sharding_file=False,  # it would tie plain Orbax's restore to the devices that saved
        min_slice_bytes_for_replica_parallel=_LEAST_SHARE_BYTES,
    )
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    return ocp.PyTreeCheckpointHandler(
        use_compression=False,  # trained fp32 values barely compress, and trying takes the cores that feed the devices
        enable_pinned_host_transfer=False,  # XLA caps that pool at 64 GB, and never gives it back
        type_handler_registry=registry,
    )


@functools.cache
def _quieten_failures() -> None:
    """The caller reports a failed save in a line. Orbax would add its traceback, and one for each write in flight."""
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    logging.getLogger("asyncio").addFilter(lambda record: "OCDBT database" not in record.getMessage())
    warnings.filterwarnings("ignore", "coroutine '.*write_fragment' was never awaited", RuntimeWarning)
    report = sys.unraisablehook

    def report_others(fault: Any) -> None:
        if fault.object is not None or str(fault.exc_value) != "Event loop is closed":
            report(fault)

    sys.unraisablehook = report_others
