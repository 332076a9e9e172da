"""Profiles as text."""

from jaxgpt.cluster.profile import HardwareProfile
from jaxgpt.plan.profiles.model import ModelProfile
from jaxgpt.util.text import columns


def as_text(profile: HardwareProfile | ModelProfile) -> str:
    tables = _hardware(profile) if isinstance(profile, HardwareProfile) else [_model(profile)]
    return "\n\n".join([f"From the {profile.source}.", *tables])


def _hardware(profile: HardwareProfile) -> list[str]:
    matmuls = [
        [name, f"{1e6 * matmul.latency_seconds:.1f}", f"{matmul.flops_per_second / 1e12:.4g}"]
        for name, matmul in profile.matmul.items()
    ]
    links = [
        [
            *(link.collective, str(link.devices), "strided" if link.strided else "adjacent", str(link.per_host)),
            *(f"{1e6 * link.latency_seconds:.1f}", f"{link.bytes_per_second / 1e9:.4g}"),
        ]
        for link in sorted(profile.links, key=lambda link: link.collective)
    ]
    return [
        columns([["matmul", "latency us", "TFLOP/s"], *matmuls]),
        *[columns([["collective", "devices", "ranks", "per host", "latency us", "bus GB/s"], *links])] * bool(links),
        f"Memory: {profile.memory_bytes_per_second / 1e9:.4g} GB/s. Slowdown when traffic overlaps compute: "
        f"{profile.overlap_slowdown:.2f}; when all devices compute: {profile.sharing_slowdown:.2f}.",
    ]


def _model(profile: ModelProfile) -> str:
    rows = [
        [
            *(found.part, str(found.tensor), found.recompute, str(found.micro_batch_size)),
            f"{1e3 * (found.seconds or 0):.3f}",
            *(f"{(size or 0) / 2**20:.2f}" for size in (found.kept_bytes, found.working_bytes)),
        ]
        for found in sorted(profile.measurements, key=lambda found: found.part)
    ]
    return columns([["part", "tensor", "recompute", "micro-batch", "ms", "kept MiB", "working MiB"], *rows])
