"""PyTorch's side: the fastest plain training step that we know how to write."""

import gc
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from jaxgpt.cluster.runtime import keep_freed_pages
from jaxgpt.config import Config
from peer.pytorch_models import MODELS, padded_vocabulary
from peer.worker import best_matmul_rate, serve

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Run:
    """One variant's model and optimizer."""

    def __init__(self, variant: str, config: Config, device: torch.device, compile_mode: str) -> None:
        kind, mode, precision = variant.split("-")
        self._config, self._device, self._dtype = config, device, _DTYPES[precision]
        torch.manual_seed(0)
        with device:
            self.model = MODELS[kind](config.model).train()
            micro_batch = config.train.micro_batch_size
            shape = (config.train.global_batch_size // micro_batch, micro_batch, config.model.seq_length + 1)
            self._batches = itertools.cycle(torch.randint(config.model.vocab_size, (4, *shape)))
        self._loss: Callable[[torch.Tensor], torch.Tensor] = self.model
        if mode == "compiled":
            self._loss = torch.compile(self.model, dynamic=False, mode=compile_mode)
        elif mode == "regional":  # the blocks share one compiled program, so depth adds no compile time
            for block in self.model.layers:
                block.compile(dynamic=False, mode=compile_mode)
            self.model.score = torch.compile(self.model.score, dynamic=False, mode=compile_mode)
        settings, parameters = config.optimizer, list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        betas = (settings.beta1, settings.beta2)
        self._optimizer = torch.optim.AdamW(groups, settings.lr, betas, settings.eps, fused=True)

    def steps(self, count: int) -> float:
        """Returns the last loss, and so waits for the device."""
        for batch in itertools.islice(self._batches, count):
            total = torch.zeros((), device=self._device)
            for tokens in batch:
                half = self._dtype != torch.float32
                autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=half)
                with sdpa_kernel(_FASTEST_FIRST, set_priority=True), autocast:
                    loss = self._loss(tokens) / len(batch)
                loss.backward()
                total += loss.detach()
            if clip := self._config.optimizer.clip_grad:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip, foreach=True)
            self._optimizer.step()
            self._optimizer.zero_grad(set_to_none=True)
        return total.item()

    def park(self) -> None:
        """Give the device's memory back, but keep the compiled code."""
        self._optimizer.zero_grad(set_to_none=True)
        self._optimizer.state.clear()
        self.model.cpu()


class Side:
    def start(self, stated: dict[str, Any], one_state: bool, on_gpu: bool, compile_mode: str) -> dict[str, Any]:
        if on_gpu and not torch.cuda.is_available():
            raise RuntimeError(f"JAX has a GPU, and PyTorch {torch.__version__} has none. Install its CUDA build.")
        self._config, self._one_state, self._compile_mode = Config.build(stated), one_state, compile_mode
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self._runs: dict[str, Run] = {}
        self._awake: set[str] = set()
        torch.set_flush_denormal(True)  # as XLA does
        if not on_gpu:
            keep_freed_pages()
        elif self._config.compiler.allow_tf32:
            torch.set_float32_matmul_precision("high")
        device = torch.cuda.get_device_name() if on_gpu else f"cpu, {torch.get_num_threads()} threads"
        return {"library": f"PyTorch {torch.__version__}", "device": device}

    def matmul_rate(self, precision: str, size: int) -> float:
        x = torch.randn(size, size, dtype=_DTYPES[precision], device=self._device)
        product = torch.empty_like(x)

        def multiply(count: int) -> float:
            for _ in range(count):
                torch.mm(x, x, out=product)
            return product[0, 0].item()

        return best_matmul_rate(multiply, size, self._device.type == "cuda")

    def prepare(self, variant: str) -> dict[str, Any]:
        """Compile, and take the first step."""
        self._make_room()
        run = self._runs[variant] = Run(variant, self._config, self._device, self._compile_mode)
        self._awake.add(variant)
        model = self._config.model
        padding = (padded_vocabulary(model) - model.vocab_size) * model.hidden_size
        return {"first_loss": run.steps(1), "parameters": sum(p.numel() for p in run.model.parameters()) - padding}

    def time(self, variant: str, steps: int) -> dict[str, float]:
        run = self._runs[variant]
        if variant not in self._awake:
            self._make_room()
            self._awake.add(variant)
            run.model.to(self._device)
            run.steps(1)
        start = time.perf_counter()
        loss = run.steps(steps)
        return {"seconds": time.perf_counter() - start, "loss": loss}

    def _make_room(self) -> None:
        if self._one_state:
            while self._awake:
                self._runs[self._awake.pop()].park()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    serve(Side())
