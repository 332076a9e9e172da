"""GPT-3 XL, for 300 billion tokens."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config("gpt2_124m")
    config.model.update(num_layers=24, hidden_size=2048, num_attention_heads=16, seq_length=2048)
    config.train.iters = 286_000
    config.optimizer.update(lr=2e-4, warmup_fraction=0.00125)
    return config
