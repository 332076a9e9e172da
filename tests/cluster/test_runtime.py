import jax
import pytest

from jaxgpt.cluster.runtime import compiler_options
from jaxgpt.config import CompilerConfig


@pytest.mark.smoke
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_this_jax_knows_every_compiler_option(platform):
    lowered = jax.jit(lambda x: x + 1).lower(1.0)
    assert lowered.compile(compiler_options(CompilerConfig(deterministic=True), platform))(1.0) == 2
    with pytest.raises(Exception, match="No such compile option"):
        lowered.compile({"xla_gpu_no_such_option": True})


def test_the_users_xla_flags_win(monkeypatch):
    assert compiler_options(CompilerConfig(), "gpu")["xla_gpu_enable_triton_gemm"] is False
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    options = compiler_options(CompilerConfig(), "gpu")
    assert "xla_gpu_enable_triton_gemm" not in options and options["xla_gpu_enable_latency_hiding_scheduler"]


def test_the_scheduler_may_use_the_memory_that_jax_takes(monkeypatch):
    for fraction, percent in [("", 112), ("0.4", 50)]:
        monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", fraction)
        assert compiler_options(CompilerConfig(), "gpu")["xla_gpu_memory_limit_slop_factor"] == percent
