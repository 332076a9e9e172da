"""A byte-level model that learns Python's standard library in about two minutes on a laptop."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.update(num_layers=4, hidden_size=128, num_attention_heads=4, seq_length=64)
    config.data.update(path="builtin:python", tokenizer="byte", split="90,9,1")
    config.train.update(iters=600, global_batch_size=16, precision="fp32", eval_interval=200, eval_iters=10)
    config.optimizer.update(lr=2e-3, warmup_fraction=0.05, beta2=0.99)
    config.checkpoint.interval = 200
    config.log.sample_tokens = 200
    return config
