"""Helpers for all tests."""

from jaxgpt.config import load_config

SMALL = {
    "model.num_layers": 2,
    "model.hidden_size": 32,
    "model.num_attention_heads": 4,
    "model.seq_length": 16,
    "train.global_batch_size": 8,
    "train.iters": 4,
    "log.sample_tokens": 0,
}


def dotted(settings):
    return {key.replace("__", "."): value for key, value in settings.items()}


def small_config(**settings):
    """A model that compiles in seconds. Keys are written as model__num_layers=4."""
    return load_config("tiny", SMALL | dotted(settings))


def small_flags(**settings):
    """The same as command-line words."""
    return [f"--config.{key}={value}" for key, value in (SMALL | dotted(settings)).items()]


def model_settings(model):
    return {f"model.{key}": value for key, value in vars(model).items() if key != "options"}
