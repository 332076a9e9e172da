"""How a pipeline divides its layers and branches, and the ring that makes all its stages run alike."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.parallel.schedules import CHUNK, timetable
from jaxgpt.parallel.strategy import balanced_stage_layers, even_stage_layers
from jaxgpt.run.strategy import choose_strategy
from jaxgpt.train.objective import Objective
from jaxgpt.train.strategy import strategy_from_config
from tests.layouts import (
    SHAPES,
    largest_difference,
    loss_and_gradients,
    make_trainer,
    on_one_device,
    random_tokens,
    random_weights,
)
from tests.support import small_config

RING = {"context": 2, "context_method": "ring"}
UNROLLED = {"compiler__unroll_layers": True}


@pytest.fixture(autouse=True)
def _poisoned_stash(monkeypatch):
    """On a GPU, what was never written may hold anything."""

    def empty(shape, dtype):
        return jnp.full(shape, jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 1, dtype)

    monkeypatch.setattr(jax.lax, "empty", empty)


def trainer_for(shape, devices, steps, others=None, **parallel):
    settings = {f"parallel__{key}": value for key, value in parallel.items()} | (others or {})
    return make_trainer(small_config(**SHAPES[shape] | settings, train__accumulation_steps=steps), devices)


def case(name, shape, devices, steps, marks=pytest.mark.long, **how):
    return pytest.param(shape, devices, steps, how, id=name, marks=marks)


@pytest.mark.parametrize(
    ("shape", "devices", "steps", "how"),
    [
        case("uneven-zero3", "llama", 4, 4, marks=(), pipeline=2, zero=3),
        case("gpipe", "gpt2", 6, 3, pipeline=3, schedule="gpipe", recompute="full"),
        case("fewer-micro-batches-than-stages", "gpt2", 8, 2, pipeline=4, stage_layers="1,1,1,2"),
        case("interleaved", "llama", 8, 3, pipeline=2, virtual_stages=2, stage_layers="1,2,1,1", zero=2),
        case("pattern", "gemma", 6, 4, pipeline=2, context=3, zero=3, stage_layers="2,3"),
        case("pattern-tensor", "olmo", 8, 4, pipeline=2, tensor=2, sequence=True, domino=2, zero=1),
        case("four-hops", "gpt2", 8, 3, pipeline=2, context=4, zero=3, zero_group=2, vocab_zero3=True),
        case("unrolled", "gpt2", 4, 3, pipeline=2, zero=2, others=UNROLLED),
        case("unrolled-interleaved", "gpt2", 4, 3, pipeline=2, virtual_stages=2, others=UNROLLED),
    ],
)
def test_a_ring_in_a_pipeline_gives_the_gradients_of_one_device(shape, devices, steps, how):
    trainer = trainer_for(shape, devices, steps, **RING | how)
    assert largest_difference(loss_and_gradients(trainer), on_one_device(shape)) < 1e-5


@pytest.mark.parametrize(
    ("shape", "devices", "steps", "how"),
    [
        case("pattern", "gemma", 2, 3, pipeline=2, stage_layers="2,3"),
        case("three-lengths", "llama", 6, 4, pipeline=3, stage_layers="3,2,1", zero=3, others={"model__num_layers": 6}),
        case("interleaved", "gpt2", 4, 3, marks=(), pipeline=2, virtual_stages=2, schedule="gpipe", zero=2),
        case("unrolled", "gpt2", 4, 3, pipeline=2, zero=3, others=UNROLLED),
        case("unrolled-pattern", "gemma", 4, 3, pipeline=2, context=2, stage_layers="2,3", others=UNROLLED),
        case("unrolled-chunks", "llama", 2, 4, pipeline=2, virtual_stages=2, stage_layers="1,1,1,2", others=UNROLLED),
    ],
)
def test_a_gpus_branch_for_each_length_gives_the_gradients_of_one_device(monkeypatch, shape, devices, steps, how):
    monkeypatch.setattr(Objective, "is_gpu", True)
    trainer = trainer_for(shape, devices, steps, **how)
    assert len(trainer.objective().branches) > 2
    is_deeper = "model__num_layers" in how.get("others", {})
    expected = loss_and_gradients(trainer_for(shape, 1, 1, how["others"])) if is_deeper else on_one_device(shape)
    assert largest_difference(loss_and_gradients(trainer), expected) < 1e-5


@pytest.mark.long
def test_what_masked_layers_compute_reaches_no_gradient_and_no_metric():
    """With NaN for the weights of the absent layer, and a ramping batch that leaves out two micro-batches."""
    watched = {"log__activation_rms_by_layer": True, "train__rampup_batch_size": "6 6 100"}

    def run(trainer):
        state = trainer.init_state(random_weights(trainer))
        absent = trainer.storage.segments[0].numbers.ravel() < 0
        spoiled = jax.tree.map(
            lambda x: jax.device_put(np.where(absent, np.nan, np.asarray(x).T).T, x.sharding), state.params["layers"]
        )
        state = state._replace(params=state.params | {"layers": spoiled})
        batch = trainer.place_batch(random_tokens(trainer.config), 0, 18)
        return jax.device_get((trainer.means_and_gradients(state, batch), trainer.evaluate(state, batch)))

    found = run(trainer_for("gpt2", 4, 4, watched, pipeline=2, stage_layers="2,3", zero=3, **RING))
    assert largest_difference(found, run(trainer_for("gpt2", 1, 1, watched))) < 1e-5


def divisions(layers, chunks):
    cuts = itertools.combinations(range(1, layers), chunks - 1)
    return [tuple(np.diff([0, *each, layers]).tolist()) for each in cuts]


def played(table, counts, head):
    """A step's length, tick by tick, where a layer takes a third of its time forward."""
    positions = [work[..., CHUNK] * table.stages + np.arange(table.stages) for work in (table.forward, table.backward)]
    forward, backward = (np.where(at >= 0, np.array(counts)[np.maximum(at, 0)], 0) for at in positions)
    return (forward / 3 + backward * 2 / 3 + head * (positions[1] == table.depth - 1)).max(axis=1).sum()


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_the_default_division_is_near_the_quickest_of_all(schedule):
    for (stages, chunks), layers, head in itertools.product(
        [(2, 1), (3, 1), (4, 1), (2, 2)], [8, 13], [0.1, 1, 2.5, 6]
    ):
        table = timetable(schedule, stages, 8 * stages, chunks)
        chosen = balanced_stage_layers(layers, table, head)
        times = {counts: played(table, counts, head) for counts in divisions(layers, stages * chunks)}
        # It gives up 3% to stay even, and overrates the bubble. Interleaved, a long chunk may hide beside the head.
        assert chunks > 1 or times[chosen] <= 1.05 * min(times.values()), (table, layers, head)
        assert times[chosen] <= times[even_stage_layers(layers, stages * chunks)], (table, layers, head)


@pytest.mark.parametrize(("schedule", "is_even"), [("1f1b", False), ("gpipe", True)])
def test_stages_stay_even_where_balanced_ones_would_not_fit(schedule, is_even):
    """Compiled for H100s, GPipe needs 69 GiB with even stages here, and 80 with balanced ones."""
    flags = {"parallel.pipeline": 4, "parallel.schedule": schedule, "train.micro_batch_size": 2}
    config = load_config("gpt3_1_3b", flags | {"train.global_batch_size": 256})
    assert strategy_from_config(config, 8).stage_layers != (6, 6, 6, 6)
    assert (choose_strategy(config, Target.parse("h100:8"))[1].stage_layers == (6, 6, 6, 6)) == is_even


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (8, 9, 9, 6)),
        ({"parallel.stage_layers": "8,8,8,8"}, (8, 8, 8, 8)),
        ({"parallel.virtual_stages": 2}, (4,) * 8),
        ({"parallel.recompute": "full", "parallel.recompute_layers": 8}, (8, 8, 8, 8)),
        ({"model.vocab_size": 32000}, (8, 8, 8, 8)),
        ({"parallel.context": 2, "parallel.context_method": "ring"}, (8, 8, 8, 8)),
    ],
)
def test_a_large_head_takes_the_place_of_layers(settings, expected):
    config = load_config("llama3_8b", {"parallel.pipeline": 4} | settings)
    assert strategy_from_config(config, 8).stage_layers == expected
