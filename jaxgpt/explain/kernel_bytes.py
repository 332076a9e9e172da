"""The bytes that one kernel of a compiled program reads and writes."""

import collections
import functools

from jaxgpt.explain.hlo import Computation, Instruction

_VIEWS = {"bitcast", "reshape"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}


def fusion_bytes(body: Computation) -> float:
    """A slice reads only what it takes, and an update in place touches only what it writes."""
    users: dict[str, list[Instruction]] = collections.defaultdict(list)
    for instruction in body.values():
        for name in set(instruction.operands):
            users[name].append(instruction)

    def read_by(user: Instruction, value: Instruction) -> float:
        is_source = user.operands[0] == value.name
        if user.opcode in _VIEWS:
            return read(user.name)
        if user.opcode in ("convert", "select") and user.arrays[0].size == value.arrays[0].size:
            return read(user.name) * value.bytes / max(user.bytes, 1)
        if is_source and user.opcode in _SLICES:
            return user.bytes
        if is_source and user.opcode in _UPDATE_OPERAND:
            return written(user) if user.opcode == "scatter" else 0
        return value.bytes

    @functools.cache
    def read(name: str) -> float:
        value = body[name]
        return min(sum(read_by(user, value) for user in users[name]), value.bytes) if users[name] else value.bytes

    def written(value: Instruction) -> float:
        if value.opcode == "tuple" or value.opcode in _VIEWS:
            return sum(written(body[name]) for name in value.operands)
        if value.opcode in _UPDATE_OPERAND:
            return body[value.operands[_UPDATE_OPERAND[value.opcode]]].bytes
        return value.bytes

    parameters = [name for name, instruction in body.items() if instruction.opcode == "parameter" and users[name]]
    return sum(map(read, parameters)) + written(next(reversed(body.values())))
