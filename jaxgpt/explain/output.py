"""An inspected step, as JSON and as text."""

import collections
import dataclasses
import itertools
import string
from collections.abc import Iterable, Sequence
from typing import Any

from jaxgpt.errors import counted
from jaxgpt.explain.inspection import Inspection, Parameter
from jaxgpt.explain.program import Collective, Operation, Program
from jaxgpt.explain.structure import scope_names
from jaxgpt.model.counts import parameter_count
from jaxgpt.parallel.schedules import CHUNK, IDLE, MICRO_BATCH, Timetable
from jaxgpt.parallel.strategy import Strategy
from jaxgpt.util.text import columns, size_text

FORMAT = 1
_PICTURE_WIDTH = 104
_MEMORY_KINDS = {
    "weights": "master weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "compute_weights": "cast or gathered weights",
    "activations": "activations and workspace",
}


def as_json(step: Inspection) -> dict[str, Any]:
    flops = step.flops
    return {
        "format": FORMAT,
        "target": step.target and str(step.target),
        "device": step.device_kind,
        "devices": step.strategy.devices,
        "layout": str(step.strategy),
        "precision": step.config.train.precision,
        "peak_bytes": step.peak_bytes,
        "saving_bytes": step.saving_bytes,
        "limit_bytes": step.limit_bytes,
        "fits": step.fits,
        "memory_bytes": dataclasses.asdict(step.memory),
        "attention": step.attention.kernel.name,
        "attention_reason": step.attention.reason,
        "fp8": step.config.train.fp8,
        "unrolled": step.unrolling.is_on,
        "unrolled_reason": step.unrolling.reason,
        "modelled_step_seconds": step.time and step.time.seconds,
        "modelled_mfu": step.time and step.time.mfu,
        "modelled_seconds": step.time and step.time.by_kind,
        "unpriced": step.time.unpriced if step.time else [_no_rates(step)],
        "parameter_count": parameter_count(step.config.model),
        "parameters": [
            vars(parameter)
            | {"placement": {axis: str(sbp) for axis, sbp in vars(parameter.placement).items()}}
            | {"group": vars(parameter.group)}
            for parameter in step.parameters
        ],
        "collectives": [
            _fields(collective) | {"overlapped": [matmul.name for matmul in collective.overlapped]}
            for collective in step.program.collectives
        ],
        "ring_overlap": step.program.ring_overlap(),
        "matmuls": [_fields(matmul) for matmul in step.program.matmuls],
        "copies": [_fields(copy) for copy in step.program.copies],
        "flops": {"model": flops.model, "executed": flops.executed, **vars(flops)},
        "pipeline": _pipeline(step.strategy) if step.strategy.pipeline > 1 else None,
        "compile_seconds": round(step.compile_seconds, 2),
    }


def _fields(operation: Operation) -> dict[str, Any]:
    return vars(operation) | {"loops": [vars(loop) for loop in operation.loops]}


def _pipeline(strategy: Strategy) -> dict[str, Any]:
    table = strategy.timetable
    return {
        "schedule": strategy.schedule,
        "ticks": len(table.forward),
        "idle_share": table.idle_share(),
        "ideal_idle_share": table.ideal_idle_share(),
        "chunks_held": table.slots,
        "picture": schedule_picture(table),
    }


def as_text(step: Inspection) -> str:
    """The longest parts come first, so that the verdict is what stays on the screen."""
    where = f"{step.target} ({step.device_kind})" if step.target else f"the devices at hand ({step.device_kind})"
    model, train = step.config.model, step.config.train
    sections = [
        [
            f"{parameter_count(model):,} parameters in {train.precision}{' with fp8 matmuls' * train.fp8}, "
            f"compiled for {where} in {step.compile_seconds:.1f} s",
            f"Layout: {step.strategy}",
        ],
        _parameter_lines(step.parameters),
        _collective_lines(step.program),
        _pipeline_lines(step.strategy),
        _flop_lines(step),
        [f"Attention: {step.attention.kernel.name} ({step.attention.reason})", f"Layers: {step.unrolling}"],
        _time_lines(step),
        _memory_lines(step),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _parameter_lines(parameters: Sequence[Parameter]) -> list[str]:
    parts: dict[str, list[list[str]]] = collections.defaultdict(list)
    for parameter in parameters:
        part, _, name = parameter.name.partition(".")
        placements = map(str, vars(parameter.placement).values())
        shape, share = _shape(parameter.shape), _shape(parameter.device_shape)
        parts[part].append([f"  {name}", shape, *placements, share, str(parameter.group)])
    rows = [["Parameters", "shape", "stage", "data", "tensor", "on a device", "group"]]
    for part, lines in parts.items():
        rows += [[part], *lines]
    return [columns(rows, "<<<<<<<"), "B: every device on that axis has all of it. S(k): split along dimension k."]


def _collective_lines(program: Program) -> list[str]:
    if not (collectives := program.collectives):
        return ["Collectives: none"]
    alike: dict[tuple[str, ...], list[Collective]] = collections.defaultdict(list)
    for each in collectives:
        members = "pairs" if each.kind == "collective-permute" else len(each.groups[0])
        over = f"{each.serves} ({members})", each.link
        alike[each.kind, size_text(each.bytes), each.dtype, *over, _overlap(each), _whereabouts(each)].append(each)
    rows = [["Collectives", "times a step", "size", "type", "over (devices)", "link", "overlaps", "where"]]
    for (kind, *rest), group in alike.items():
        runs = [each.runs for each in group if each.runs is not None]
        rows.append([f"  {kind}", f"{sum(runs):,.10g}" if len(runs) == len(group) else "?", *rest])
    total, hidden = _step_bytes(collectives), _step_bytes(each for each in collectives if each.overlapped)
    summary = [f"{size_text(total)} a step on each device; {hidden / max(total, 1):.0%} of it has compute beside it."]
    if between := _step_bytes(each for each in collectives if each.between_hosts):
        summary.append(f"{size_text(between)} of it is in collectives that cross the network between hosts.")
    if (share := program.ring_overlap()) is not None:
        summary.append(f"{share:.0%} of the bytes that the ring passes on travel beside a call of attention.")
    return [columns(rows, "<>><<<<<"), *summary]


def _step_bytes(collectives: Iterable[Collective]) -> float:
    return sum(each.bytes * (each.runs or 0) for each in collectives)


def _overlap(collective: Collective) -> str:
    if not collective.asynchronous:
        return "synchronous"
    count = len(collective.overlapped)
    return counted(count, "matmul") if count else "no matmul"


def _whereabouts(collective: Collective) -> str:
    loops = [loop.name for loop in collective.loops]
    # A stack's last name is the primitive's.
    scopes = [name for name in scope_names(collective.scope)[:-1] if name not in loops]
    path = " > ".join([*map(str, collective.loops), *scopes[:1]]) or "outside the loops"
    return path + ", conditional" * collective.in_conditional


def _pipeline_lines(strategy: Strategy) -> list[str]:
    if strategy.pipeline == 1:
        return []
    facts = _pipeline(strategy)
    letters = " A letter names the virtual stage." * (strategy.virtual_stages > 1)
    return [
        f"Pipeline: {strategy.schedule}, {facts['ticks']} ticks, {facts['idle_share']:.1%} idle "
        f"(ideal: {facts['ideal_idle_share']:.1%}); a stage holds up to {facts['chunks_held']} chunks of activations",
        *(f"  {line}" for line in facts["picture"]),
        f"Each column is a tick, and shows the micro-batch that runs forward (F) and backward (B).{letters}",
    ]


def schedule_picture(table: Timetable) -> list[str]:
    """Two lines for each stage. A long schedule loses its middle, which only repeats."""
    ticks, stages, _ = table.forward.shape
    chunks = int(table.forward[..., CHUNK].max()) + 1

    def cell(work: Sequence[int]) -> str:
        letter = string.ascii_lowercase[work[CHUNK] % 26] * (chunks > 1)
        return "." if work[MICRO_BATCH] == IDLE else f"{work[MICRO_BATCH]}{letter}"

    width = max(len(cell(work)) for work in table.forward[:, 0])
    room = _PICTURE_WIDTH // (width + 1)
    lines = []
    for stage, (name, passes) in itertools.product(range(stages), {"F": table.forward, "B": table.backward}.items()):
        cells = [cell(work).rjust(width) for work in passes[:, stage]]
        if ticks > room:
            cells[room - room // 3 : -(room // 3)] = ["~"]
        label = f"stage {stage}" if name == "F" else ""
        lines.append(f"{label:<{len(f'stage {stages - 1}')}} {name} {' '.join(cells)}")
    return lines


def _flop_lines(step: Inspection) -> list[str]:
    flops = step.flops
    rows = [["FLOPs of a step", "model", "executed", "ratio"]]
    for name, model, executed in [
        ("dense matmuls", flops.model_dense, flops.executed_dense),
        ("attention", flops.model_attention, flops.executed_attention),
        ("all", flops.model, flops.executed),
    ]:
        found = ["?", "?"] if executed is None else [f"{executed:.3e}", f"{executed / model:.3f}"]
        rows.append([f"  {name}", f"{model:.3e}", *found])
    note = ["Attention's calls are counted as model FLOPs are: over the whole square, less what a window hides."]
    return [columns(rows)] + note * step.attention.kernel.is_fused


def _time_lines(step: Inspection) -> list[str]:
    if (time := step.time) is None:
        return [f"Time is not modelled for {_no_rates(step)}. `jaxgpt bench train` measures it."]
    rows = [["Time of a step, modelled", "ms", "share"]]
    rows += [[f"  {kind}", f"{1e3 * each:,.1f}", f"{each / time.seconds:.1%}"] for kind, each in time.by_kind.items()]
    least, most = ("at least ", "at most ") if time.unpriced else ("", "")
    return [
        columns(rows),
        f"Modelled, not measured: {least}{1e3 * time.seconds:,.1f} ms a step, {most}{time.mfu:.1%} MFU.",
        *(f"Not priced: {what}." for what in time.unpriced),
    ]


def _no_rates(step: Inspection) -> str:
    return f"the kernels of {step.device_kind}, whose rates are unknown"


def _memory_lines(step: Inspection) -> list[str]:
    rows = [["Memory on each device"]]
    rows += [[f"  {_MEMORY_KINDS[kind]}", size_text(size)] for kind, size in vars(step.memory).items()]
    rows.append(["  peak of the step", size_text(step.peak_bytes)])
    rows += [["  peak of a checkpoint's save, modelled", size_text(step.saving_bytes)]] * bool(step.saving_bytes)
    spare = step.limit_bytes - max(step.peak_bytes, step.saving_bytes)
    limit = f"the {size_text(step.limit_bytes)} that a device can use"
    verdict = f"It fits, with {size_text(spare)} to spare of {limit}."
    if not step.fits:
        verdict = (
            f"It does NOT fit: it needs {size_text(-spare)} more than {limit}.\n{_advice(step)}, "
            "or let `jaxgpt plan` search."
        )
    return [columns(rows), verdict]


def _advice(step: Inspection) -> str:
    if step.peak_bytes <= step.limit_bytes:
        return "The step fits, but a save copies layers that are mixed, interleaved or uneven. Avoid those"
    if step.peak_bytes - step.memory.activations < 0.9 * step.limit_bytes:
        if step.strategy.micro_batch_size(step.strategy.layers[0]) == 1:
            return "The state alone fits, but not with one sample. Try a higher parallel.context, or parallel.recompute"
        return "The state alone fits. Try a smaller train.micro_batch_size, or parallel.recompute"
    if any(layer.zero_group for layer in step.strategy.layers):
        return "The state leaves no room. Split it further, with a larger parallel.zero_group or parallel.tensor"
    return "The state leaves no room. Split it with parallel.zero, parallel.tensor or parallel.pipeline"


def _shape(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))
