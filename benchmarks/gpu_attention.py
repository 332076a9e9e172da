"""Time the fused attention kernels on one GPU, forward and backward: python benchmarks/gpu_attention.py

Rates count the causal half of seven products. Keep the GPU free of other work.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxgpt.cluster.backend import start_devices
from jaxgpt.cluster.hardware import compute_capability
from jaxgpt.cluster.runtime import compiler_options, configure
from jaxgpt.config import CompilerConfig
from jaxgpt.kernels.attention import CUDNN, FLASH, AttentionKernel
from jaxgpt.kernels.spec import DTYPES, AttentionSpec

# Rows, length, heads, key-value heads, head size and dropout.
SHAPES = [
    (32, 1024, 12, 12, 64, 0.0),
    (32, 1024, 12, 12, 64, 0.1),
    (4, 8192, 12, 12, 64, 0.0),
    (8, 2048, 16, 16, 128, 0.0),
    (1, 8192, 32, 8, 128, 0.0),
    (1, 131072, 4, 1, 128, 0.0),
]
SECONDS = 0.5


def prepare(kernel: AttentionKernel, shape: tuple) -> Callable[[], str]:
    """Compile, and give what times it."""
    rows, length, heads, groups, size, dropout = shape
    spec = AttentionSpec(size, length, "bf16", size**-0.5, dropout=dropout)
    if obstacle := kernel.obstacle(spec, compute_capability(jax.devices()[0])):
        return lambda: f"left out: {obstacle}"

    def both_ways(q: jax.Array, k: jax.Array, v: jax.Array, dy: jax.Array, keys: jax.Array) -> object:
        y, pullback = jax.vjp(lambda q, k, v: kernel(spec, q, k, v, None, keys), q, k, v)
        return y, pullback(dy)

    random = np.random.default_rng(0)
    arrays = [random.standard_normal((rows, length, n, size), np.float32) for n in (heads, groups, groups, heads)]
    keys = random.integers(2**32, size=(rows, heads), dtype=np.uint32)
    inputs = jax.device_put([*(x.astype(DTYPES["bf16"]) for x in arrays), keys])
    compiled = jax.jit(both_ways).lower(*inputs).compile(compiler_options(CompilerConfig(), "gpu"))

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = compiled(*inputs)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls

    def measure() -> str:
        each = seconds(max(int(SECONDS / min(seconds(1), seconds(1))), 2))
        return f"{1e3 * each:.3f} ms, {7 * rows * heads * length**2 * size / each / 1e12:.0f} TFLOP/s"

    return measure


if __name__ == "__main__":
    configure(CompilerConfig())
    start_devices()
    print(f"On {jax.devices()[0].device_kind}, with JAX {jax.__version__}.")
    cases = [(kernel, shape) for shape in SHAPES for kernel in (CUDNN, FLASH)]
    with ThreadPoolExecutor() as pool:
        timers = list(pool.map(lambda case: prepare(*case), cases))
    for (kernel, shape), measure in zip(cases, timers, strict=True):
        print(f"{shape} {kernel.name}: {measure()}", flush=True)
