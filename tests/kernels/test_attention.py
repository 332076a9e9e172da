"""The attention kernels against the dense formula, and the check that a run makes of one. cuDNN and flash attention
have stand-ins here, so this tests the code around them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgpt.kernels.attention import BLOCKWISE, KERNELS, Blockwise
from jaxgpt.kernels.blockwise import blockwise_passes
from jaxgpt.kernels.check import find_fault
from jaxgpt.kernels.spec import AttentionSpec
from tests.kernels.reference import dense_attention
from tests.kernels.stand_ins import stand_in_for_gpu
from tests.layouts import largest_difference

SPEC = AttentionSpec(8, 22, "fp32", scale=0.3)
DOCUMENTS = np.array([[0] * 4 + [1] * 9 + [2] * 9, [0] * 21 + [1]], np.int32)
KEYS = np.arange(12, dtype=np.uint32).reshape(2, 6)


def inputs(dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.normal(size=(2, SPEC.length, heads, 8)).astype(dtype) for heads in (6, 2, 2, 6)]


def with_gradients(attend, dtype=np.float32):
    def run(q, k, v, dy):
        y, pullback = jax.vjp(attend, q, k, v)
        return y, pullback(dy.astype(y.dtype))

    return jax.tree.map(lambda x: np.asarray(x, np.float32), jax.jit(run)(*inputs(dtype)))


@pytest.mark.parametrize(
    ("block", "features", "masks"),
    [
        (22, {}, ()),
        (8, {}, ()),
        (4, {"window": 5}, ()),
        (4, {"window": 6, "softcap": 1.5, "dropout": 0.3}, (DOCUMENTS, KEYS)),
    ],
)
def test_blockwise_attention_matches_the_dense_formula(block, features, masks):
    spec = dataclasses.replace(SPEC, **features)
    found = with_gradients(lambda *qkv: blockwise_passes(block)(spec, *qkv, *masks or (None, None)))
    assert largest_difference(found, with_gradients(lambda *qkv: dense_attention(spec, *qkv, *masks))) < 1e-5


def test_blockwise_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        gradient = jax.jit(jax.grad(lambda *qkv: blockwise_passes()(SPEC, *qkv, None, None).sum(), (0, 1, 2)))
        return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) <= 4 * temporary_bytes(8192)


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_follows_the_description_and_hides_a_document_from_the_next(name, monkeypatch):
    stand_in_for_gpu(monkeypatch.setattr)
    spec = dataclasses.replace(SPEC, precision="bf16", window=7, documents=True)
    attend = jax.jit(functools.partial(KERNELS[name], spec, documents=DOCUMENTS, keys=None))
    expected = with_gradients(lambda *qkv: dense_attention(spec, *qkv, DOCUMENTS), jnp.bfloat16)
    assert largest_difference(with_gradients(attend, jnp.bfloat16), expected) < 2e-2
    qkv = inputs(jnp.bfloat16)[:3]
    altered = [np.where((DOCUMENTS == 0)[..., None, None], -x, x) for x in qkv]
    np.testing.assert_array_equal(attend(*altered)[DOCUMENTS > 0], attend(*qkv)[DOCUMENTS > 0])


class Faulty(Blockwise):
    def __init__(self, attend):
        self.attend = attend

    def __call__(self, *arguments):
        return self.attend(*arguments)


def late_keys_get_no_gradient(spec, q, k, v, *masks):
    k = jnp.where(jnp.arange(k.shape[1])[:, None, None] < 128, k, jax.lax.stop_gradient(k))
    return BLOCKWISE(spec, q, k, v, *masks)


@pytest.mark.parametrize(
    ("attend", "fault"),
    [
        (BLOCKWISE, None),
        (lambda spec, q, k, v, documents, keys: BLOCKWISE(spec, q, k, v, None, keys), "gave a wrong output"),
        (lambda spec, q, k, v, documents, keys: BLOCKWISE(spec, q, k, v, documents, keys + 1), "gave a wrong output"),
        (lambda *arguments: BLOCKWISE(*arguments).at[0, 99, 0, 0].set(np.nan), "gave a wrong output"),
        (late_keys_get_no_gradient, "gave a wrong dk"),
        (lambda *_: 1 / 0, "failed (ZeroDivisionError: division by zero)"),
    ],
)
def test_the_check_names_a_planted_fault(attend, fault):
    spec = AttentionSpec(8, 170, "bf16", scale=0.3, documents=True, dropout=0.1)
    found = find_fault(Faulty(attend), spec, 1, jax.devices()[0])
    assert found is None if fault is None else found.startswith(fault)
