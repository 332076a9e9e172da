"""GPT-2 small, for 10 billion tokens."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.update(num_layers=12, hidden_size=768, num_attention_heads=12, seq_length=1024, vocab_size=50257)
    config.data.tokenizer = "openai-community/gpt2"
    config.train.update(iters=20_000, global_batch_size=512, precision="bf16")
    config.optimizer.update(lr=6e-4, warmup_fraction=0.035)
    return config
