"""What XLA's GPU compiler makes of scoring and generation, for H100s that are not there."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jaxgpt.cluster.targets import Target
from jaxgpt.config import load_config
from jaxgpt.explain.compiling import WITHOUT_DRIVER
from jaxgpt.inference.cache import extend, prefill
from jaxgpt.inference.network import Network
from jaxgpt.inference.score import Request, score
from jaxgpt.model.gpt import Gpt

pytestmark = pytest.mark.h100

LAYERS = 2


class Compiled(Exception):
    """Carries a program that can't be run."""


@pytest.fixture
def network(monkeypatch):
    """Tensor 2 x data 2, with grouped queries. Its weights are only shapes, and a call ends at its compiled program."""

    def shape_only(shape, sharding, read):
        return jax.ShapeDtypeStruct(shape, read(...).dtype, sharding=sharding)

    def compile_only(function, compiler_options=None, **options):
        if compiler_options is None:
            return jit(function, **options)

        def call(*arguments):
            raise Compiled(jit(function, **options).lower(*arguments).compile(compiler_options | WITHOUT_DRIVER))

        return call

    shape = {"num_layers": LAYERS, "hidden_size": 256, "num_attention_heads": 4, "num_query_groups": 2}
    settings = {f"model.{key}": value for key, value in (shape | {"seq_length": 1024, "vocab_size": 1000}).items()}
    config, jit = load_config("llama_7b", settings).model, jax.jit
    monkeypatch.setattr(jax, "make_array_from_callback", shape_only)
    monkeypatch.setattr(jax, "jit", compile_only)
    weights = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), Gpt(config).logical_shapes())
    return Network(config, weights, tensor=2, precision="bf16", devices=Target.parse("h100:4").devices())


def compiled(function, *arguments):
    with pytest.raises(Compiled) as caught:
        function(*arguments)
    return caught.value.args[0]


def cudnn_calls(program):
    return [line for line in program.as_text().splitlines() if 'custom_call_target="__cudnn$fmha' in line]


@pytest.mark.parametrize(("length", "masked"), [(100, True), (1000, False)], ids=["short texts", "a long text"])
def test_scoring_calls_cudnn_once_a_layer_and_masks_only_shared_rows(network, length, masked):
    calls = cudnn_calls(compiled(score, network, [Request(np.arange(length), 5)] * 4))
    assert [("Bias" in call) for call in calls] == [masked] * LAYERS


def test_a_prompt_is_read_by_cudnn_and_the_cache_is_updated_in_place(network):
    ones = np.ones(2, np.int32)
    reading = compiled(prefill, network, np.zeros((2, 16), np.int32), ones, 64)
    assert len(cudnn_calls(reading)) == LAYERS
    by_heads = NamedSharding(network.mesh, network.by_heads)
    cache = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_heads), reading.out_info[1])
    cache_bytes = LAYERS * 2 * 64 * network.config.kv_channels * 2  # one row and one group on each device
    assert compiled(extend, network, cache, ones, ones).memory_analysis().alias_size_in_bytes == cache_bytes
