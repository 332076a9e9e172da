"""Tells a run that has diverged from one that skips a step now and then."""

import math
from collections.abc import Mapping

from jaxgpt.config import Config
from jaxgpt.errors import UserError


class Divergence:
    """Counts the steps in a row whose gradient is not finite for some other reason than too high a loss scale."""

    def __init__(self, config: Config) -> None:
        self._limit = config.train.max_skipped_steps
        dynamic = config.train.precision == "fp16" and config.optimizer.loss_scale is None
        self._least_scale = config.optimizer.min_loss_scale if dynamic else math.inf
        self._first_sample = 0
        self.steps = 0

    def observe(self, metrics: Mapping[str, float], first_sample: int) -> None:
        if not metrics["skipped"] or metrics.get("spike"):
            self.steps = 0
        elif not math.isfinite(metrics["loss"]) or metrics["loss_scale"] <= self._least_scale:
            self._first_sample = self._first_sample if self.steps else first_sample
            self.steps += 1

    @property
    def hopeless(self) -> bool:
        return self.steps >= self._limit

    def error(self, step: int, consumed: int, saved_step: int | None) -> UserError:
        kept = "No checkpoint was saved." if saved_step is None else f"The checkpoint of step {saved_step} is kept."
        return UserError(
            f"The gradient has not been finite for {self.steps} steps in a row, so the run "
            f"stops at step {step}. {kept} If the data is at fault, resume with "
            f"--config.train.skip_samples={self._first_sample}-{consumed}. Otherwise lower optimizer.lr, in a new "
            "workdir whose checkpoint.resume_from is a checkpoint from before the loss rose."
        )
