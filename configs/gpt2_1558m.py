"""GPT-2 XL, for 31 billion tokens."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config("gpt2_124m")
    config.model.update(num_layers=48, hidden_size=1600, num_attention_heads=25)
    config.train.iters = 60_000
    config.optimizer.update(lr=2e-4, warmup_fraction=0.01)
    return config
