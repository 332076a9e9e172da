"""GPT-3 6.7B, for 300 billion tokens."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config("gpt2_124m")
    config.model.update(num_layers=32, hidden_size=4096, num_attention_heads=32, seq_length=2048)
    config.train.update(iters=143_000, global_batch_size=1024)
    config.optimizer.update(lr=1.2e-4, warmup_fraction=0.00125)
    return config
