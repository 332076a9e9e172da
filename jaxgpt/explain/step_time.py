"""Where a compiled step's time goes, as modelled: its kernels, collectives that are not hidden, and idle stages."""

import collections
from dataclasses import dataclass

from jaxgpt.cluster.hardware import Card
from jaxgpt.cluster.profile import Group, HardwareProfile, Links
from jaxgpt.explain.hlo import Module
from jaxgpt.explain.program import Collective, Program
from jaxgpt.explain.roofline import MUON, Kernel, Rates, price_kernels
from jaxgpt.explain.structure import StepStructure, scope_names
from jaxgpt.model.counts import flops_per_token
from jaxgpt.optim import orthogonalize
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.train.step import Trainer

_LINKS = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "all-to-all": "all_to_all",
    "reduce-scatter": "reduce_scatter",
    "collective-permute": "send",
    "collective-broadcast": "send",
}


@dataclass(frozen=True)
class StepTime:
    by_kind: dict[str, float]
    """Seconds, the largest first."""
    unpriced: list[str]
    """What takes time that is in none of them."""
    mfu: float
    kernels: list[Kernel]

    @property
    def seconds(self) -> float:
        return sum(self.by_kind.values())


def model_step_time(
    module: Module, program: Program, trainer: Trainer, card: Card, hardware: HardwareProfile
) -> StepTime:
    config, strategy = trainer.config, trainer.strategy
    structure = StepStructure(trainer)
    kernels = price_kernels(module, structure, Rates.of(card))
    by_kind: dict[str, float] = collections.defaultdict(float)
    for kernel in kernels:
        by_kind[kernel.kind] += kernel.step_seconds
    unpriced = [kernel.unpriced for kernel in kernels if kernel.unpriced]
    if program.collectives:
        links, each_run = Links(hardware), {kernel.name: kernel.seconds for kernel in kernels}
        for each in program.collectives:
            kind = MUON if orthogonalize.SCOPE in scope_names(each.scope) else "collectives, where not hidden"
            by_kind[kind] += _exposed(
                each, structure.slowest_group(each.groups, hardware.devices_per_host), links, each_run
            )
    if strategy.pipeline > 1:
        by_kind["idle pipeline stages"] = _idle_seconds(kernels, strategy)
    if any(kernel.place.in_conditional or any(loop.trips is None for loop in kernel.place.loops) for kernel in kernels):
        unpriced.append("the wait for the host at each branch, and at each trip of a loop whose length the run decides")
    flops = strategy.global_batch_size * config.model.seq_length * flops_per_token(config.model) / strategy.devices
    mfu = flops / sum(by_kind.values()) / card.peak_flops(config.train.precision)
    return StepTime(
        dict(sorted(by_kind.items(), key=lambda item: -item[1])), list(dict.fromkeys(unpriced)), mfu, kernels
    )


def _exposed(collective: Collective, group: Group, links: Links, kernel_seconds: dict[str, float]) -> float:
    """Each matmul's time hides only one collective, so it is used up."""
    seconds = links.seconds(_LINKS[collective.kind], collective.bytes, group)
    behind = 0.0
    for matmul in collective.overlapped:
        used = min(kernel_seconds.get(matmul.name, 0.0), seconds - behind)
        kernel_seconds[matmul.name], behind = kernel_seconds.get(matmul.name, 0.0) - used, behind + used
    return links.exposed(seconds, behind) * (1 if collective.runs is None else collective.runs)


def _idle_seconds(kernels: list[Kernel], strategy: Strategy) -> float:
    """Kernels' times are means over the stages. In lock step, all wait for the longest chunk, and for the head.

    A short last chunk leaves the head room. Stages that run every layer and discard some are idle only for the head.
    """
    layers = sum(kernel.step_seconds for kernel in kernels if kernel.place.is_in_layer(kernel.scope))
    head = sum(kernel.step_seconds for kernel in kernels if "head" in kernel.place.names(kernel.scope))
    counts, table, stages = strategy.stage_layers, strategy.timetable, strategy.pipeline
    if strategy.masks_layers:
        return head * (stages - 1)
    one_layer = layers * stages / sum(counts)  # for all micro-batches
    room = one_layer * table.head_room(counts)
    longest = one_layer * max(counts) * strategy.virtual_stages / (1 - table.idle_share())
    return longest + max(head * stages - room, 0) - layers - head
