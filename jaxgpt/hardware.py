"""Data-sheet figures of the GPUs that we know."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Gpu:
    """The SXM part. FLOP/s are dense, with no sparsity."""

    kind: str
    capability: float
    cores: int
    clock_ghz: float
    memory_bytes: int
    memory_bytes_per_second: float
    half_flops: float
    """bf16 and fp16. TF32 runs at half of this."""


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8.0, 108, 1.41, 85_051_572_224, 2.039e12, 312e12),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9.0, 132, 1.98, 84_942_979_072, 3.352e12, 989.4e12),
    "h200": Gpu("NVIDIA H200", 9.0, 132, 1.98, 150_121_021_440, 4.8e12, 989.4e12),
}

# Parts of the same name with another peak.
_OTHER_PARTS = {"H100 PCIE": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12}


def peak_flops(device_kind: str, precision: str) -> float | None:
    peaks = _OTHER_PARTS | {name.upper(): gpu.half_flops for name, gpu in GPUS.items()}
    peak = next((peak for name, peak in peaks.items() if name in device_kind.upper()), None)
    return peak and peak / (2 if precision == "fp32" else 1)


def compute_capability(device: Any) -> float | None:
    """Of a JAX device, real or only compiled for. None unless it is an NVIDIA GPU."""
    if device.platform not in ("gpu", "cuda") or "NVIDIA" not in device.device_kind.upper():
        return None
    if reported := getattr(device, "compute_capability", None):
        return float(reported)
    return next(gpu.capability for gpu in GPUS.values() if gpu.kind == device.device_kind)
