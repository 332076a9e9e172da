"""Which strategies the search may propose."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxgpt.config import Config, ModelConfig
from jaxgpt.errors import UserError, divisors
from jaxgpt.model.counts import head_flops_per_token, layer_flops_per_token, tensor_degrees
from jaxgpt.model.gpt import Gpt
from jaxgpt.model.recompute import KEPT
from jaxgpt.parallel.schedules import SCHEDULES
from jaxgpt.parallel.strategy import LayerStrategy, domino_pieces, even_stage_layers
from jaxgpt.plan.cost.step import GlobalStrategy

logger = logging.getLogger(__name__)

_ANY = range(1, 2**20)


@dataclass(frozen=True)
class Space:
    """The values that each choice may take."""

    batches: Sequence[int]
    micro_batches: Sequence[int] = _ANY
    micro_batch_size: Sequence[int] = _ANY
    data: Sequence[int] = _ANY
    tensor: Sequence[int] = _ANY
    strided: Sequence[bool] = (False, True)
    sequence: Sequence[bool] = (False, True)
    zero: Sequence[int] = (0, 1, 2, 3)
    recompute: Sequence[str] = tuple(KEPT)
    vocab_tensor: Sequence[int] = _ANY
    vocab_strided: Sequence[bool] = (False, True)
    vocab_zero: Sequence[int] = (0, 1, 2, 3)
    pipeline: Sequence[int] = _ANY
    virtual_stages: Sequence[int] = (1, 2, 3, 4)
    schedule: Sequence[str] = tuple(SCHEDULES)
    domino: Sequence[int] = (1, 2)
    uneven: Sequence[bool] = (False, True)
    """Whether chunks differ in length."""
    stage_layers: tuple[int, ...] | None = None
    most_runs: int = 3
    """Of layers with one strategy, in a chunk. Each run is compiled apart."""

    def only(self, **allowed: Sequence) -> "Space":
        """Keep, of each named choice, the values that are also among these."""
        narrowed = {}
        for name, values in allowed.items():
            fewer, more = sorted((getattr(self, name), values), key=len)
            narrowed[name] = fewer if more == _ANY else [value for value in fewer if value in more]
        return dataclasses.replace(self, **narrowed)  # type: ignore[arg-type]

    def saved_in_place(self) -> "Space":
        """The strategies that store layers as a checkpoint does."""
        return dataclasses.replace(self.only(virtual_stages=[1], uneven=[False]), most_runs=1)

    def outlines(self, model: ModelConfig, devices: int) -> Iterator[GlobalStrategy]:
        for stages in (stages for stages in divisors(devices) if stages in self.pipeline):
            schedules = self.schedule if stages > 1 else self.schedule[:1]
            divisions = [each for each in self._divisions(model, stages) if (len(set(each)) > 1) in self.uneven]
            choices = list(itertools.product(divisions, schedules, self.domino))
            for batch in self.batches:
                for count in (count for count in divisors(batch) if count in self.micro_batches):
                    yield from (GlobalStrategy(batch, count, stages, *choice) for choice in choices)

    def layers(self, model: ModelConfig, stage_devices: int, rows: int, domino: int) -> list[LayerStrategy]:
        """What a layer can do with a micro-batch of `rows`."""
        degrees = [
            tensor
            for tensor in tensor_degrees(model, stage_devices)
            if tensor in self.tensor
            and stage_devices // tensor in self.data
            and rows % (stage_devices // tensor * domino_pieces(domino, tensor)) == 0
            and rows * tensor // stage_devices in self.micro_batch_size
        ]
        return self._combine(model, stage_devices, degrees, self.strided, self.zero, self.recompute)

    def vocabularies(self, model: ModelConfig, stage_devices: int, rows: int) -> list[LayerStrategy]:
        degrees = [t for t in divisors(stage_devices) if t in self.vocab_tensor and rows % (stage_devices // t) == 0]
        return self._combine(model, stage_devices, degrees, self.vocab_strided, self.vocab_zero, ["none"])

    def _combine(
        self,
        model: ModelConfig,
        stage_devices: int,
        degrees: Sequence[int],
        strided: Sequence[bool],
        zero: Sequence[int],
        recompute: Sequence[str],
    ) -> list[LayerStrategy]:
        found = []
        for tensor in degrees:
            # With one replica, strides and ZeRO stages all run alike.
            apart = slice(1 if tensor == stage_devices else None)
            sequence = [split for split in self.sequence if not split or model.seq_length % tensor == 0]
            choices = itertools.product(strided[apart], sequence, zero[apart], recompute)
            found += [LayerStrategy(tensor, *choice) for choice in choices]
        return list(dict.fromkeys(found))

    def _divisions(self, model: ModelConfig, stages: int) -> Iterator[tuple[int, ...]]:
        """All chunks cost as much as the longest. So for each length, the last, which has the head, gets the least."""
        period = len(Gpt(model).pattern)
        periods, head = (
            -(-model.num_layers // period),
            head_flops_per_token(model) / max(period * layer_flops_per_token(model), 1),
        )
        for chunks in (stages * each for each in self.virtual_stages if stages > 1 or each == 1):
            if (given := self.stage_layers) is not None:
                yield from [given] * (len(given) == chunks and not any(count % period for count in given[:-1]))
            elif chunks == 1:
                yield (model.num_layers,)
            elif chunks <= periods:
                for longest in range(-(-periods // chunks), periods):
                    last = max(periods - longest * (chunks - 1), 1)
                    before = (periods - last) * period
                    yield (*even_stage_layers(before, chunks - 1, period), model.num_layers - before)
                    if last == 1 or longest - last > 2 * head + 1:
                        break


def space_of(config: Config) -> Space:
    """Everything, at the config's batch. A layout key that was set over the preset stays as it was set."""
    flags = {key: config.stated[key] for key in config.chosen if config.stated.get(key) is not None}
    if "parallel.recompute_layers" in flags:
        logger.warning("parallel.recompute_layers has no effect: the planner chooses which layers to recompute.")
    names = {field.name: f"parallel.{field.name}" for field in dataclasses.fields(Space)}
    names |= {"micro_batches": "train.accumulation_steps", "micro_batch_size": "train.micro_batch_size"}
    names |= {"vocab_strided": "parallel.strided"}
    fixed: dict[str, Any] = {name: (flags[key],) for name, key in names.items() if key in flags}
    layout = {*names.values(), "parallel.vocab_zero3", "parallel.recompute_layers"}
    if replaced := sorted({key for key in layout if config.stated.get(key) is not None} - set(flags)):
        logger.info("The plan replaces the preset's %s. Set one yourself to keep it.", ", ".join(replaced))
    if "parallel.vocab_zero3" in flags:
        fixed["vocab_zero"] = (3,) if flags["parallel.vocab_zero3"] else (0, 1, 2)
    if "stage_layers" in fixed:
        counts = flags["parallel.stage_layers"].replace(",", " ").split()
        fixed["stage_layers"] = tuple(int(count) if count.isdecimal() else 0 for count in counts)
        if sum(fixed["stage_layers"]) != config.model.num_layers or 0 in fixed["stage_layers"]:
            raise UserError(
                f"parallel.stage_layers={flags['parallel.stage_layers']!r} must be whole numbers that add up to "
                f"model.num_layers={config.model.num_layers}. Correct it, or leave it to the planner."
            )
    return Space(batches=(config.train.global_batch_size,), **fixed)
