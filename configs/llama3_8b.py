"""Llama 3.1 8B, for 15 trillion tokens. Its tokenizer is gated on the hub: give your copy as data.tokenizer."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config("llama_7b")
    config.model.update(num_query_groups=8, ffn_hidden_size=14336, vocab_size=128256)
    config.model.update(seq_length=8192, max_position_embeddings=131072, rotary_base=500_000.0)
    config.model.update(rotary_scaling="llama3", rotary_interpolation_factor=8.0, rotary_original_length=8192)
    config.data.tokenizer = "meta-llama/Llama-3.1-8B"
    config.train.update(iters=3_600_000, global_batch_size=512, eval_data="fixed")
    config.optimizer.update(lr=3e-4, warmup_fraction=0.002, eps=1e-8)
    config.parallel.zero = 3
    return config
