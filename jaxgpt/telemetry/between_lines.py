"""What a line of metrics says of all the steps since the line before, so that a spike among them leaves a trace."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxgpt.telemetry.records import Record


@dataclasses.dataclass
class BetweenLines:
    """Its fields are plain JSON: a checkpoint holds them, so that a resumed run writes an unbroken one's lines."""

    finite_losses: int = 0
    loss_sum: float = 0.0
    largest: dict[str, tuple[float | None, int]] = dataclasses.field(default_factory=dict)
    """A value and its step. One that is not finite is None, and counts as larger than any."""

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        if math.isfinite(values["loss"]):
            self.finite_losses += 1
            self.loss_sum += values["loss"]
        for name in ("loss", "grad_norm"):
            value = values[name] if math.isfinite(values[name]) else None
            so_far, _ = self.largest.get(name, (-math.inf, step))
            if so_far is not None and (value is None or value > so_far):
                self.largest[name] = value, step

    def record(self) -> Record:
        record: Record = {"loss_mean": self.loss_sum / self.finite_losses if self.finite_losses else math.nan}
        for name, (value, step) in self.largest.items():
            record |= {f"{name}_max": math.nan if value is None else value, f"{name}_max_step": step}
        return record
