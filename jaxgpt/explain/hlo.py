"""The text of an XLA program, as computations of instructions. In a compiled program they stand in running order."""

import functools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*)?\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([a-z][a-z0-9-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_IOTA = re.compile(r"\[([\d,]+)\](?:T\(([\d,]+)\))?")

Groups = tuple[tuple[int, ...], ...]


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * max(int(bits[0]) // 8, 1) if bits else self.size


@dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    result: str
    operands: tuple[str, ...]
    attributes: str

    @functools.cached_property
    def arrays(self) -> list[Array]:
        """The result, with tuples flattened."""
        return [Array(dtype, numbers(shape)) for dtype, shape in _ARRAY.findall(self.result)]

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @property
    def target(self) -> str | None:
        """What a custom call calls."""
        return self.find(r'custom_call_target="([^"]*)"')

    @property
    def scope(self) -> str:
        """JAX's name stack, such as `jit(_step)/while/body/layers_0-11/while`. XLA drops it from what it merges."""
        return self.find(r'op_name="([^"]*)"') or ""

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    def called(self, attribute: str) -> list[str]:
        """The computations that an attribute names."""
        return re.findall(r"[\w.-]+", self.find(rf"\b{attribute}=(\{{[^}}]*\}}|%?[\w.-]+)") or "")


Computation = dict[str, Instruction]


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def parse_module(text: str) -> Module:
    computations: dict[str, Computation] = {}
    current: Computation | None = None
    entry = None
    for line in text.splitlines():
        if current is None:
            if header := _HEADER.match(line):
                current = computations[header[2]] = {}
                entry = header[2] if header[1] else entry
        elif line.startswith("}"):
            current = None
        elif match := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = match.groups("")
            current[name] = Instruction(name, opcode, result, tuple(re.findall(r"%([\w.-]+)", operands)), attributes)
    if entry is None:
        raise ValueError("This text is not an XLA program: it has no entry computation.")
    return Module(computations, entry)


def numbers(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text or "")))


def device_groups(collective: Instruction, devices: int) -> Groups:
    """The devices that talk to each other, in any of XLA's notations. For a permute, each (source, target)."""
    if listed := collective.find(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}"):
        return tuple(numbers(group) for group in listed.split("},"))
    if match := re.search(rf"replica_groups=\[\d+,(\d+)\]<=({_IOTA.pattern})", collective.attributes):
        table = _iota(match[2]).reshape(-1, int(match[1]))
    elif match := re.search(
        r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", collective.attributes
    ):
        table = _along_mesh_axes(*match.groups(""))
    elif collective.find(r"replica_groups=(\{\}|\S+)") in (None, "{}"):
        table = np.arange(devices)[None]
    else:
        raise ValueError(f"The replica groups of {collective.name} are in an unknown notation: {collective.attributes}")
    return tuple(map(tuple, table.tolist()))


def _iota(text: str) -> np.ndarray:
    """`[4,2]T(1,0)` counts through that shape and transposes it. Anything else lists its numbers."""
    if not (match := _IOTA.fullmatch(text)):
        return np.array(numbers(text))
    shape = numbers(match[1])
    return np.arange(math.prod(shape)).reshape(shape).transpose(numbers(match[2]) or range(len(shape))).ravel()


def _along_mesh_axes(mesh: str, device_ids: str, axes: str) -> np.ndarray:
    sizes = {name: int(size) for name, size in re.findall(r"'?([^',=]+)'?=(\d+)", mesh)}
    total = math.prod(sizes.values())
    strides = dict(zip(sizes, total // np.cumprod(list(sizes.values())), strict=True))
    firsts, offsets = np.arange(total), np.zeros(1, int)
    # `'x':(2)4` is the factor of 4 in axis x that comes after a factor of 2.
    for name, before, part in re.findall(r"'?([^',:()]+)'?(?::\((\d+)\)(\d+))?", axes):
        size = int(part or sizes[name])
        stride = strides[name] * sizes[name] // (int(before or 1) * size)
        firsts = firsts[firsts // stride % size == 0]
        offsets = (offsets[:, None] + stride * np.arange(size)).ravel()
    places = firsts[:, None] + offsets
    return _iota(device_ids)[places] if device_ids else places
