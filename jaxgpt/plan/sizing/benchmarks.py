"""The things that a sweep times, each as a function with the shapes of its arguments.

A block is one tensor rank's share, with no collectives.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgpt.cluster.hardware import compute_capability
from jaxgpt.config import Config
from jaxgpt.kernels.dropout import drop, fold
from jaxgpt.kernels.spec import DTYPES
from jaxgpt.model import counts
from jaxgpt.model.attention import causal_attention
from jaxgpt.model.context import Mode
from jaxgpt.model.fp8 import fp8_format, require_fp8_hardware
from jaxgpt.model.layers import Norm, activate
from jaxgpt.model.loss import split_logits
from jaxgpt.model.parts import Gpt
from jaxgpt.model.recompute import keep_policy
from jaxgpt.parallel.mesh import Layout
from jaxgpt.parallel.strategy import LayerStrategy
from jaxgpt.plan.cost.share import Share, narrowed
from jaxgpt.plan.profiles.measure_model import rows_of
from jaxgpt.train.kernel_choice import checked_attention

_DROPOUT_RATE = 0.1  # its cost is the same at any rate but 0


class Benchmark(NamedTuple):
    function: Callable[..., jax.Array]
    arguments: tuple[Any, ...]
    forward_flops: int
    """Of matmuls. The backward pass has twice as many."""


def matmul_benchmark(precision: str, m: int, n: int, k: int, batch: int | None = None) -> Benchmark:
    stack = () if batch is None else (batch,)
    arguments = tuple(jax.ShapeDtypeStruct((*stack, *shape), DTYPES[precision]) for shape in ((m, k), (k, n)))
    return Benchmark(jnp.matmul, arguments, 2 * (batch or 1) * m * n * k)


def layer_benchmarks(config: Config, tensor: int, rows: int) -> dict[str, Benchmark]:
    """The trainer fuses scores, softmax, dropout and values into `attention`. Apart, they show where its cost lies."""
    own = narrowed(config, tensor)
    model, dtype, gpt = own.model, DTYPES[config.train.precision], Gpt(own.model)
    device = jax.local_devices()[0]
    capability = compute_capability(device)
    require_fp8_hardware(config, device.device_kind, capability)
    choice = checked_attention(own, Mesh(np.array([device]), ("device",)), capability)
    mode = Mode(Layout(), config.train.precision, choice, fp8_format(config))
    share = Share(config.model, config.train.precision, mode.attention.kernel, LayerStrategy(tensor), 1, rows)
    length, hidden, heads, tokens = model.seq_length, model.hidden_size, share.heads, share.tokens

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    weights = jax.tree.map(lambda w: w.update(dtype=dtype) if w.ndim > 1 else w, gpt.block.shapes)

    def module(*path: str) -> tuple[Callable[..., jax.Array], Any]:
        """One of the block's own modules, as a function of just its weights."""
        own_weights = weights[path[0]] if len(path) == 1 else weights[path[0]][path[1]]

        def call(given: Any, x: jax.Array) -> jax.Array:
            inner = given if len(path) == 1 else weights[path[0]] | {path[1]: given}
            found: Any = gpt.block.bind(weights | {path[0]: inner})
            for name in path:
                found = getattr(found, name)
            return found(x) if isinstance(found, Norm) else found(x, mode)

        return call, own_weights

    def linear(*path: str) -> Benchmark:
        call, own_weights = module(*path)
        matrix = own_weights["weight"]
        return Benchmark(call, (own_weights, array(length, matrix.shape[0])), 2 * tokens * matrix.size)

    def layer(weights: Any, x: jax.Array) -> jax.Array:
        return gpt.block.bind(weights)(x, rows_of(own, rows), mode)

    def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return causal_attention(model, q, k, v, rows_of(own, rows), mode)

    def dropout(x: jax.Array) -> jax.Array:
        return drop(x, _DROPOUT_RATE, fold(0, *jnp.indices(x.shape, sparse=True)))

    stream, per_head = array(length, hidden), array(heads, length, model.kv_channels)
    square, square_flops = array(heads, length, length), tokens * counts.attention_flops_per_token(model) // 3
    queries, keys = (array(length, count, model.kv_channels) for count in (heads, model.num_query_groups))
    table = jax.ShapeDtypeStruct((share.vocabulary_rows, hidden), dtype)
    norm, norm_weights = module("attention_norm")
    return {
        "layer": Benchmark(
            jax.checkpoint(layer, policy=keep_policy(config.parallel.recompute, 1)),
            (weights, stream),
            tokens * counts.layer_flops_per_token(model) // 3,
        ),
        "norm": Benchmark(norm, (norm_weights, stream), 0),
        "qkv": linear("attention", "qkv"),
        "attention": Benchmark(attention, (queries, keys, keys), square_flops),
        "scores": Benchmark(lambda q, k: q @ k.mT, (per_head, per_head), square_flops // 2),
        "softmax": Benchmark(lambda x: jax.nn.softmax(x.astype(jnp.float32)).astype(dtype), (square,), 0),
        "dropout": Benchmark(dropout, (square,), 0),
        "values": Benchmark(jnp.matmul, (square, per_head), square_flops // 2),
        "output": linear("attention", "output"),
        "mlp_up": linear("mlp", "up"),
        "activation": Benchmark(
            partial(activate, model.activation), (array(length, model.ffn_hidden_size),) * share.mlp_inputs, 0
        ),
        "mlp_down": linear("mlp", "down"),
        "logits": Benchmark(
            lambda table, x: split_logits(x, table, model.vocab_size, ())[0],
            (table, stream),
            tokens * counts.head_flops_per_token(model) // 3,
        ),
    }
