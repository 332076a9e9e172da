"""The layout never changes the maths."""

import functools
import os

import jax
import numpy as np
import pytest

from jaxgpt.parallel.strategy import LayerStrategy as Layer
from tests.layouts import (
    GPT2,
    SHAPES,
    assert_same_bits,
    largest_difference,
    loss_and_gradients,
    make_trainer,
    on_one_device,
    random_tokens,
    random_weights,
)
from tests.support import small_config


def case(name, shape, devices, steps=1, strategy=None, marks=(), unroll=False, **parallel):
    settings = {f"parallel__{key}": value for key, value in parallel.items()}
    settings |= {"train__accumulation_steps": steps, "compiler__unroll_layers": unroll}
    return pytest.param(shape, devices, settings, strategy or {}, id=f"{shape}-{name}", marks=marks)


EVERY_LAYER_DIFFERENT = {
    "layers": (
        Layer(tensor=4, sequence=True, zero=1),
        Layer(tensor=2, sequence=True, zero=3, recompute="full"),
        Layer(tensor=2, strided=True, zero=2),
        Layer(zero=3, recompute="selective"),
        Layer(tensor=4),
    ),
    "vocabulary": Layer(tensor=8, zero=3),
}
MIXED_STAGES = {"layers": (*[Layer(tensor=2, sequence=True), Layer(zero=3), Layer(zero=3)] * 2,)[:5]}

CASES = [
    case("data8", "gpt2", 8, marks=pytest.mark.long),
    case("tensor4-data2", "gpt2", 8, tensor=4),
    case("accumulate4", "gpt2", 1, steps=4),
    case("zero1", "llama", 8, steps=2, zero=1, zero_group=4),
    case("zero2", "gpt2", 8, steps=2, zero=2, marks=pytest.mark.long),
    case("zero3", "llama", 8, steps=2, zero=3, marks=pytest.mark.long),
    case("sequence", "llama", 4, tensor=4, sequence=True, recompute="selective"),
    case("domino", "gpt2", 2, tensor=2, domino=2),
    case("gpipe", "llama", 2, steps=3, pipeline=2, schedule="gpipe"),
    case("1f1b-fewer-micro-batches-than-stages", "gpt2", 4, steps=2, pipeline=4),
    case("interleaved", "llama", 2, steps=3, pipeline=2, virtual_stages=2, recompute="full"),
    case("3d", "gpt2", 8, steps=6, pipeline=2, tensor=2, zero=1, sequence=True, marks=pytest.mark.smoke),
    case("3d", "llama", 8, steps=4, pipeline=2, tensor=2, zero=2, sequence=True, domino=3, vocab_tensor=1),
    case(
        "tied-pipeline-zero3",
        "gpt2",
        6,
        steps=4,
        pipeline=2,
        zero=3,
        stage_layers="1,2,1,1",
        virtual_stages=2,
        schedule="gpipe",
    ),
    case("six-devices", "gpt2", 6, tensor=3, strided=True, zero=3, vocab_tensor=2),
    case("unrolled-zero3", "llama", 4, steps=2, zero=3, tensor=2, sequence=True, unroll=True),
    case(
        "unrolled-interleaved",
        "gpt2",
        4,
        steps=2,
        pipeline=2,
        virtual_stages=2,
        zero=2,
        unroll=True,
        marks=pytest.mark.long,
    ),
    case("per-layer", "llama", 8, steps=2, strategy=EVERY_LAYER_DIFFERENT),
    case("per-layer-pipeline", "gpt2", 8, steps=3, pipeline=2, strategy=MIXED_STAGES, marks=pytest.mark.long),
    case("context2-ring", "llama", 4, context=2, context_method="ring", tensor=2, sequence=True, zero=3, domino=2),
    case("context3-ring", "gemma", 6, steps=2, context=3, zero=2, zero_group=3, unroll=True),
    case("context4-all-to-all", "gpt2", 8, context=4, zero=3, zero_group=2, recompute="full"),
    case("context2-all-to-all-3d", "llama", 8, steps=3, context=2, tensor=2, pipeline=2, sequence=True, zero=1),
    case("tensor4", "olmo", 8, tensor=4, zero=1, domino=2),
]
EACH_LAYOUT = {
    "data": (8, {}),
    "accumulate": (1, {"steps": 4}),
    "tensor": (4, {"tensor": 4}),
    "sequence": (4, {"tensor": 4, "sequence": True, "recompute": "full"}),
    "domino": (2, {"tensor": 2, "domino": 2, "sequence": True}),
    "zero1": (8, {"steps": 2, "zero": 1}),
    "zero2": (8, {"steps": 2, "zero": 2}),
    "zero3-unrolled": (8, {"steps": 2, "zero": 3, "tensor": 2, "strided": True, "unroll": True}),
    "gpipe": (3, {"steps": 3, "pipeline": 3, "schedule": "gpipe"}),
    "everything": (8, {"steps": 4, "pipeline": 2, "tensor": 2, "zero": 2, "sequence": True, "domino": 3}),
    "per-layer": (8, {"steps": 2, "strategy": EVERY_LAYER_DIFFERENT}),
    "3d": (8, {"steps": 3, "pipeline": 2, "tensor": 2, "zero": 3, "sequence": True, "recompute": "selective"}),
    "ring-domino": (4, {"context": 2, "context_method": "ring", "tensor": 2, "sequence": True, "zero": 3, "domino": 2}),
    "ring": (8, {"steps": 2, "context": 2, "context_method": "ring", "tensor": 2, "sequence": True, "zero": 2}),
    "all-to-all": (6, {"context": 3, "context_method": "all_to_all", "zero": 3, "zero_group": 2}),
}
CASES += [
    case(name, shape, devices, marks=pytest.mark.long, **how)
    for shape in ("gemma", "olmo")
    for name, (devices, how) in EACH_LAYOUT.items()
]
CASES += [
    case(f"{method}{degree}", "long", degree, marks=pytest.mark.long, context=degree, context_method=method)
    for method in ("all_to_all", "ring")
    for degree in (2, 3, 4, 8)
]


@pytest.mark.parametrize(("shape", "devices", "settings", "strategy"), CASES)
def test_loss_and_gradients_match_one_device(shape, devices, settings, strategy):
    trainer = make_trainer(small_config(**SHAPES[shape] | settings), devices, **strategy)
    if settings["compiler__unroll_layers"]:
        assert {segment.length for segment in trainer.objective().form.segments} == {1}
    assert largest_difference(loss_and_gradients(trainer), on_one_device(shape)) < 1e-5


def test_initial_weights_are_the_same_bits_under_every_layout(monkeypatch):
    if "xla_cpu_use_fusion_emitters" in os.environ["XLA_FLAGS"]:  # the old emitters round differently by shape
        as_for_users = {"xla_cpu_use_fusion_emitters": True}
        monkeypatch.setattr(jax, "jit", functools.partial(jax.jit, compiler_options=as_for_users))

    def initial_weights(devices, **settings):
        trainer = make_trainer(small_config(**GPT2 | settings), devices)
        return jax.device_get(trainer.storage.logical.join(trainer.init_state().params))

    expected = initial_weights(1)
    assert_same_bits(initial_weights(8), expected)
    assert_same_bits(initial_weights(8, parallel__tensor=4), expected)
    mixed = {"parallel__pipeline": 2, "parallel__virtual_stages": 2, "parallel__zero": 3}
    assert_same_bits(initial_weights(8, **mixed), expected)
    other_seed = initial_weights(1, train__seed=1)
    assert not np.array_equal(other_seed["embedding"]["tokens"], expected["embedding"]["tokens"])


def test_evaluation_under_a_pipeline_matches_one_device():

    def evaluate(devices, **settings):
        trainer = make_trainer(small_config(**GPT2 | settings), devices)
        batch = trainer.place_batch(random_tokens(trainer.config), 0, size=29)
        return jax.device_get(trainer.evaluate(trainer.init_state(random_weights(trainer)), batch))

    layout = {"parallel__pipeline": 2, "parallel__virtual_stages": 2, "parallel__tensor": 2, "parallel__zero": 3}
    np.testing.assert_allclose(evaluate(8, train__accumulation_steps=3, **layout), evaluate(1), rtol=1e-6)


@pytest.mark.parametrize("stages", [pytest.param(1, marks=pytest.mark.long), 2])
def test_a_ramping_batch_equals_a_smaller_one(stages):
    def run(rows, devices, **settings):
        config = small_config(**GPT2 | {"model__num_layers": 2, "train__global_batch_size": rows} | settings)
        trainer = make_trainer(config, devices)

        tokens = random_tokens(small_config(**GPT2))[:rows]
        return jax.device_get(
            trainer.gradients(trainer.init_state(random_weights(trainer)), trainer.place_batch(tokens, 0, 18))
        )

    ramping = {"train__rampup_batch_size": "6 6 100", "train__accumulation_steps": 4, "parallel__pipeline": stages}
    assert largest_difference(run(48, 2, **ramping), run(18, 1)) < 1e-5
