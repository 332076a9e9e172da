"""Pipeline schedules as tables, in plain NumPy.

All stages run one program in lock step. In each tick a stage may run one chunk of layers forward and then one
backward. Its output moves to the next stage and its gradient to the one before, to be used in the very next tick.
"""

from dataclasses import dataclass

import numpy as np

IDLE = -1
MICRO_BATCH, CHUNK, SLOT = range(3)


@dataclass(frozen=True)
class Timetable:
    forward: np.ndarray
    """[tick, stage, (micro-batch, the stage's virtual chunk, stash slot)], with IDLE for no work."""
    backward: np.ndarray
    slots: int
    """The most chunks of activations that a stage holds at once."""
    waiting_outputs: int
    """How many outputs of the last layer wait for the head. 0 when it runs in the same tick."""

    def duration(self, forward_cost: float = 1.0, backward_cost: float = 2.0) -> float:
        """Each tick lasts as long as its busiest stage."""
        return float(self._work(forward_cost, backward_cost).max(axis=1).sum())

    def idle_share(self, forward_cost: float = 1.0, backward_cost: float = 2.0) -> float:
        busy = self._work(forward_cost, backward_cost).sum(axis=0).mean()
        return float(1 - busy / self.duration(forward_cost, backward_cost))

    def _work(self, forward_cost: float, backward_cost: float) -> np.ndarray:
        forward, backward = (table[..., MICRO_BATCH] != IDLE for table in (self.forward, self.backward))
        return forward_cost * forward + backward_cost * backward


def timetable(schedule: str, stages: int, micro_batches: int, virtual_stages: int = 1) -> Timetable:
    """The table of `gpipe`, `1f1b`, or `forward` for evaluation."""
    micro_batch, chunk, stage = np.indices((micro_batches, virtual_stages, stages))
    depth = stages * virtual_stages
    # Micro-batches enter in groups of `stages`, and a group circles the stages once for each virtual chunk.
    entry = micro_batch // stages * depth + micro_batch % stages
    position = chunk * stages + stage
    forward_tick = entry + position
    first_backward = {"1f1b": depth - 1, "gpipe": forward_tick.max(), "forward": 0}[schedule]
    backward_tick = first_backward + entry + (depth - 1 - position)

    trains = schedule != "forward"
    slot = _stash_slots(forward_tick, backward_tick) if trains else np.zeros_like(stage)
    work = np.stack([micro_batch, chunk, slot], axis=-1)
    ticks = (backward_tick if trains else forward_tick).max() + 1
    forward, backward = np.full((2, ticks, stages, 3), IDLE, np.int32)
    forward[forward_tick, stage] = work
    if trains:
        backward[backward_tick, stage] = work
    return Timetable(forward, backward, int(slot.max()) + 1, micro_batches if first_backward >= depth else 0)


def ideal_idle_share(stages: int, micro_batches: int, virtual_stages: int = 1) -> float:
    """The bubble of Megatron's schedules, which run free of lock step."""
    return (stages - 1) / (micro_batches * virtual_stages + stages - 1)


def _stash_slots(forward_tick: np.ndarray, backward_tick: np.ndarray) -> np.ndarray:
    """Give each forward pass the first slot whose last backward pass is over."""
    slot = np.empty_like(forward_tick)
    for stage in range(slot.shape[-1]):
        starts, ends = forward_tick[..., stage].ravel(), backward_tick[..., stage].ravel()
        busy_until, chosen = np.full(starts.size, -1), np.empty_like(starts)
        for item in np.argsort(starts):
            chosen[item] = np.argmax(busy_until < starts[item])
            busy_until[chosen[item]] = ends[item]
        slot[..., stage] = chosen.reshape(slot.shape[:-1])
    return slot
