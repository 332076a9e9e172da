"""jaxgpt's side: the step that `jaxgpt train` runs, on one device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpt.cluster.backend import start_devices
from jaxgpt.cluster.hardware import compute_capability
from jaxgpt.cluster.runtime import configure
from jaxgpt.config import Config
from jaxgpt.kernels.spec import DTYPES
from jaxgpt.model.attention import choose_attention
from jaxgpt.model.counts import parameter_count
from jaxgpt.model.fp8 import has_fp8
from jaxgpt.plan.timing import END_OF_DOCUMENT, StepTimer
from jaxgpt.train.step import Trainer
from jaxgpt.train.strategy import strategy_from_config
from peer.worker import best_matmul_rate, serve

_KINDS = {
    "default": {},
    "scanned": {"compiler.unroll_layers": False},
    "unrolled": {"compiler.unroll_layers": True},
    "fp8": {"train.fp8": True},
}


class Side:
    def start(self, stated: dict[str, Any], one_state: bool) -> dict[str, Any]:
        self._config, self._one_state = Config.build(stated), one_state
        self._trainers: dict[str, Trainer] = {}
        self._timers: dict[str, StepTimer] = {}
        configure(self._config.compiler)
        start_devices()
        self._device = jax.local_devices()[0]
        kind = self._device.device_kind
        return {
            "library": f"JAX {jax.__version__}",
            "device": kind,
            "fp8": has_fp8(kind, compute_capability(self._device)),
        }

    def matmul_rate(self, precision: str, size: int) -> float:
        x = jax.random.normal(jax.random.key(0), (size, size), DTYPES[precision])
        on_gpu = self._device.platform == "gpu"
        # A CPU takes its fast path for bf16 only with an fp32 result.
        product = jax.jit(functools.partial(jnp.matmul, preferred_element_type=None if on_gpu else jnp.float32))
        return best_matmul_rate(lambda n: jax.block_until_ready([product(x, x) for _ in range(n)]), size, on_gpu)

    def prepare(self, variant: str) -> dict[str, Any]:
        """Compile, and take the first step."""
        _, kind, precision = variant.split("-")
        config = self._config.override({"train.precision": precision} | _KINDS[kind])
        strategy = strategy_from_config(config, 1)
        trainer = self._trainers[variant] = Trainer(config, strategy, eod_token=END_OF_DOCUMENT, devices=[self._device])
        if trainer.attention.kernel != choose_attention(config, compute_capability(self._device)).kernel:
            raise RuntimeError(trainer.attention.reason)
        return {"first_loss": self._timer(variant).loss, "parameters": parameter_count(config.model)}

    def time(self, variant: str, steps: int) -> dict[str, float]:
        timer = self._timer(variant)
        return {"seconds": sum(timer.run(steps)), "loss": timer.loss}

    def _timer(self, variant: str) -> StepTimer:
        if variant not in self._timers:
            if self._one_state:
                self._timers.clear()
            self._timers[variant] = StepTimer(self._trainers[variant])
            self._timers[variant].run(1)
        return self._timers[variant]


if __name__ == "__main__":
    serve(Side())
