"""`modern_tiny`'s recipe at GPT-2 small's width and depth, for 10 billion tokens. It exports as Qwen3."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config("gpt2_124m")
    config.model.update(position_embedding_type="rope", normalization="rmsnorm", qk_norm="head", activation="swiglu")
    config.model.update(bias=False, tie_embeddings=False)
    config.model.update(embedding_init_std=0.1, zero_init_output=True, zero_init_head=True)
    config.train.eval_data = "fixed"
    config.optimizer.update(name="muon", lr=3e-3)
    return config
