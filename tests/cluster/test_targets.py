"""XLA's GPU compiler takes our descriptions of the targets."""

import jax
import jax.numpy as jnp
import pytest

from jaxgpt.cluster.hardware import compute_capability
from jaxgpt.cluster.targets import Target
from jaxgpt.explain.compiling import WITHOUT_DRIVER

pytestmark = pytest.mark.h100


@pytest.mark.parametrize(("name", "capability"), [("h100", 9), ("b200", 10)])
def test_an_fp8_matmul_stays_fp8(name, capability):
    (device,) = Target.parse(name).devices()
    assert compute_capability(device) == capability
    x = jax.ShapeDtypeStruct((256, 256), jnp.float8_e4m3fn, sharding=jax.sharding.make_single_device_sharding(device))
    lowered = jax.jit(lambda a, b: a.astype(jnp.bfloat16) @ b.astype(jnp.bfloat16)).lower(x, x)
    assert "__cublas$lt$matmul$f8" in lowered.compile(WITHOUT_DRIVER | {"xla_gpu_enable_triton_gemm": False}).as_text()
