"""The public API for blocks, optimizers, losses and callbacks of your own. docs/python-api.md describes it."""

import inspect
from collections.abc import Callable
from typing import Any

from flax import nnx

import jaxgpt.model.gpt
import jaxgpt.optim.optimizers  # noqa: F401  (ours take their names first)
from jaxgpt.config import ModelConfig
from jaxgpt.config.extensions import Factory, register
from jaxgpt.errors import UserError
from jaxgpt.model.context import Context
from jaxgpt.model.definition import build
from jaxgpt.model.layers import ColumnLinear, Norm, RowLinear, parameter
from jaxgpt.parallel.sbp import B, P, S
from jaxgpt.run.callbacks import HOOKS, Run

__all__ = ["B", "ColumnLinear", "Context", "ModelConfig", "Norm", "P", "RowLinear", "Run", "S", "parameter"]
__all__ += ["build_attention", "build_mlp", "register_attention", "register_block", "register_mlp"]
__all__ += ["register_callback", "register_loss", "register_optimizer"]


def register_block(name: str, *, per_token: bool = False) -> Callable[[Factory], Factory]:
    """For `model.block`. With `per_token`, it declares that positions meet only in `context.attend`."""
    return _register_module("block", name, per_token)


def register_attention(name: str, *, per_token: bool = False) -> Callable[[Factory], Factory]:
    """For `model.attention`."""
    return _register_module("attention", name, per_token)


def register_mlp(name: str, *, per_token: bool = False) -> Callable[[Factory], Factory]:
    """For `model.mlp`."""
    return _register_module("mlp", name, per_token)


def register_optimizer(name: str, *, elementwise: bool = False) -> Callable[[Factory], Factory]:
    """For `optimizer.name`. With `elementwise`, it declares that no value's update depends on another value."""
    return register("optimizer", name, elementwise=elementwise)


def register_loss(name: str) -> Callable[[Factory], Factory]:
    """For `train.loss`."""
    return register("loss", name)


def register_callback(name: str) -> Callable[[Factory], Factory]:
    """For `train.callbacks`."""

    def is_callback(given: Any) -> bool:
        hooks = {method for method in dir(given) if method.startswith("on_")}
        return inspect.isclass(given) and bool(hooks) and hooks <= set(HOOKS)

    return _checking(register("callback", name), is_callback, f"a class whose hooks are among {', '.join(HOOKS)}")


def build_attention(config: ModelConfig, rngs: nnx.Rngs) -> Any:
    """The module that `model.attention` names."""
    return build("attention", config, rngs)


def build_mlp(config: ModelConfig, rngs: nnx.Rngs) -> Any:
    """The module that `model.mlp` names."""
    return build("mlp", config, rngs)


def _register_module(kind: str, name: str, per_token: bool) -> Callable[[Factory], Factory]:
    add = register(kind, name, per_token=per_token)
    return _checking(
        add, lambda given: inspect.isclass(given) and issubclass(given, nnx.Module), "a subclass of nnx.Module"
    )


def _checking(
    add: Callable[[Factory], Factory], fits: Callable[[Any], bool], wanted: str
) -> Callable[[Factory], Factory]:
    def check_and_add(factory: Factory) -> Factory:
        if not fits(factory):
            raise UserError(f"{getattr(factory, '__name__', factory)} can't be registered: it must be {wanted}.")
        return add(factory)

    return check_and_add
