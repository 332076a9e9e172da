"""The user's callbacks, and what they see of a run."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from jaxgpt.cluster import processes
from jaxgpt.config import Config
from jaxgpt.config.extensions import registered
from jaxgpt.config.schema import flatten
from jaxgpt.run.signals import StopRequests

HOOKS = {"on_step": "self, run, metrics", "on_evaluation": "self, run, losses", "on_end": "self, run"}


class Run:
    """A training run, as a callback sees it."""

    def __init__(self, config: Config, workdir: Path | None, stop: StopRequests) -> None:
        self.step, self.workdir, self.process, self._stop = 0, workdir, processes.rank(), stop
        self.settings: Mapping[str, Any] = MappingProxyType(flatten(config.to_dict()))

    def stop(self, reason: str) -> None:
        """Save and stop, on every process, once the step that is under way is over."""
        self._stop.request(str(reason))


class Callbacks:
    """One that raises costs no step: the run saves and stops, and `raise_failure` then passes the error on."""

    def __init__(self, config: Config, workdir: Path | None, stop: StopRequests) -> None:
        self._run = Run(config, workdir, stop)
        self._failure: Exception | None = None
        names = config.train.callbacks.split(",") if config.train.callbacks else []
        self._callbacks = [(name, registered("train.callbacks", name).bind(config)()) for name in names]

    def call(self, hook: str, step: int, *values: Mapping[str, Any]) -> None:
        self._run.step = step
        for name, callback in self._callbacks:
            if hasattr(callback, hook) and self._failure is None:
                try:
                    getattr(callback, hook)(self._run, *map(dict, values))
                except Exception as error:
                    self._failure = error
                    self._run.stop(f"an error in the callback {name}")

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure
