"""Which inputs one output of an extension's block depends on. A wrong answer would otherwise go unseen in training."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt.errors import UserError
from jaxgpt.model.context import make_context
from jaxgpt.model.definition import Layer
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


def check_places(layer: Layer) -> None:
    """Refuse a `per_token` block that goes by where a token stands in its array. Context parallelism changes that."""
    if not (layer.extensions and layer.per_token):
        return

    @jax.jit
    def outputs(key: jax.Array, order: jax.Array) -> jax.Array:
        x = jax.random.normal(key, (1, len(order), layer.config.hidden_size))[:, order]
        context = make_context(layer.config, order[None], kernel=per_token_kernel)
        return layer(_weights(layer, key), x, context, 0).x - x

    places = np.arange(min(layer.config.seq_length, _LONGEST))
    plain, turned = (np.asarray(outputs(jax.random.key(0), order)) for order in (places, places[::-1]))
    if np.abs(plain - turned[:, ::-1]).max() > 1e-3 * np.abs(plain).max():
        raise UserError(
            f"{' and '.join(layer.extensions)} counts positions by itself, and under parallel.context a device has "
            "only some of them. Use context.positions, or register it without per_token=True."
        )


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
