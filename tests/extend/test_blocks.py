"""A user's block gets every layout, inference and the planner, with no more code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxgpt import extend
from jaxgpt.cluster.profile import data_sheet, nominal_cpu
from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.errors import UserError
from jaxgpt.inference.generate import Generation
from jaxgpt.inference.network import Network
from jaxgpt.inference.sampling import Sampling
from jaxgpt.inference.score import all_logits, score_continuations
from jaxgpt.model.counts import flops_per_token, parameter_count
from jaxgpt.model.gpt import Gpt
from jaxgpt.model.trace import trace_layer
from jaxgpt.parallel.strategy import LayerStrategy
from jaxgpt.plan.auto import compiled_peak
from jaxgpt.plan.cost.model import CostModel
from jaxgpt.plan.cost.step import estimate
from jaxgpt.plan.search.search import Search
from jaxgpt.plan.search.space import space_of
from jaxgpt.train.check import check_loss
from jaxgpt.train.strategy import check_strategy, strategy_from_config
from jaxgpt.util.trees import named_leaves
from tests.layouts import EOD, GPT2, LLAMA, largest_difference, make_trainer, random_tokens, random_weights
from tests.support import dotted, small_config

MODELS = {
    "gated": GPT2 | {"model__block": "gated", "model__num_layers": 3, "gated__penalty": 0.5, "train__loss": "z_loss"},
    # Two whole periods and a part of one.
    "pattern": LLAMA | {"model__block": "mixer,transformer", "model__attention": "local"},
}


def step(shape, devices=1, strategy=(), **settings):
    """Every loss and metric, and the logical gradients."""
    trainer = make_trainer(small_config(**MODELS[shape] | settings), devices, **dict(strategy))
    batch = trainer.place_batch(random_tokens(trainer.config), 1000, size=41)
    means, gradients = jax.jit(trainer.objective().__call__)(
        trainer.init_state(random_weights(trainer)).params, batch, 4.0
    )
    return jax.device_get((jax.block_until_ready(means), trainer.storage.logical.join(gradients)))


on_one_device = functools.cache(step)


def layout(steps=1, **parallel):
    return {f"parallel__{key}": value for key, value in parallel.items()} | {"train__accumulation_steps": steps}


MIXED = (LayerStrategy(4, sequence=True), *[LayerStrategy(zero=3)] * 3, LayerStrategy(2, recompute="full"))
LAYOUTS = {
    "gated-tensor": ("gated", 2, layout(tensor=2, domino=2)),
    "gated-sequence": ("gated", 4, layout(tensor=2, sequence=True, vocab_tensor=4, recompute="selective")),
    "gated-pipeline": ("gated", 2, layout(3, pipeline=2, recompute="full")),
    "gated-zero3": ("gated", 8, layout(2, zero=3)),
    "gated-all": ("gated", 8, layout(3, pipeline=2, tensor=2, sequence=True, zero=3)),
    "gated-context": ("gated", 8, layout(tensor=2, sequence=True, context=2, vocab_tensor=1, zero=2)),
    "pattern-sequence": ("pattern", 4, layout(2, tensor=2, sequence=True, zero=3, domino=2)),
    "pattern-context": ("pattern", 8, layout(2, tensor=2, sequence=True, context=2, zero=3, domino=2)),
    "pattern-ring": ("pattern", 3, layout(context=3, context_method="ring", recompute="full")),
    "pattern-pipeline": ("pattern", 8, layout(3, pipeline=2, tensor=2, zero=2, schedule="gpipe")),
    "pattern-unrolled": (
        "pattern",
        4,
        {"compiler__unroll_layers": True, "strategy": {"layers": MIXED}},
    ),
}


LONG = (
    "gated-tensor",
    "gated-sequence",
    "gated-pipeline",
    "gated-zero3",
    "pattern-unrolled",
    "gated-context",
    "pattern-sequence",
    "pattern-ring",
    "pattern-pipeline",
)


@pytest.mark.parametrize(
    ("shape", "devices", "settings"),
    [pytest.param(*case, id=name, marks=[pytest.mark.long] * (name in LONG)) for name, case in LAYOUTS.items()],
)
def test_losses_metrics_and_gradients_match_one_device(shape, devices, settings):
    found, expected = step(shape, devices, **settings), on_one_device(shape)
    assert found[0].keys() == expected[0].keys() and any(name.startswith("aux_loss/") for name in found[0])
    assert largest_difference(found, expected) < 1e-5


def test_the_gradients_are_those_of_the_loss_and_the_auxiliary_losses():
    """Against `jax.grad` of the whole network, with each mean written out."""
    plain = {key: False for key in GPT2 if "dropout" not in key and key.startswith("data")}
    plain |= {"model__hidden_dropout": 0, "model__attention_dropout": 0, "z_loss__weight": 0.1}
    means, gradients = step("gated", **plain)
    trainer = make_trainer(small_config(**MODELS["gated"] | plain))
    gpt, tokens = trainer.storage.gpt, random_tokens(trainer.config)[:41]

    def losses(weights):
        context = trainer.objective().context(trainer.storage.vocabulary, jnp.arange(12)[None])
        x, gates = gpt.embedding.bind(weights["embedding"])(tokens[:, :-1], context), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(context), "add_metric", lambda _, name, gate: gates.append(gate))
            for number, layer in enumerate(gpt.layers):
                x = layer(jax.tree.map(lambda stack, n=number: stack[n], weights["layers"]), x, context, number).x
        logits = gpt.logits(weights, x, context)[0]
        z = jax.nn.logsumexp(logits, axis=-1)
        entropy = (z - jnp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]).mean()
        found = {"loss": entropy, "loss/z_loss": entropy + 0.1 * (z**2).mean(), "live_tokens": 41 * 12}
        found |= {"aux_loss/shut_gates": sum(0.5 * ((1 - gate) ** 2).mean() for gate in gates)}
        return found["loss/z_loss"] + found["aux_loss/shut_gates"], found | {"metric/gate": jnp.stack(gates).mean()}

    expected = jax.device_get(jax.jit(jax.grad(losses, has_aux=True))(random_weights(trainer)))
    assert largest_difference((gradients, means), expected) < 2e-5


def test_roles_and_casts_follow_declarations_and_not_rank():
    def kinds(shape):
        declared = named_leaves(Gpt(small_config(**MODELS[shape]).model).declarations)
        return {name: (each.decays, each.fp32) for name, each in declared.items()}

    assert kinds("gated")["layers.router"] == (True, True)
    found = kinds("pattern")
    assert found["layers_1.attention.scales"] == found["layers.norm.scale"] == found["layers.strength"] == (False, True)
    assert (found["layers.linears.1.kernel"], found["layers.linears.1.bias"]) == ((True, False), (False, False))
    trainer = make_trainer(small_config(**MODELS["gated"], train__precision="bf16", parallel__zero=3), 2)
    gathers = [line for line in trainer.lower_step().as_text().splitlines() if "all_gather" in line]
    assert {"f32" in line for line in gathers if "tensor<2x36x4x" in line} == {True} and any(
        "bf16" in g for g in gathers
    )


def test_a_block_gets_each_parameter_in_the_type_that_it_declares(own_registry):
    def make(config, rngs):
        router, shift = jnp.ones((32, 4)), jnp.ones(32)
        return nnx.Dict(
            router=extend.parameter(router, "matrix", fp32=True),
            matrix=extend.parameter(router, "matrix"),
            shift=extend.parameter(shift, "bias", fp32=False),
            gain=extend.parameter(shift, "gain"),
        )

    seen = {}
    extend.register_block("spy")(_block(make, lambda part, x, _: seen.update({n: part[n].dtype for n in part}) or x))
    make_trainer(small_config(model__block="spy", train__precision="bf16")).lower_step()
    assert seen == {"router": jnp.float32, "matrix": jnp.bfloat16, "shift": jnp.bfloat16, "gain": jnp.float32}


@pytest.mark.long
@pytest.mark.parametrize("honest", [True, False])
def test_check_loss_names_a_gain_whose_gradient_is_not_declared_partial(honest):
    config = small_config(model__attention="local", local__honest=honest, parallel__tensor=2, model__num_layers=1)
    check = check_loss(config, strategy_from_config(config, 8), [random_tokens(config)], EOD)
    wrong = set() if honest else {"layers.attention.norm.gain", "layers.attention.norm.bias"}
    assert (check.passed, set(check.wrong_gradients)) == (honest, wrong) and all(name in str(check) for name in wrong)


@pytest.mark.parametrize(
    "settings",
    # With two periods training runs a loop, and inference shares none of its code.
    [{"model__attention": "local,causal", "model__num_layers": 4}, {"model__block": "mixer,gated"}],
    ids=["attentions", "blocks"],
)
def test_generation_and_packed_scoring_agree_with_the_logits_of_training(settings):
    trainer = make_trainer(small_config(model__position_embedding_type="rope", **settings))
    weights, tokens = random_weights(trainer), random_tokens(trainer.config)
    network = Network(trainer.config.model, weights, tensor=2, devices=jax.devices()[:4])
    chances = jax.nn.log_softmax(all_logits(network, tokens[:, :-1]))
    own = np.take_along_axis(chances, tokens[:, 1:, None], -1)[..., 0]
    loss, _ = trainer.evaluate(trainer.init_state(weights), trainer.place_batch(tokens, 0))
    assert -own.sum() == pytest.approx(float(loss), rel=1e-5)

    scores = score_continuations(network, [(row[:2], row[2:5]) for row in tokens])
    np.testing.assert_allclose([each.log_probabilities for each in scores], own[:, 1:4], atol=1e-4)
    text = tokens[0, :3].tolist()
    text += [token for _, token in Generation(network, [list(text)], 12, Sampling(temperature=0))]
    assert all_logits(network, np.array([text])).argmax(-1)[0, 2:-1].tolist() == text[3:]


def test_counts_are_those_of_the_blocks_own_shapes():
    usual, gated = (small_config(model__block=name).model for name in ("transformer", "gated"))
    router = 2 * 32 * 4
    assert parameter_count(gated) - parameter_count(usual) == 2 * router
    assert flops_per_token(gated) - flops_per_token(usual) == 2 * 6 * router
    assert flops_per_token(small_config(model__block="mixer").model) == 6 * 32 * (2 * (3 + 2 * 10) + 257)


def test_linears_with_one_input_share_its_collective():
    usual, local = (Gpt(small_config(model__attention=name).model).kinds[0] for name in ("causal", "local"))
    usual, local = (trace_layer(layer, tensor=2, sequence=True).sizes("all_gather", 1) for layer in (usual, local))
    assert sorted(local) == [4 * 16, *usual]  # the gate's is the only other


@pytest.mark.long
def test_check_loss_names_a_metric_that_changes_with_the_layout(own_registry):
    @extend.register_mlp("averaging")
    class Averaging(nnx.Module):
        def __init__(self, config, rngs):
            self.up, self.down = extend.ColumnLinear(config, 8, rngs), extend.RowLinear(config, 8, rngs)

        def __call__(self, x, context):
            hidden = jax.nn.sigmoid(self.up(x, context))
            context.add_metric("open", hidden.mean(axis=-1), split=True)
            return self.down(hidden, context)

    config = small_config(model__mlp="averaging", parallel__tensor=2, model__num_layers=1)
    assert check_loss(config, strategy_from_config(config, 8), [random_tokens(config)], EOD).wrong_gradients == [
        "metric/open"
    ]


def test_the_planner_lays_out_whole_periods_that_the_trainer_takes():
    config = small_config(**MODELS["pattern"] | {"model__num_layers": 7})
    search = Search(CostModel(config, nominal_cpu(1, 2)), space_of(config).only(pipeline=[2], recompute=["full"]))
    for plan in search.best(2**30, count=3) + search.best(search.least_bytes() + 1):
        check_strategy(plan.strategy, config.model)
    assert plan.peak_bytes <= search.least_bytes() + 1
    with pytest.raises(UserError, match=r"repeat every 2.* must start a period"):
        strategy_from_config(config.override({"parallel.pipeline": 2, "parallel.stage_layers": "3,4"}), 2)


@pytest.mark.h100
@pytest.mark.long
def test_the_planners_memory_for_the_example_is_within_a_tenth_of_the_compilers():
    flags = {
        "model__block": "gated",
        "gated__rank": 512,
        "compiler__unroll_layers": False,
        "train__micro_batch_size": 8,
    }
    config, target = load_config("gpt3_1_3b", dotted(flags | {"parallel__zero": 3})), Target.parse("h100:8")
    plan = estimate(CostModel(config, data_sheet(target)), strategy_from_config(config, 8))
    assert plan.peak_bytes == pytest.approx(compiled_peak(config, target, plan.strategy), rel=0.1)


def _block(make=lambda config, rngs: None, call=lambda part, x, context: x):
    class Faulty(nnx.Module):
        def __init__(self, config, rngs):
            self.part = make(config, rngs)

        def __call__(self, x, context):
            return call(self.part, x, context)

    return Faulty


def _columns(config, rngs):
    return extend.ColumnLinear(config, 32, rngs)


FAULTS = {
    "context.dropout in place of": (_block(lambda _, rngs: nnx.Dropout(0.1, rngs=rngs)), {}),
    "Compute constants in": (_block(lambda *_: jnp.arange(3.0)), {}),
    "outside any scan": (
        _block(call=lambda _, x, context: jax.lax.map(lambda _: context.add_loss("a", x[..., 0]), x)),
        {},
    ),
    "be gated, which is registered with register_block": (_block(), {"model__mlp": "gated"}),
    "role must be one of": (_block(lambda *_: extend.parameter(jnp.ones(3), "weight")), {}),
    r"This one is S\(1\)": (_block(lambda *_: extend.parameter(jnp.ones(3), "gain", extend.S(1))), {}),
    "the 3 units of part": (_block(lambda *_: extend.parameter(jnp.ones(3), "gain", extend.S(0))), layout(tensor=2)),
    "a value for each token": (_block(call=lambda _, x, context: context.add_loss("mean", x.mean())), {}),
    "Give split=True": (_block(_columns, lambda part, x, context: context.dropout(part(x, context), 0.1)), {}),
    "must return one array": (_block(call=lambda _, x, context: (x, 0.0)), {}),
    "does not call build_attention": (_block(), {"model__attention": "local"}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_block_is_refused_before_anything_compiles(message, own_registry):
    block, settings = FAULTS[message]
    extend.register_block("faulty")(block)
    with pytest.raises(UserError, match=message):
        make_trainer(small_config(model__block="faulty", **settings), 2)
