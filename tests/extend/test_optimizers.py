"""Any Optax transformation, sharded and saved."""

import jax
import numpy as np
import optax
import pytest

from jaxgpt import extend
from jaxgpt.cluster.profile import nominal_cpu
from jaxgpt.errors import UserError
from jaxgpt.model.gpt import Gpt
from jaxgpt.optim.optimizer import Optimizer
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.step import estimate
from jaxgpt.train.step_memory import shard_bytes
from jaxgpt.util.trees import named_leaves
from tests.layouts import assert_same_bits, largest_difference, make_trainer, random_tokens, random_weights
from tests.support import small_config

SETTINGS = {"model__num_layers": 3, "model__bias": False, "optimizer__warmup_iters": 0, "optimizer__clip_grad": 0}
UNEVEN = {"parallel__pipeline": 2, "parallel__tensor": 2, "parallel__zero": 3}


@pytest.mark.parametrize("name", [pytest.param("lion", marks=pytest.mark.long), "factored"])
def test_steps_under_a_padded_layout_are_optaxs_on_the_logical_weights(name):
    trainer = make_trainer(small_config(optimizer__name=name, **SETTINGS | UNEVEN), 8)
    weights, declared = random_weights(trainer), trainer.storage.gpt.declarations
    state, build = trainer.init_state(weights), Optimizer(trainer.config).rules[0].build
    expected = build(0.0, 0.0, declared).init(weights)
    for seed in range(2):
        batch = trainer.place_batch(random_tokens(trainer.config, seed), 0)
        gradients = jax.device_get(trainer.gradients(state, batch)[1])
        state, metrics = trainer.step(state, batch)
        plain = build(float(metrics["lr"]), float(metrics["weight_decay"]), declared)
        updates, expected = jax.jit(plain.update)(gradients, expected, weights)
        weights = optax.apply_updates(weights, updates)
    exported = jax.device_get(trainer.export_state(state))
    assert largest_difference(exported["params"], jax.device_get(weights)) < 1e-5
    found, expected = named_leaves(exported["optimizer"]["state"]), named_leaves(jax.device_get(expected))
    assert found.keys() == expected.keys() and largest_difference(found, expected) < 1e-5

    other = make_trainer(small_config(optimizer__name=name, parallel__zero=1, **SETTINGS), 4)
    assert_same_bits(other.export_state(other.import_state(exported)), exported)


@pytest.mark.parametrize(("name", "moments"), [("adamw", 2), ("lion", 1)])
def test_zero_splits_the_state_and_the_planner_knows_its_size(name, moments):
    def trainer(zero):
        return make_trainer(small_config(optimizer__name=name, parallel__zero=zero, **SETTINGS), 8)

    whole, split = (
        sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(trainer(zero).init_state().optimizer))
        for zero in (0, 1)
    )
    assert whole == pytest.approx(moments * shard_bytes(trainer(0).storage.abstract()), rel=1e-3)
    assert whole / split == pytest.approx(8, rel=0.05)
    planned = estimate(CostModel(trainer(1).config, nominal_cpu(1, 8)), trainer(1).strategy).memory["state"]
    assert planned == split + shard_bytes(trainer(1).storage.abstract())


@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_weight_decay_follows_the_role_and_not_the_rank(name):
    config = small_config(optimizer__name=name, model__attention="local")
    gpt = Gpt(config.model)
    ones, zeros = (jax.tree.map(lambda x, v=v: np.full(x.shape, v, x.dtype), gpt.logical_shapes()) for v in (1, 0))
    optimizer = Optimizer(config).rules[0].build(0.5, 0.25, gpt.declarations)
    updates = named_leaves(jax.jit(lambda: optimizer.update(zeros, optimizer.init(ones), ones)[0])())
    assert updates["layers.attention.scales"].shape == (2, 4, 1)  # a gain with a matrix's rank
    for key, update in updates.items():
        np.testing.assert_array_equal(update, -0.125 * key.endswith(("weight", "kernel", "tokens", "positions")), key)


def test_factored_state_can_not_be_declared_elementwise(own_registry):
    extend.register_optimizer("liar", elementwise=True)(own_registry["factored"].factory)
    with pytest.raises(UserError, match="not shaped like its parameter"):
        make_trainer(small_config(optimizer__name="liar"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rate: optax.inject_hyperparams(optax.sgd)(rate), "keeps learning_rate or weight_decay in its state"),
        (optax.rprop, "keeps learning_rate or weight_decay in its state"),
        (lambda rate: optax.noisy_sgd(rate, key=jax.random.key(0)), "can't save the key"),
    ],
)
def test_state_that_could_not_be_honoured_is_refused(own_registry, make, message):
    extend.register_optimizer("odd")(lambda rate, decay, parameters: make(rate))
    with pytest.raises(UserError, match=message):
        Optimizer(small_config(optimizer__name="odd"))
