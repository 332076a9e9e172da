"""One way to name a model: a workdir, a checkpoint in it, a Hugging Face folder or a hub name."""

import os
from typing import Any

import jax

from jaxgpt.checkpoint_files import SavedCheckpoint, find_checkpoint, read_weights
from jaxgpt.compat.huggingface.read import HuggingFaceModel
from jaxgpt.compat.stored_model import StoredModel
from jaxgpt.config import CompilerConfig
from jaxgpt.lazy_arrays import LazyArray
from jaxgpt.model.parts import Gpt
from jaxgpt.runtime import configure
from jaxgpt.stored_arrays import open_stored


def open_to_run(name: str | os.PathLike[str]) -> StoredModel:
    """For inference, which has no config of its own to set up JAX from."""
    configure(CompilerConfig())
    return open_model(name)


def open_model(name: str | os.PathLike[str]) -> StoredModel:
    """Reads the settings and checks them. Weights are read when they are asked for."""
    name = os.fspath(name)
    saved = find_checkpoint(name) if name else None
    return _Checkpoint(saved) if saved else HuggingFaceModel(name)


class _Checkpoint(StoredModel):
    def __init__(self, saved: SavedCheckpoint) -> None:
        saved.verify("tokenizer/")
        super().__init__(str(saved.path), saved.model, str(saved.tokenizer_folder))
        self._saved, self._load_tokenizer = saved, saved.reading()(self._load_tokenizer)

    def weights(self, abstract: Any = None) -> Any:
        return read_weights(self._saved, abstract)

    def lazy_weights(self) -> Any:
        def lazy(path: Any, _: Any) -> LazyArray:
            stored = open_stored(folder, jax.tree_util.keystr(path, simple=True, separator="."))
            return LazyArray(stored.shape, self._saved.reading()(stored.read))

        self._saved.verify("params/")
        with self._saved.reading():
            folder = self._saved.tree("params")
            return jax.tree.map_with_path(lazy, Gpt(self.config).logical_shapes())
