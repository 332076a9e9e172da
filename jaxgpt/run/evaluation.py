"""Validation and test during a run: the loss for each token, and the bits for each byte of text."""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import closing

import jax
import numpy as np

from jaxgpt.cluster import processes
from jaxgpt.cluster.watchdog import Watchdog
from jaxgpt.config import Config
from jaxgpt.data import marks
from jaxgpt.data.run_data import RunData
from jaxgpt.data.samples import Samples
from jaxgpt.data.token_bytes import token_bytes
from jaxgpt.run.prefetch import evaluation_batches
from jaxgpt.train.progress import RemainingSteps
from jaxgpt.train.state import TrainState
from jaxgpt.train.step import Trainer


@dataclasses.dataclass
class Evaluator:
    config: Config
    trainer: Trainer
    data: RunData
    remaining: RemainingSteps
    watchdog: Watchdog

    def losses(self, state: TrainState, step: int, should_stop: Callable[[], bool]) -> dict[str, float]:
        """Validate, and at the last step also test. Once `should_stop` holds, the result is worth nothing."""

        def sums(samples: Samples, at: int | None) -> np.ndarray:
            spans, results, size = self.remaining.evaluation_spans(at, len(samples)), [], 0.0
            with closing(evaluation_batches(self.trainer, samples, spans, self.config.data.num_workers)) as batches:
                for span, batch in zip(spans, batches, strict=True):
                    self.watchdog.progress(f"evaluating step {step}")
                    results.append(self.trainer.evaluate(state, batch))
                    size += self._own_bytes(samples, *span)
                    jax.block_until_ready(results[-2:-1])
                    if should_stop():
                        break
            loss, tokens = (sum(map(float, column)) for column in zip(*results, strict=True))
            return np.array([loss, tokens, sum(processes.gather(size).values())])

        valid = {name: sums(samples, step) for name, samples in self.data.valid.items()}
        losses = _means("valid", "", np.sum(list(valid.values()), axis=0)) if valid else {}
        for name, each in valid.items() if len(valid) > 1 else ():
            losses |= _means("valid", f"/{name}", each)
        if step == self.remaining.last_step and self.data.test is not None:
            losses |= _means("test", "", sums(self.data.test, None))
        return losses

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray | None:
        return token_bytes(self.data.tokenizer)

    def _own_bytes(self, samples: Samples, first: int, size: int) -> float:
        """Of the scored tokens in this process's share of a batch. NaN if they are not the tokenizer's."""
        rank, count = processes.share()
        rows, table = samples.read(np.arange(first + rank, first + size, count)), self._token_bytes
        is_scored = marks.scored(rows, self.data.tokenizer.eod if self.config.data.eod_mask_loss else None)
        targets = marks.ids_of(rows[:, 1:])[is_scored]
        return math.nan if table is None or targets.max(initial=0) >= len(table) else float(table[targets].sum())


def _means(split: str, name: str, sums: np.ndarray) -> dict[str, float]:
    loss, tokens, size = sums.tolist()
    per_byte = {f"{split}_bits_per_byte{name}": loss / size / math.log(2)} if size > 0 else {}
    return {f"{split}_loss{name}": loss / tokens if tokens else math.nan} | per_byte
