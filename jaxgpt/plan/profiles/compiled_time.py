"""How long a program that was compiled for a GPU would run: its own FLOPs and bytes, at a profile's rates."""

from jaxgpt.plan.cost.compute import CUDNN_SHARE
from jaxgpt.plan.hlo import Computation, Instruction, Module, parse_module
from jaxgpt.plan.profiles.hardware import HardwareProfile
from jaxgpt.plan.program import read_program
from jaxgpt.train.step import Trainer


def estimated_seconds(text: str, trainer: Trainer, hardware: HardwareProfile) -> float:
    """Collectives are left out."""
    rate = hardware.matmul[trainer.config.train.precision]
    seconds = 0.0
    for matmul in read_program(text, trainer).matmuls:
        # cuDNN's FLOPs are stated for the whole square, and it skips the half above the diagonal.
        flops = matmul.flops / 2 / CUDNN_SHARE if matmul.kind.startswith("cudnn") else matmul.flops
        seconds += (matmul.runs or 0) * (rate.latency_seconds + flops / rate.flops_per_second)
    module = parse_module(text)
    kernels, moved = _other_kernels(module, module.entry)
    return seconds + kernels * rate.latency_seconds + moved / hardware.memory_bytes_per_second


def _other_kernels(module: Module, name: str) -> tuple[int, int]:
    """How many fusions and copies run, and the bytes that they read and write."""
    computation, kernels, moved = module.computations[name], 0, 0
    for instruction in computation.values():
        if instruction.opcode == "while":
            trips = int(instruction.find(r'"known_trip_count": ?\{"n": ?"(\d+)"') or 1)
            inner_kernels, inner_moved = _other_kernels(module, instruction.called("body")[0])
            kernels, moved = kernels + trips * inner_kernels, moved + trips * inner_moved
        elif instruction.opcode in ("fusion", "copy"):
            touched = _bytes(instruction) + sum(_bytes(computation[operand]) for operand in instruction.operands)
            untouched = sum(_outside_slices(module.computations[fused]) for fused in instruction.called("calls"))
            kernels, moved = kernels + 1, moved + max(touched - untouched, 0)
    return kernels, moved


def _outside_slices(fusion: Computation) -> int:
    """A kernel that takes or replaces one layer of a stack leaves the rest alone."""
    skipped = 0
    for instruction in fusion.values():
        if instruction.opcode == "dynamic-slice":
            skipped += _bytes(fusion[instruction.operands[0]]) - _bytes(instruction)
        elif instruction.opcode == "dynamic-update-slice":
            skipped += _bytes(instruction) - _bytes(fusion[instruction.operands[1]])
    return skipped


def _bytes(instruction: Instruction) -> int:
    return sum(array.bytes for array in instruction.arrays)
