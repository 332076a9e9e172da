"""Llama 2 7B, for 2 trillion tokens. Its tokenizer is gated on the hub: give your copy as data.tokenizer."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config("gpt2_124m")
    config.model.update(num_layers=32, hidden_size=4096, num_attention_heads=32, seq_length=4096, vocab_size=32000)
    config.model.update(position_embedding_type="rope", normalization="rmsnorm", bias=False, tie_embeddings=False)
    config.model.update(activation="swiglu", ffn_hidden_size=11008)
    config.data.tokenizer = "meta-llama/Llama-2-7b-hf"
    config.train.update(iters=477_000, global_batch_size=1024)
    config.optimizer.update(lr=3e-4, warmup_fraction=0.004, eps=1e-5)
    return config
