"""Each system's defaults, where they are not ours."""

from typing import Any

_MEGATRON: dict[str, Any] = {
    "model.hidden_dropout": 0.1,
    "model.attention_dropout": 0.1,
    "train.precision": "fp32",
    "train.log_interval": 100,
    "train.eval_iters": 100,
    "optimizer.min_lr": 0.0,
    "optimizer.decay_style": "linear",
    "optimizer.weight_decay": 0.01,
    "optimizer.beta2": 0.999,
    "checkpoint.interval": 0,
    "checkpoint.keep": 0,
    "log.format": "megatron",
}

GPT2_VOCABULARY = 50257
SIZE_KEYS = ("model.num_layers", "model.hidden_size", "model.num_attention_heads", "model.seq_length")
GALVATRON_SIZES = {
    "gpt-0.3b": (24, 1024, 16, 1024),
    "gpt-1.5b": (48, 1600, 32, 1024),
    "gpt-2.7b": (32, 2560, 32, 2048),
    "gpt-6.7b": (32, 4096, 32, 2048),
}

DIALECTS: dict[str, dict[str, Any]] = {
    "megatron": _MEGATRON,
    "domino": _MEGATRON | {"parallel.domino": 2},
    "galvatron": _MEGATRON
    | dict(zip(SIZE_KEYS, GALVATRON_SIZES["gpt-1.5b"], strict=True))
    | {
        "data.path": "builtin:mock",
        "train.epochs": 10,
        "train.global_batch_size": 32,
        "train.precision": "bf16",
        "train.eval_iters": 0,
        "optimizer.lr": 1e-4,
        "parallel.pipeline": 2,
        "parallel.schedule": "gpipe",
    },
    "oneflow": _MEGATRON
    | {
        "model.seq_length": 1024,
        "train.seed": 12345,
        "train.eval_iters": 0,
        "optimizer.lr": 1e-3,
        "log.format": "table",
    },
}
