"""One way to name a model: a workdir, a checkpoint in it, a Hugging Face folder or a hub name."""

import os

from jaxgpt.checkpoint.format import find_checkpoint
from jaxgpt.checkpoint.stored_model import CheckpointModel, StoredModel
from jaxgpt.cluster.runtime import configure
from jaxgpt.compat.huggingface.read import HuggingFaceModel
from jaxgpt.config import CompilerConfig


def open_to_run(name: str | os.PathLike[str]) -> StoredModel:
    """For inference, which has no config of its own to set up JAX from."""
    configure(CompilerConfig())
    return open_model(name)


def open_model(name: str | os.PathLike[str]) -> StoredModel:
    """Reads the settings and checks them. Weights are read when they are asked for."""
    name = os.fspath(name)
    saved = find_checkpoint(name) if name else None
    return CheckpointModel(saved) if saved else HuggingFaceModel(name)
