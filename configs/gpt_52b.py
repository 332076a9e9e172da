"""A 52-billion-parameter GPT, laid out for 64 GPUs or a multiple of that."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config("gpt2_124m")
    config.model.update(num_layers=64, hidden_size=8192, num_attention_heads=32, init_method_std=0.006)
    config.train.update(iters=286_000, global_batch_size=1024, micro_batch_size=4, precision="fp16")
    config.optimizer.update(lr=6e-5, warmup_fraction=0.00125)
    config.parallel.update(tensor=4, pipeline=16, zero=1, recompute="full")
    return config
