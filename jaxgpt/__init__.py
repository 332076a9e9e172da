"""GPT pre-training in JAX, with the same numbers under every parallel layout."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxgpt.config import default_config
from jaxgpt.errors import UserError
from jaxgpt.version import __version__

if TYPE_CHECKING:
    from jaxgpt.api import Model, Score, load_model, train_model

__all__ = ["Model", "Score", "UserError", "__version__", "default_config", "load_model", "train_model"]


def __getattr__(name: str) -> Any:
    """The API needs JAX, which takes seconds to import, so it is loaded when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxgpt' has no attribute {name!r}")
    return getattr(importlib.import_module("jaxgpt.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
