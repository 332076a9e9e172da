"""Where `train.fp8` can be honoured."""

import re

from jaxgpt.config import Config
from jaxgpt.errors import UserError
from jaxgpt.kernels.matmul import LINEAR

_LEAST_CAPABILITY = 8.9


def fp8_format(config: Config) -> str | None:
    return config.train.fp8_format if config.train.fp8 else None


def has_fp8(device_kind: str, capability: float | None) -> bool:
    """A CPU rounds as fp8 does. On an older GPU, XLA would quietly multiply in bf16."""
    return device_kind == "cpu" or (capability or 0) >= _LEAST_CAPABILITY


def require_fp8_hardware(config: Config, device_kind: str, capability: float | None) -> None:
    if config.train.fp8 and not has_fp8(device_kind, capability):
        raise UserError(
            f"train.fp8 needs an NVIDIA GPU with fp8 matmuls (Ada, Hopper or later), and {device_kind} has none. "
            "Turn it off: a checkpoint resumes either way."
        )


def require_fp8_matmuls(program: str) -> None:
    """`program` is XLA's listing of a step for a GPU."""
    scopes = re.findall(r'custom_call_target="__cublas\$(?:lt\$matmul|gemm)".*op_name="([^"]*)"', program)
    left = [scope for scope in scopes if LINEAR in re.split(r"\W", scope)]  # the rest stay in `train.precision`
    if left or "__cublas$lt$matmul$f8" not in program:
        raise UserError(
            f"train.fp8 is on, but XLA left {len(left) or 'all'} of the layers' matmuls out of cuBLASLt's fp8. It "
            "needs CUDA 12 or later, and XLA_FLAGS must not hand matmuls to Triton. Mend that, or turn train.fp8 off."
        )
