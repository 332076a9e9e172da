"""Compiling for a target's GPUs, which are not here."""

import math

import jax

from jaxgpt.train.step import Trainer

# Building cuDNN's plans needs a driver. The calls stay in the program, with a workspace of no bytes.
WITHOUT_DRIVER = {"xla_gpu_experimental_disable_binary_libraries": True}


def compile_without_gpu(trainer: Trainer, lowered: jax.stages.Lowered | None = None) -> jax.stages.Compiled:
    """The step of a trainer that was built on a target's devices, or another program for them."""
    # JAX would write the program to its cache, but can't load it again with no GPU.
    threshold = "jax_persistent_cache_min_compile_time_secs"
    usual = jax.config.values[threshold]
    jax.config.update(threshold, math.inf)
    try:
        if lowered is None:
            return trainer.compile_step(WITHOUT_DRIVER)
        return lowered.compile(trainer.compiler_options | WITHOUT_DRIVER)
    finally:
        jax.config.update(threshold, usual)
