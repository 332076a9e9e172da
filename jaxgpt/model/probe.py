"""Which inputs one output of an extension's block depends on. A wrong answer would otherwise go unseen in training."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt.config import ModelConfig
from jaxgpt.errors import UserError
from jaxgpt.kernels.spec import AttentionSpec
from jaxgpt.model.context import make_context
from jaxgpt.model.definition import Layer
from jaxgpt.model.gpt import Gpt
from jaxgpt.model.trace import per_token_kernel, trace_layer
from jaxgpt.util.trees import Tree

logger = logging.getLogger(__name__)

_LONGEST = 256
_ATTEND_KEYS = ("sliding_window", "attention_softcap", "attention_scale")


def check_dependencies(layer: Layer, has_documents: bool) -> None:
    """Refuse a block that mixes rows, reads later positions, or is not as `per_token` as it declares."""
    length, name = min(layer.config.seq_length, _LONGEST), " and ".join(layer.extensions)
    place = length // 2
    reads = _reads(layer, length, place, has_documents)
    if reads[1].any():
        raise UserError(
            f"{name} mixes the rows of a batch, so its results would change with the layout. Keep them apart."
        )
    if reads[0, place + 1 :].any():
        raise UserError(f"{name} reads later positions, and so sees the token that it is to predict. Make it causal.")
    if reads[0, :place].any() and layer.per_token:
        raise UserError(f"{name} mixes positions outside context.attend. Register it without per_token=True.")
    if reads[0, :place].any() and has_documents:
        logger.warning("%s reads across documents, in spite of data.reset_attention_mask. See context.documents.", name)
    if (asked := [key for key in _ATTEND_KEYS if getattr(layer.config, key)]) and not trace_layer(layer).attention:
        logger.warning(
            "%s never calls context.attend, so it must obey model.%s by itself.", name, " and model.".join(asked)
        )


def context_obstacle(model: ModelConfig) -> str | None:
    """Why the model's layers would go wrong if each device had only some positions."""
    for layer in Gpt(model).kinds:
        if layer.extensions and layer.per_token and _counts_positions(layer):
            return (
                f"{' and '.join(layer.extensions)} counts positions by itself, and under parallel.context a device has "
                "only some of them. Use context.positions and config.seq_length, or register it without per_token=True."
            )
    return None


@functools.cache
def _counts_positions(layer: Layer) -> bool:
    """Whether every second token, taken alone, comes out otherwise than in its whole row."""
    length = max(min(layer.config.seq_length, _LONGEST), 2)

    def kernel(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, *_: object) -> jax.Array:
        return q + jnp.repeat(k + v, q.shape[2] // k.shape[2], axis=2)

    @jax.jit
    def branch(key: jax.Array, places: jax.Array) -> jax.Array:
        x = jax.random.normal(key, (1, length, layer.config.hidden_size))[:, places]
        with jax.default_matmul_precision("highest"):
            return layer(_weights(layer, key), x, make_context(layer.config, places[None], kernel=kernel), 0).x - x

    try:
        whole, half = (np.asarray(branch(jax.random.key(0), np.arange(step - 1, length, step))) for step in (1, 2))
    except (TypeError, ValueError):  # JAX's errors for shapes that don't match: it is built for one length
        return True
    return bool(np.abs(half - whole[:, 1::2]).max() > 1e-3 * np.abs(whole).max())


def _weights(layer: Layer, key: jax.Array) -> Tree:
    """Off their initial values, since a weight that starts at zero would hide a path."""
    return jax.tree.map(lambda w: w + 0.02 * jax.random.normal(key, w.shape), layer.initial_weights(key))


@functools.cache
def _reads(layer: Layer, length: int, place: int, has_documents: bool) -> np.ndarray:
    """[2 rows, length]: where the first row's output at `place`, which starts a document, has a gradient."""

    @jax.jit
    def gradient(key: jax.Array) -> jax.Array:
        positions = jnp.arange(length)[None]
        documents = (positions >= place).astype(jnp.int32).repeat(2, axis=0) if has_documents else None
        context = make_context(layer.config, positions, documents=documents, kernel=per_token_kernel)
        weights = _weights(layer, key)
        x, along = jax.random.normal(key, (2, 2, length, layer.config.hidden_size))
        return jax.grad(lambda x: (along * layer(weights, x, context, 0).x)[0, place].sum())(x)

    sizes = np.abs(gradient(jax.random.key(0))).max(axis=-1)
    return sizes > 1e-5 * sizes.max()  # a convolution by FFT leaves rounding everywhere
