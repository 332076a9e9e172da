"""The collectives, matmuls and copies of a compiled step, for a GPU or a CPU."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from jaxgpt.plan.hlo import Array, Computation, Groups, Instruction, Module, device_groups, numbers, parse_module
from jaxgpt.plan.landmarks import Landmarks, Place
from jaxgpt.train.step import Trainer

_COLLECTIVES = {
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "collective-permute",
    "collective-broadcast",
}
_MOVES = {"copy", "transpose"}
_VIEWS = {"parameter", "bitcast", "reshape", "tuple"}


@dataclass(frozen=True, kw_only=True)
class Operation(Place):
    name: str
    scope: str
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Matmul(Operation):
    kind: str
    """`dense`, `blockwise` (a product within our own attention), `cudnn_forward` or `cudnn_backward`."""
    flops: int
    """Of one run. cuDNN's are for the whole sequence x sequence square, as model FLOPs are."""


@dataclass(frozen=True, kw_only=True)
class Collective(Operation):
    kind: str
    bytes: int
    """Of the whole array on one device: after an all-gather, before a reduce-scatter."""
    groups: Groups
    axes: tuple[str, ...]
    between_hosts: bool
    asynchronous: bool = False
    overlapped: tuple[Matmul, ...] = ()
    """What is scheduled between its start and its done."""


@dataclass(frozen=True, kw_only=True)
class Copy(Operation):
    """A kernel that only copies or transposes."""

    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class Program:
    """Each list is in running order."""

    collectives: list[Collective]
    matmuls: list[Matmul]
    copies: list[Copy]

    def flops(self, *kinds: str) -> float | None:
        """What the average device executes in a step: in all matmuls, or in those of some kinds."""
        chosen = [matmul for matmul in self.matmuls if matmul.kind in kinds or not kinds]
        if any(matmul.runs is None for matmul in chosen):
            return None
        return sum(matmul.flops * (matmul.runs or 0) for matmul in chosen)


def read_program(text: str, trainer: Trainer, smallest_copy: int = 2**20) -> Program:
    """`text` is `compiled.as_text()` for this trainer's step."""
    module = parse_module(text)
    found = _Reader(module, Landmarks(trainer)).read(module.entry, Place())
    return Program(
        [operation for operation in found if isinstance(operation, Collective)],
        [operation for operation in found if isinstance(operation, Matmul)],
        [operation for operation in found if isinstance(operation, Copy) and operation.bytes >= smallest_copy],
    )


@dataclass(frozen=True)
class _Reader:
    module: Module
    landmarks: Landmarks

    def read(self, name: str, place: Place) -> list[Operation]:
        computation = self.module.computations[name]
        found: list[Operation] = []
        started: dict[str, range] = {}

        def finish(own: range) -> None:
            between = tuple(operation for operation in found[own.stop :] if isinstance(operation, Matmul))
            for index in own:
                if isinstance(operation := found[index], Collective):
                    found[index] = replace(operation, asynchronous=True, overlapped=between)

        for instruction in computation.values():
            if instruction.opcode.endswith("-done"):
                finish(started.pop(instruction.operands[0], range(0)))
                continue
            first = len(found)
            found += self._operations(instruction, computation, place)
            # JAX 0.10 keeps the name "start" on a collective that it has made synchronous.
            if instruction.opcode.endswith("-start") and not instruction.find(r'("is_sync": ?true)'):
                started[instruction.name] = range(first, len(found))
        for own in started.values():  # these end in the next trip of the loop
            finish(own)
        return found

    def _operations(self, instruction: Instruction, computation: Computation, place: Place) -> Iterable[Operation]:
        opcode = instruction.opcode.removesuffix("-start")
        if opcode == "while":
            trips = instruction.find(r'"known_trip_count": ?\{"n": ?"(\d+)"')
            inside = self.landmarks.in_loop(place, instruction.scope, int(trips) if trips else None)
            yield from self.read(instruction.called("body")[0], inside)
        elif opcode == "conditional":
            branches = instruction.called("branch_computations") or [
                instruction.called(f"{value}_computation")[0] for value in ("false", "true")
            ]
            for number, branch in enumerate(branches):
                yield from self.read(branch, self.landmarks.in_branch(place, instruction.scope, is_true=number > 0))
        elif opcode == "copy" or (opcode == "fusion" and self._only_moves(instruction)):
            array = computation[instruction.operands[0]].arrays[0]
            yield Copy(**_common(instruction, array, place), shape=array.shape, bytes=array.bytes)
        elif opcode in ("fusion", "async", "call"):
            inner = self.read((instruction.called("calls") or instruction.called("to_apply"))[0], place)
            # Within a fusion, a copy is only a way to index.
            yield from (operation for operation in inner if opcode != "fusion" or not isinstance(operation, Copy))
        elif opcode in _COLLECTIVES:
            yield self._collective(instruction, _inputs(instruction, computation), place)
        elif opcode in ("dot", "custom-call"):
            yield from _matmuls(instruction, _inputs(instruction, computation), place)

    def _only_moves(self, fusion: Instruction) -> bool:
        opcodes = {inner.opcode for inner in self.module.computations[fusion.called("calls")[0]].values()} - _VIEWS
        return bool(opcodes) and opcodes <= _MOVES

    def _collective(self, instruction: Instruction, inputs: list[Array], place: Place) -> Collective:
        kind, groups = instruction.opcode.removesuffix("-start"), device_groups(instruction, self.landmarks.devices)
        return Collective(
            **_common(instruction, max(inputs, key=lambda array: array.bytes), place),
            kind=kind,
            bytes=sum(array.bytes for array in inputs) * (len(groups[0]) if kind == "all-gather" else 1),
            groups=groups,
            axes=self.landmarks.axes(groups, instruction.scope, place),
            between_hosts=self.landmarks.between_hosts(groups),
        )


def _matmuls(instruction: Instruction, inputs: list[Array], place: Place) -> Iterable[Matmul]:
    target = instruction.find(r'custom_call_target="([^"]*)"') or ""
    if target.startswith("__cudnn$fmha"):
        scores = math.prod(numbers(instruction.find(r'"intermediate_tensor_shape".*?"dimensions": ?\[(.*?)\]')))
        # The backward kernel finds the scores again, and then has four products of its own.
        kind, products = ("cudnn_backward", 5) if target.endswith("Backward") else ("cudnn_forward", 2)
        flops = 2 * products * scores * inputs[0].shape[-1]
    elif target.startswith("__cublas") or not target:
        contracted, batched = (
            numbers(instruction.find(rf'lhs_{role}_dim(?:s=\{{|ensions": ?\[)([^\]}}]*)'))
            for role in ("contracting", "batch")
        )
        kind = "blockwise" if batched or any(loop.name == "attention" for loop in place.loops) else "dense"
        flops = 2 * instruction.arrays[0].size * math.prod(inputs[0].shape[axis] for axis in contracted)
    else:
        return
    yield Matmul(**_common(instruction, inputs[0], place), kind=kind, flops=flops)


def _inputs(instruction: Instruction, computation: Computation) -> list[Array]:
    return [array for name in instruction.operands for array in computation[name].arrays]


def _common(instruction: Instruction, array: Array, place: Place) -> dict[str, Any]:
    return {"name": instruction.name, "scope": instruction.scope, "dtype": array.dtype, **vars(place)}
