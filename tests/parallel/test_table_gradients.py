"""Under ZeRO-2 and 3, the gradients of the embedding's and the head's tables are never whole."""

import re

import pytest

from jaxgpt.model import loss
from tests.layouts import SHAPES, largest_difference, loss_and_gradients, make_trainer, on_one_device
from tests.support import small_config


@pytest.mark.parametrize(
    ("shape", "devices", "parallel"),
    [
        ("gpt2", 8, {"zero": 2}),
        pytest.param("gemma", 8, {"zero": 2}, marks=pytest.mark.long),
        pytest.param(
            "olmo", 8, {"zero": 3, "vocab_zero3": True, "tensor": 2, "sequence": True}, marks=pytest.mark.long
        ),
        pytest.param("gpt2", 8, {"zero": 2, "zero_group": 2, "context": 2, "pipeline": 2}, marks=pytest.mark.long),
    ],
)
def test_slices_of_the_vocabulary_give_the_gradients_of_one_device(monkeypatch, shape, devices, parallel):
    expected = on_one_device(shape)
    # Slices that overlap at the end, and several chunks of tokens with padding.
    for name, values in {"LARGEST_WHOLE_GRADIENT": 0, "GRADIENTS_PER_SLICE": 48 * 36, "LOGITS_PER_CHUNK": 2000}.items():
        monkeypatch.setattr(loss, name, values)
    settings = {f"parallel__{key}": value for key, value in parallel.items()}
    trainer = make_trainer(small_config(**SHAPES[shape] | settings, train__accumulation_steps=2), devices)
    assert largest_difference(loss_and_gradients(trainer), expected) < 1e-5


@pytest.mark.parametrize(("zero", "is_whole"), [(1, True), (2, False)])
def test_no_product_is_as_large_as_a_large_table(zero, is_whole):
    shape = {"model__vocab_size": 2**17, "model__hidden_size": 4096, "model__num_layers": 1, "train__precision": "bf16"}
    trainer = make_trainer(small_config(**shape, parallel__zero=zero), 8)
    made = re.findall(r"stablehlo\.dot_general.*-> tensor<(\w+)>", trainer.lower_step().as_text())
    assert ("131072x4096xf32" in made) == is_whole
