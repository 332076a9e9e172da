"""Where the wall-clock time goes, and profiler traces of chosen steps."""

import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax

from jaxgpt.cluster import processes
from jaxgpt.errors import UserError
from jaxgpt.util.paths import FolderAlias

logger = logging.getLogger(__name__)

ACTIVITIES = ("startup", "compile", "data", "step", "evaluation", "checkpoint")


class Stopwatch:
    """Charges every second to one activity, so that the parts add up to the whole."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._activity, self._since = "startup", time.perf_counter()
        self._lock = threading.Lock()

    def switch(self, activity: str | None) -> None:
        with self._lock:
            now = time.perf_counter()
            self._seconds[self._activity] += now - self._since
            self._activity, self._since = activity or self._activity, now

    @contextmanager
    def charging(self, activity: str) -> Iterator[None]:
        earlier = self._activity
        self.switch(activity)
        try:
            with jax.profiler.TraceAnnotation(activity):
                yield
        finally:
            self.switch(earlier)

    def add(self, seconds: Mapping[str, float]) -> None:
        """Count the time of the run's earlier starts."""
        for activity in ACTIVITIES:
            self._seconds[activity] += seconds.get(activity, 0.0)

    def seconds(self) -> dict[str, float]:
        self.switch(None)
        return dict(self._seconds)

    def training_seconds(self) -> float:
        """A clock that stands still during saves and evaluations. Any thread may read it."""
        seconds = self.seconds()
        return seconds["data"] + seconds["step"]

    def __str__(self) -> str:
        seconds = self.seconds()
        total = sum(seconds.values())
        return ", ".join(f"{name} {spent:.1f} s ({spent / total:.1%})" for name, spent in seconds.items())


class Tracer:
    """Writes process 0's profiler trace of `log.profile_steps` where TensorBoard finds it."""

    def __init__(self, steps: str | None, folder: Path | None, upcoming: range) -> None:
        self._folder, self._running = folder, False
        asked = _step_range(steps)
        self._steps = range(max(asked.start, upcoming.start), min(asked.stop, upcoming.stop))
        if asked and not self._steps:
            logger.warning("log.profile_steps=%s names no step that is still to run, so there is no trace.", steps)
        elif asked and folder is None:
            logger.warning("log.profile_steps needs a workdir or log.tensorboard_dir, so there is no trace.")
            self._steps = range(0)

    def changes_before(self, step: int) -> bool:
        """Whether the trace starts or ends between this step and the one before."""
        return processes.rank() == 0 and (step in self._steps) != self._running

    def toggle(self) -> None:
        self._running = not self._running
        assert self._folder is not None
        if self._running:
            self._alias = FolderAlias(self._folder)
            jax.profiler.start_trace(self._alias.path)
            return
        try:
            jax.profiler.stop_trace()
        except jax.errors.JaxRuntimeError as error:  # a trace is not worth the run
            logger.warning("The profiler's trace could not be written under %s: %s", self._folder, error)
        else:
            logger.info("Wrote a profiler trace under %s.", self._folder / "plugins" / "profile")

    def close(self) -> None:
        if self._running:
            self.toggle()


def _step_range(text: str | None) -> range:
    if text is None:
        return range(0)
    match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise UserError(f'log.profile_steps={text!r} must be a step or a range such as "10-12". Steps count from 1.')
    return range(int(match[1]), int(match[2] or match[1]) + 1)
