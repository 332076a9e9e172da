"""`tiny`'s data, width, depth and batch, with a current architecture and Muon. It exports as Qwen3."""

from ml_collections import ConfigDict

from jaxgpt import default_config


def get_config() -> ConfigDict:
    config = default_config("tiny")
    config.model.update(position_embedding_type="rope", normalization="rmsnorm", qk_norm="head", activation="swiglu")
    config.model.update(bias=False, tie_embeddings=False)
    config.model.update(embedding_init_std=0.1, zero_init_output=True, zero_init_head=True)
    config.train.eval_data = "fixed"
    config.optimizer.update(name="muon", lr=8e-3)
    return config
