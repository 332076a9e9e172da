"""Saving on a number of devices that divides no dimension."""

import jax
import pytest

from jaxgpt.checkpoint.array_store import ArrayWriter, array_shapes, read_tree
from jaxgpt.checkpoint.stored_arrays import read_through
from jaxgpt.config import load_config
from jaxgpt.model.gpt import Gpt
from jaxgpt.model.storage import Storage
from jaxgpt.parallel.logical import Padded
from jaxgpt.parallel.mesh import abstract_mesh
from jaxgpt.train.step_memory import shard_bytes
from jaxgpt.train.strategy import strategy_from_config
from jaxgpt.util.trees import named_leaves
from tests.layouts import assert_same_bits, make_trainer, random_weights
from tests.support import dotted, small_config

MODEL = {"model__num_layers": 4, "model__hidden_size": 32, "train__global_batch_size": 42}
# Of the vocabulary's padding, some devices hold nothing else.
LAYOUTS = {
    "zero": (7, {"parallel__zero": 3}),
    "stages": (3, {"parallel__pipeline": 3}),
    "both": (6, {"parallel__zero": 1, "parallel__tensor": 2, "model__make_vocab_size_divisible_by": 512}),
    "interleaved": (6, {"parallel__zero": 2, "parallel__pipeline": 2, "parallel__virtual_stages": 2}),
}


def trainer_for(layout):
    devices, settings = LAYOUTS[layout]
    return make_trainer(small_config(**MODEL | settings), devices)


@pytest.mark.parametrize(
    ("saving", "resuming"),
    [
        ("stages", "both"),
        *(
            pytest.param(*pair, marks=pytest.mark.long)
            for pair in [("both", "interleaved"), ("interleaved", "zero"), ("zero", "stages")]
        ),
    ],
)
def test_the_files_hold_no_padding_and_resume_under_another_layout(tmp_path, saving, resuming):
    first, second, folder = trainer_for(saving), trainer_for(resuming), tmp_path / "saved" / "params"
    weights, writer = random_weights(first), ArrayWriter()
    exported = first.storage.logical.join(first.storage.logical.load(weights), padded=True)
    assert any(isinstance(leaf, Padded) for leaf in jax.tree.leaves(exported))
    writer.start(folder.parent, {"params": exported})
    writer.wait()

    shapes = {name: weight.shape for name, weight in named_leaves(weights).items()}
    assert array_shapes(folder) == shapes
    read_through(folder, shapes, (0, 1))
    assert_same_bits(read_tree(folder), weights)
    logical = second.storage.logical
    assert_same_bits(logical.load(read_tree(folder, logical.abstract(padded=True))), logical.load(weights))
    assert_same_bits(logical.join(logical.load(weights)), weights)


@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        (7, {"parallel__zero": 3}),
        (24, {"parallel__pipeline": 3, "parallel__tensor": 2}),
        (6, {"parallel__pipeline": 6}),
    ],
)
def test_the_copy_is_no_more_than_a_devices_share(devices, settings):
    config = load_config("llama3_8b", dotted(settings | {"train__global_batch_size": 168}))
    strategy = strategy_from_config(config, devices)
    logical = Storage(Gpt(config.model), strategy, abstract_mesh(strategy)).logical
    whole = sum(4 * leaf.size for leaf in jax.tree.leaves(logical.abstract()))
    assert shard_bytes([copy for copy, _ in logical.copies()]) < 1.01 * whole / devices
