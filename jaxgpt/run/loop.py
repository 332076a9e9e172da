"""The training loop: step, log, save, evaluate, and stop when asked.

The host stays one step ahead of the devices. It launches step n + 1 before it reads step n's metrics, and catches up
only where it needs the state itself: to save, to evaluate, or to stop.
"""

import dataclasses
import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Any, NoReturn

import jax

from jaxgpt.checkpoint.writer import CheckpointWriter
from jaxgpt.cluster import processes
from jaxgpt.cluster.watchdog import Watchdog
from jaxgpt.config import Config
from jaxgpt.data.run_data import RunData
from jaxgpt.errors import UserError
from jaxgpt.run.callbacks import Callbacks
from jaxgpt.run.divergence import Divergence
from jaxgpt.run.evaluation import Evaluator
from jaxgpt.run.prefetch import training_batches
from jaxgpt.run.signals import StopRequests
from jaxgpt.telemetry.metrics import Metrics, from_step
from jaxgpt.telemetry.stopwatch import Stopwatch, Tracer
from jaxgpt.train.batch import Batch
from jaxgpt.train.progress import Progress, RemainingSteps
from jaxgpt.train.state import TrainState
from jaxgpt.train.step import Trainer

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class TrainingLoop:
    config: Config
    trainer: Trainer
    data: RunData
    remaining: RemainingSteps
    progress: Progress
    checkpoints: CheckpointWriter | None
    metrics: Metrics
    stop: StopRequests
    watchdog: Watchdog
    stopwatch: Stopwatch
    tracer: Tracer
    callbacks: Callbacks

    def __post_init__(self) -> None:
        self._divergence = Divergence(self.config)
        self._evaluator = Evaluator(self.config, self.trainer, self.data, self.remaining, self.watchdog)
        self._unread: tuple[tuple[int, int], Future[dict[str, Any]]] | None = None
        self._save_due = False
        self._steps_before, self._seconds_before = self.progress.step, self.stopwatch.training_seconds()

    def seconds_per_step(self) -> float:
        """The mean over this start's steps."""
        return (self.stopwatch.training_seconds() - self._seconds_before) / (self.progress.step - self._steps_before)

    def early_stop(self) -> str | None:
        """After `run`: what ended this start before the end of the run, if anything did."""
        step, train = self.progress.step, self.config.train
        if (reason := self.stop.reason(step)) or step == self.remaining.last_step:
            return reason
        if train.exit_at_iter and step >= train.exit_at_iter:
            return f"train.exit_at_iter={train.exit_at_iter}"
        return f"train.exit_interval={train.exit_interval}"

    def run(self, state: TrainState) -> TrainState:
        """Train to the last step, or until something asks for a stop. The last step is saved."""
        if self.config.checkpoint.save_initial and self.checkpoints and self.checkpoints.newest_step is None:
            self._save(state)
        self._evaluate_if_due(state)  # an earlier start may have ended between this step's save and its evaluation
        with closing(self.tracer):
            state = self._train(state)
        if self.progress.step == self.remaining.last_step and self._divergence.steps > 1:
            self._give_up()
        self._save(state)
        self._evaluate_if_due(state)
        self._finish_saving()
        if self._divergence.steps:
            logger.warning("The gradient was not finite at the last step, so no older checkpoint was deleted.")
        return state

    def _train(self, state: TrainState) -> TrainState:
        steps = range(self.progress.step + 1, self.remaining.stop_step + 1)
        interval = self.config.checkpoint.interval
        self.stopwatch.switch("step")
        with closing(
            training_batches(self.trainer, self.data.train, self.remaining, self.config.data.num_workers)
        ) as batches:
            for step, span in zip(steps, self.remaining, strict=False):
                self.watchdog.progress(f"step {step}")
                if self.tracer.changes_before(step):
                    self._catch_up()
                    self.tracer.toggle()
                batch = self._next_batch(batches, state)
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    state, metrics = self.trainer.step(state, batch)
                reading = self.metrics.read(metrics)
                self._catch_up()
                self._unread = span, reading
                if self.stop.reason(step):
                    break
                self._save_due |= interval > 0 and step % interval == 0
                if self._save_due or self._evaluation_due(step):
                    self._catch_up()
                    # While gradients are not finite the weights are suspect, so the save waits for a good step.
                    if self._save_due and not self._divergence.steps:
                        self._save(state)
                    self._evaluate_if_due(state)
                    if self.stop.reason(step):
                        break
            self._catch_up()
        return state

    def _next_batch(self, batches: Iterator[Batch], state: TrainState) -> Batch:
        try:
            with self.stopwatch.charging("data"):
                return next(batches)
        except (UserError, OSError):
            # Bad data need not cost the steps before it. Other processes would not join this save, though.
            if not processes.joined():
                self._catch_up()
                self._save(state)
            raise

    def _catch_up(self) -> None:
        """Wait for the step whose metrics are unread, if there is one, and account for it."""
        if self._unread is None:
            return
        ((trained, size), reading), self._unread = self._unread, None
        values, progress = reading.result(), self.progress
        progress.step += 1
        progress.trained_samples = trained + size
        progress.consumed_samples = self.remaining.positions(trained + size - 1) + 1
        progress.consumed_tokens += size * self.config.model.seq_length
        progress.skipped_steps += values["skipped"]
        self._divergence.observe(values, self.remaining.positions(trained))
        self.metrics.step(progress, size, values, force=self._divergence.hopeless)
        self.callbacks.call("on_step", progress.step, from_step(values))
        if self.checkpoints:
            self.checkpoints.check()
        if self._divergence.hopeless:
            self._give_up()

    def _give_up(self) -> NoReturn:
        self._finish_saving()
        saved_step = self.checkpoints.newest_step if self.checkpoints else None
        raise self._divergence.error(self.progress.step, self.progress.consumed_samples, saved_step)

    def _save(self, state: TrainState) -> None:
        self._save_due = False
        if self.checkpoints is None or self.checkpoints.newest_step == self.progress.step:
            return
        self._finish_saving()
        self.watchdog.progress(f"saving step {self.progress.step}")
        with self.stopwatch.charging("checkpoint"):
            lines = self.metrics.sync()
            self.progress.seconds = self.stopwatch.seconds()
            exported = self.trainer.export_state(state, padded=True)
            reached = {"progress": dataclasses.asdict(self.progress), **lines}
            self.checkpoints.save(exported, reached, prune=not self._divergence.steps)

    def _finish_saving(self) -> None:
        if self.checkpoints is not None:
            self.watchdog.progress(f"waiting for the checkpoint of step {self.checkpoints.newest_step}")
            with self.stopwatch.charging("checkpoint"):
                self.checkpoints.wait()

    def _evaluation_due(self, step: int) -> bool:
        train = self.config.train
        due = step == self.remaining.last_step or (step > 0 and step % train.eval_interval == 0)
        return due and train.eval_iters > 0 and self.metrics.last_evaluation.get("step") != step

    def _evaluate_if_due(self, state: TrainState) -> None:
        """Validate, and at the last step also test. A stop request cuts it short, and the next start does it whole."""
        step = self.progress.step
        if not self._evaluation_due(step) or self.stop.reason(step):
            return
        with self.stopwatch.charging("evaluation"):
            losses = self._evaluator.losses(state, step, lambda: bool(self.stop.reason(step)))
        if losses and not self.stop.reason(step):
            self.metrics.evaluation(step, losses)
            self.callbacks.call("on_evaluation", step, losses)
