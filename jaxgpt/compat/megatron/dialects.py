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
LLAMA = {
    "model.position_embedding_type": "rope",
    "model.normalization": "rmsnorm",
    "model.activation": "swiglu",
    "model.bias": False,
    "model.tie_embeddings": False,
}


def _gpt(*sizes: int) -> dict[str, Any]:
    return dict(zip(SIZE_KEYS, sizes, strict=True))


def _llama(*sizes: int, ffn: int, groups: int | None = None, vocabulary: int = 32000) -> dict[str, Any]:
    shape = {"model.ffn_hidden_size": ffn, "model.num_query_groups": groups, "model.vocab_size": vocabulary}
    fixed = {"model.norm_epsilon": 1e-6, "model.hidden_dropout": 0.0, "model.attention_dropout": 0.0}
    return _gpt(*sizes) | LLAMA | shape | fixed


# As of Galvatron 2.4, which builds its Qwen sizes as Llamas.
GALVATRON_MODELS = {
    "gpt-0.3b": _gpt(24, 1024, 16, 1024),
    "gpt-1.5b": _gpt(48, 1600, 32, 1024),
    "gpt-2.7b": _gpt(32, 2560, 32, 2048),
    "gpt-6.7b": _gpt(32, 4096, 32, 2048),
    "llama-0.3b": _llama(24, 1024, 16, 2048, ffn=2816),
    "llama-7b": _llama(32, 4096, 32, 2048, ffn=11008),
    "llama-13b": _llama(40, 5120, 40, 4096, ffn=13824),
    "llama-30b": _llama(48, 8192, 64, 4096, ffn=22016, groups=8),
    "llama2-70b": _llama(80, 8192, 64, 4096, ffn=28672, groups=8),
    "qwen2.5-7b": _llama(28, 3584, 28, 131072, ffn=18944, vocabulary=152064),
    "qwen2.5-72b": _llama(80, 8192, 64, 131072, ffn=29568, groups=8, vocabulary=152064),
}

DIALECTS: dict[str, dict[str, Any]] = {
    "megatron": _MEGATRON,
    "domino": _MEGATRON | {"parallel.domino": 2},
    "galvatron": _MEGATRON
    | GALVATRON_MODELS["gpt-1.5b"]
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
