"""The copy that a checkpoint needs, as XLA's GPU compiler makes it."""

import jax
import pytest

from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.explain.compiling import compile_without_gpu
from jaxgpt.explain.saving import saving_bytes
from jaxgpt.train.step import Trainer
from jaxgpt.train.step_memory import shard_bytes
from jaxgpt.train.strategy import strategy_from_config
from jaxgpt.util.trees import named_leaves

pytestmark = pytest.mark.h100


def test_a_save_that_must_pad_gathers_the_least_split_dimension_and_its_estimate_counts_that():
    """Five stages divide no dimension. One is split over 3 replicas, and the other over 8 tensor ranks."""
    layout = {"parallel.pipeline": 5, "parallel.virtual_stages": 2, "parallel.tensor": 8, "parallel.zero": 1}
    config = load_config("llama3_70b", layout | {"train.micro_batch_size": 1, "train.global_batch_size": 120})
    target = Target.parse("h100:15x8")
    strategy = strategy_from_config(config, target.size)
    trainer = Trainer(config, strategy, eod_token=0, devices=target.devices())
    trees = trainer.storage.logical, trainer.optimizer.state
    parameter, names = trees[0].sources["layers.mlp.up.weight"]
    stored = [named_leaves(trees[0].stored)[name] for name in names]
    programs = (
        jax.jit(parameter.padded.join).lower(stored),
        jax.jit(parameter.padded.cut).lower(parameter.padded.abstract),
    )
    working = max(compile_without_gpu(trainer, each).memory_analysis().temp_size_in_bytes for each in programs)

    assert working < 1.01 * 2 * 3 * shard_bytes(stored)
    held = shard_bytes([(tree.stored, [copy for copy, _ in tree.copies()]) for tree in trees])
    assert saving_bytes(config, strategy) == pytest.approx(held + working, rel=0.01)
