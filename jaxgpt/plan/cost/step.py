"""A whole step, from the costs of its parts.

Once a `GlobalStrategy` is fixed, time and lasting memory are sums over the places of a chunk and over the changes
of strategy between them, and working memory is a maximum. The search relies on that.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxgpt.cluster.profile import Group
from jaxgpt.parallel.schedules import timetable
from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.plan.cost.model import Cost, CostModel
from jaxgpt.plan.cost.share import Share

# A change of strategy ends one compiled loop and starts another. As a share of a layer's time:
_NEW_LOOP = 0.05


class GlobalStrategy(NamedTuple):
    """All of a strategy but what each layer and the vocabulary do."""

    global_batch_size: int
    micro_batches: int
    pipeline: int
    stage_layers: tuple[int, ...]
    schedule: str
    domino: int

    @property
    def rows(self) -> int:
        return self.global_batch_size // self.micro_batches


@dataclass(frozen=True)
class Estimate:
    strategy: Strategy
    seconds: dict[str, float]
    memory: dict[str, int]
    """Bytes on each device, by kind."""

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())


class Step:
    """How often a frame pays each cost. Stages tick in lock step, so all wait for the longest chunk."""

    def __init__(self, parts: CostModel, frame: GlobalStrategy) -> None:
        self.parts, self.frame = parts, frame
        count, stages, depth = frame.micro_batches, frame.pipeline, len(frame.stage_layers)
        self.stage_devices = parts.hardware.devices // stages
        self.places, self.chunks = max(frame.stage_layers), depth // stages
        # Ticks in which some stage runs forward. As many run backward.
        self.turns = (count - 1) // stages * depth + (count - 1) % stages + depth
        self.ticks = self.turns + (self.turns if frame.schedule == "gpipe" else depth) - 1
        self.slots = _stash_slots(frame.schedule, stages, count, self.chunks)
        self.busy_turns = count * sum(frame.stage_layers) / (self.places * stages)
        self.passes = self._waiting(self.turns, self.busy_turns)
        self.quickest_layer = _quickest_layer(parts, self.stage_devices, frame.rows)

    def share(self, strategy: LayerStrategy) -> Share:
        return self.parts.share(strategy, self.stage_devices, self.frame.rows, self.frame.domino, self.frame.pipeline)

    def layer_seconds(self, layer: Cost) -> Any:
        return self.passes * layer.each_micro_batch + self.chunks * layer.each_step

    def layer_bytes(self, layer: Cost) -> Any:
        return self.chunks * layer.held + self.slots * layer.kept

    def ends_seconds(self, ends: Cost) -> Any:
        frame, whole = self.frame, ends.each_micro_batch
        if frame.pipeline == 1:
            return frame.micro_batches * whole + ends.each_step
        # The head runs for free while the other stages work through the layers that the last one lacks.
        spare = (
            (self.places - frame.stage_layers[-1]) * self.quickest_layer * (2 / 3 if frame.schedule == "gpipe" else 1)
        )
        longest = np.maximum(ends.embedding, whole - ends.embedding - spare)
        return frame.micro_batches * self._waiting(longest, whole / frame.pipeline) + ends.each_step

    def run_seconds(self, run_start: Any) -> Any:
        """Idle stages gather and scatter too."""
        return (self.ticks if self.frame.pipeline > 1 else self.turns) * run_start

    @property
    def new_loop_seconds(self) -> float:
        return self.passes * _NEW_LOOP * self.quickest_layer

    @property
    def end_moves(self) -> float:
        """How often the stream moves between the vocabulary's layout and the layers', at each end."""
        return self.frame.micro_batches * self._waiting(1, 1 / self.frame.pipeline)

    def pipeline_buffers(self, first: Share) -> tuple[float, float]:
        """Seconds and bytes of what passes between stages, which is laid out like a chunk's first layer."""
        frame, hardware = self.frame, self.parts.hardware
        if frame.pipeline == 1:
            return 0.0, 0.0
        send = self.parts.traffic.seconds("send", first.residual_bytes, Group(frame.pipeline, self.stage_devices))
        waiting = frame.micro_batches + 1 if frame.schedule == "gpipe" and frame.micro_batches > 1 else 0
        # The output travels during the backward pass. The gradient has nothing to hide behind.
        return self.ticks * send * min(hardware.overlap_slowdown, 2), (2 + waiting) * first.residual_bytes

    def _waiting(self, longest: Any, mean: Any) -> Any:
        """Stages wait for the slowest, but where they share a processor, it gets the time that the others leave.

        A device that works alone is `sharing_slowdown` times faster, and a stage lies between that and no gain, by its
        share of the devices. If it were `stages` times faster, waiting would cost nothing.
        """
        stages, hardware = self.frame.pipeline, self.parts.hardware
        alone = hardware.sharing_slowdown ** math.log(stages, max(hardware.devices, 2))
        lost = max(stages / alone - 1, 0) / max(stages - 1, 1)
        return lost * longest + (1 - lost) * mean


def estimate(parts: CostModel, strategy: Strategy) -> Estimate:
    """The predicted time and memory of any strategy that the trainer runs."""
    step = Step(parts, GlobalStrategy(*(getattr(strategy, name) for name in GlobalStrategy._fields)))
    shares = [step.share(strategy.layers[slot[0]]) for slot in strategy.slots()]
    vocabulary = parts.share(strategy.vocabulary, step.stage_devices, step.frame.rows)
    costs = [parts.layer(share) for share in shares]
    layers, ends = Cost(*np.sum(costs, axis=0)), parts.ends(vocabulary, strategy.pipeline)

    moves = [(step.passes, *pair) for pair in itertools.pairwise(shares)]
    if strategy.pipeline == 1:
        moves += [(step.end_moves, vocabulary, shares[0]), (step.end_moves, shares[-1], vocabulary)]
    else:
        moves += [(2 * step.end_moves, vocabulary, shares[0]), (step.passes, shares[-1], shares[0])]
    switches = [(times, *parts.traffic.switch(a, b)) for times, a, b in moves]
    starts = [cost.run_start for place, cost in enumerate(costs) if place == 0 or shares[place] != shares[place - 1]]
    each_step = step.chunks * layers.reduction + ends.reduction
    send_seconds, send_bytes = step.pipeline_buffers(shares[0])
    seconds = {
        "layers": step.busy_turns * layers.compute,
        "embedding and head": step.ends_seconds(ends) - ends.each_step,
        "tensor traffic": step.busy_turns * layers.tensor_traffic,
        "data traffic": step.busy_turns * layers.data_traffic + step.run_seconds(sum(starts)) + each_step,
        "pipeline": (step.passes - step.busy_turns) * layers.each_micro_batch + send_seconds,
        "strategy changes": sum(times * each for times, each, _ in switches)
        + (len(starts) - 1) * step.new_loop_seconds,
        "optimizer": step.chunks * layers.optimizer + ends.optimizer,
    }
    memory = {
        "state": step.chunks * layers.state + ends.state,
        "weights": step.chunks * layers.weights + ends.weights,
        "gradients": step.chunks * layers.gradients + ends.gradients,
        "activations": step.slots * layers.kept + send_bytes,
        "working": ends.kept + max(ends.working, *(cost.working for cost in costs), *(size for _, _, size in switches)),
    }
    return Estimate(strategy, {k: float(v) for k, v in seconds.items()}, {k: int(v) for k, v in memory.items()})


@functools.cache
def _stash_slots(schedule: str, stages: int, micro_batches: int, chunks: int) -> int:
    if stages == 1:
        return 1
    if schedule == "gpipe":
        return micro_batches * chunks
    if micro_batches > 3 * stages:  # a micro-batch is done before the third group after its own starts
        return _stash_slots(schedule, stages, 3 * stages, chunks)
    return timetable(schedule, stages, micro_batches, chunks).slots


def _quickest_layer(parts: CostModel, stage_devices: int, rows: int) -> float:
    """A floor under any strategy's time for a layer: its compute, perfectly divided over a stage."""
    many = 64  # enough for fixed costs not to count
    return parts.seconds("layer", parts.share(LayerStrategy(), 1, many)) * rows / (many * stage_devices)
