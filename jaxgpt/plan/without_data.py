"""Getting ready to compile or time a step with no data, tokenizer or network at hand."""

import logging

from jaxgpt.cluster.backend import start_devices
from jaxgpt.cluster.runtime import configure
from jaxgpt.cluster.targets import Target
from jaxgpt.config import Config, default_config, preset_names
from jaxgpt.util.paths import expand_home

logger = logging.getLogger(__name__)

_GPT2_VOCABULARY = 50257


def settle_shape(config: Config) -> Config:
    """The config with a vocabulary size. Says what `train` would look up, and this can't."""
    for sentence in config.idle_settings():
        logger.warning(sentence)
    if config.checkpoint.init_from:
        logger.warning("checkpoint.init_from is not opened here. The model's shape is the config's, not that model's.")
    if config.model.vocab_size:
        return config
    if config.data.tokenizer_type == "null" or expand_home(config.data.tokenizer).exists():
        from jaxgpt.data.tokenizer import configured_tokenizer

        return config.override({"model.vocab_size": configured_tokenizer(config.data).vocab_size})
    size = default_config(config.name if config.name in preset_names() else None).model.vocab_size or _GPT2_VOCABULARY
    logger.warning(
        f"The tokenizer {config.data.tokenizer} is not a local file, so its vocabulary is taken to be {size:,}. "
        "If it is another size, set model.vocab_size."
    )
    return config.override({"model.vocab_size": size})


def choose_target(config: Config, text: str | None) -> Target | None:
    """Set JAX up for a command's --target, or with none for this process's devices."""
    import jax

    configure(config.compiler)
    if text is not None:
        compile_on_host()
        return Target.parse(text)
    start_devices()
    if jax.default_backend() == "cpu":
        logger.info("This is for the devices at hand, %d x cpu. For GPUs, give a --target.", jax.device_count())
    return None


def compile_on_host() -> None:
    """Call this before compiling for a target, and before JAX first touches a device.

    Left to look for GPUs, the CUDA plugin refuses to load where there are none, and takes their memory where there are.
    """
    import jax

    jax.config.update("jax_platforms", "cpu")
