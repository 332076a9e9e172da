"""A step's figures by layer: the norms of gradients and of updates, and the RMS of activations.

Each gives NAME/embedding, NAME/head, and NAME/layer, which is a vector in the layers' order.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpt.model.context import Context
from jaxgpt.model.layers import flat
from jaxgpt.model.storage import Storage
from jaxgpt.parallel.split_gradient import Sums
from jaxgpt.util.trees import Tree

BY_LAYER = ("grad_norm/", "update_norm/", "activation_rms/")
"""How their names start."""
SQUARES = "activation_squares"
"""Among a step's sums, the mean squares of the outputs of the embedding, of each layer and of the head's norm."""


@jax.named_scope("diagnostics")
def norms_by_layer(name: str, stored: Tree, storage: Storage) -> dict[str, jax.Array]:
    """Of a tree that is laid out like the weights. Leaves that are None count as zero."""

    def squares(part: Tree, rows: tuple[int, ...] = ()) -> jax.Array:
        each = [jnp.square(leaf).sum(axis=range(len(rows), leaf.ndim)) for leaf in jax.tree.leaves(part)]
        return sum(each, jnp.zeros(rows))

    numbers = [segment.numbers.ravel() for segment in storage.segments]
    rows = jnp.concatenate([squares(stack, own.shape) for stack, own in zip(stored["layers"], numbers, strict=True)])
    in_order = np.argsort(np.concatenate(numbers))[-len(storage.gpt.layers) :]  # empty places are -1, and sort first
    return _roots(name, squares(stored["embedding"]), rows[in_order], squares(stored["head"]))


@jax.named_scope("diagnostics")
def activation_squares(x: jax.Array, context: Context, place: jax.Array | int) -> Sums:
    """This device's part of one entry of SQUARES. A layer's number is the place of its input."""
    if context.token_weights is None:
        return {}
    by_token = jnp.square(flat(x).astype(jnp.float32)).mean(axis=-1).reshape(x.shape[:2])
    places = jnp.arange(context.config.num_layers + 2)
    return {SQUARES: jnp.where(places == place, context.weighted_sum(by_token), 0)}


def activation_rms(squares: jax.Array) -> dict[str, jax.Array]:
    return _roots("activation_rms", squares[0], squares[1:-1], squares[-1])


def _roots(name: str, embedding: jax.Array, layers: jax.Array, head: jax.Array) -> dict[str, jax.Array]:
    parts = {"embedding": embedding, "layer": layers, "head": head}
    return {f"{name}/{part}": jnp.sqrt(squares) for part, squares in parts.items()}
