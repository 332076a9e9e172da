"""The model and its gradients against the same network written out plainly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgpt.config import load_config, preset_names
from jaxgpt.model import loss
from jaxgpt.model.counts import flops_per_token, parameter_count
from tests.layouts import EOD, largest_difference, loss_and_gradients, make_trainer, random_tokens, random_weights
from tests.support import small_config


def plain_loss(weights, tokens, config):
    model, data = config.model, config.data
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    positions, documents = np.zeros((2, *inputs.shape), int)
    for t in range(1, inputs.shape[1]):
        fresh = inputs[:, t - 1] == EOD
        positions[:, t] = np.where(fresh & data.reset_position_ids, 0, positions[:, t - 1] + 1)
        documents[:, t] = documents[:, t - 1] + (fresh & data.reset_attention_mask)

    def norm(x, w):
        x = x - x.mean(-1, keepdims=True) if model.normalization == "layernorm" else x
        x = x / jnp.sqrt((x**2).mean(-1, keepdims=True) + model.norm_epsilon)
        return x * (w["gain"] + model.zero_centered_gain) + w.get("bias", 0)

    def linear(x, w):
        return x @ w["weight"] + w.get("bias", 0)

    def rotate(x):
        if not (half := model.rotary_channels // 2):
            return x
        angles = (positions / model.rotary_interpolation_factor)[..., None] / model.rotary_base ** (
            np.arange(half) / half
        )
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)[:, :, None]
        return jnp.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def attention(x, w):
        groups = linear(x, w["qkv"]).reshape(*inputs.shape, model.num_query_groups, -1, model.kv_channels)
        q, k, v = (
            groups[..., :-2, :].reshape(*inputs.shape, -1, model.kv_channels),
            groups[..., -2, :],
            groups[..., -1, :],
        )
        mask = documents[:, None, :, None] == documents[:, None, None, :]
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, mask=mask, is_causal=True)
        return linear(mixed.reshape(*inputs.shape, -1), w["output"])

    def mlp(x, w):
        if model.activation == "swiglu":
            return linear(jax.nn.silu(linear(x, w["gate"])) * linear(x, w["up"]), w["down"])
        return linear(jax.nn.gelu(linear(x, w["up"]), approximate=model.activation == "gelu_tanh"), w["down"])

    x = weights["embedding"]["tokens"][inputs]
    if "positions" in weights["embedding"]:
        x += weights["embedding"]["positions"][positions]
    for number in range(model.num_layers):
        w = jax.tree.map(lambda stack, number=number: stack[number], weights["layers"])
        first = norm(x, w["attention_norm"])
        middle = (first if model.post_norm_residual else x) + attention(first, w["attention"])
        second = norm(x if model.parallel_residual else middle, w["mlp_norm"])
        x = (second if model.post_norm_residual else middle) + mlp(second, w["mlp"])
    logits = norm(x, weights["head"]["norm"]) @ weights["head"].get("tokens", weights["embedding"]["tokens"]).T
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
    return losses.mean(where=(inputs != EOD) | (not data.eod_mask_loss))


ARCHITECTURES = {
    "gpt2": {"data__reset_position_ids": True, "model__max_position_embeddings": 20},
    "llama": {
        "model__position_embedding_type": "rope",
        "model__rotary_base": 50,
        "model__rotary_interpolation_factor": 2,
        "model__normalization": "rmsnorm",
        "model__activation": "swiglu",
        "model__num_query_groups": 2,
        "model__bias": False,
        "model__tie_embeddings": False,
        "data__reset_attention_mask": True,
    },
    "neox": {
        "model__position_embedding_type": "rope",
        "model__rotary_percent": 0.5,
        "model__parallel_residual": True,
        "model__activation": "gelu",
        "model__kv_channels": 12,
        "model__norm_epsilon": 0.1,
        "data__eod_mask_loss": True,
    },
    "post-norm": {"model__post_norm_residual": True, "model__zero_centered_gain": True, "model__norm_bias": False},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_and_gradients_match_the_plain_network(name, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 384 * 40)  # four chunks, the last one padded
    config = small_config(train__global_batch_size=7, model__seq_length=15, **ARCHITECTURES[name])
    trainer, tokens = make_trainer(config), random_tokens(config)
    weights = random_weights(trainer)
    expected = jax.jit(jax.value_and_grad(lambda weights: plain_loss(weights, tokens, config)))(weights)
    assert largest_difference(loss_and_gradients(trainer), jax.device_get(expected)) < 2e-5


def test_initialisation_is_megatrons():
    trainer = make_trainer(small_config(model__num_layers=8, model__init_method_std=0.05))
    weights = jax.device_get(trainer.storage.logical.join(trainer.init_state().params))
    attention, mlp = weights["layers"]["attention"], weights["layers"]["mlp"]
    for matrix in (weights["embedding"]["tokens"], attention["qkv"]["weight"], mlp["up"]["weight"]):
        assert matrix.std() == pytest.approx(0.05, rel=0.03)
    for matrix in (attention["output"]["weight"], mlp["down"]["weight"]):
        assert matrix.std() == pytest.approx(0.05 / 4, rel=0.03)
    assert not np.array_equal(*mlp["up"]["weight"][:2])
    assert np.all(mlp["up"]["bias"] == 0) and np.all(weights["head"]["norm"]["gain"] == 1)


def test_counts_are_the_published_ones():
    assert parameter_count(load_config("gpt2_124m").model) == 124_439_808
    assert parameter_count(load_config("gpt2_1558m").model) == 1_557_611_200
    assert parameter_count(load_config("llama_7b").model) == 6_738_415_616


@pytest.mark.parametrize("preset", preset_names())
def test_flops_follow_megatrons_formula(preset):
    m = load_config(preset).model
    layers, h, gated = m.num_layers, m.hidden_size, 1.5 if m.activation == "swiglu" else 1
    shares = 1 + m.num_query_groups / m.num_attention_heads + (m.seq_length + gated * m.ffn_hidden_size) / h
    assert flops_per_token(m) == pytest.approx(12 * layers * h**2 * (shares + m.vocab_size / (2 * layers * h)))
