"""Attention as two passes, forward and backward, and the gradient rule that joins them.

The backward pass is given the output and the log-sum-exp. So the keys may come in several calls, as they do in a ring.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxgpt.kernels.dropout import fold
from jaxgpt.kernels.spec import AttentionSpec


class Masks(NamedTuple):
    """What hides key j from query i, besides j > i and the window."""

    query_documents: Any = None
    """[rows, length], never falling. None for no documents."""
    key_documents: Any = None
    """The same, and at no place above the query's."""
    hashes: Any = None
    """[rows, heads, length]. Weight (i, j) is dropped by `fold(hashes[i], spec.stride * j)`. None for no dropout."""

    @classmethod
    def of(cls, spec: AttentionSpec, documents: Any, keys: Any, positions: jax.Array) -> "Masks":
        """For tokens that attend among themselves."""
        return cls(
            documents, documents, fold(keys[..., None], positions) if spec.dropout and keys is not None else None
        )


class Passes(NamedTuple):
    forward: Callable[..., tuple[jax.Array, jax.Array]]
    """(spec, q, k, v, masks) -> the output, and the fp32 log-sum-exp as [rows, heads, length].

    Both may be anything, even NaN, for a query that sees no key.
    """
    backward: Callable[..., tuple[jax.Array, jax.Array, jax.Array]]
    """(spec, q, k, v, masks, output, log-sum-exp, the output's gradient) -> dq, dk, dv"""

    def __call__(
        self, spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, documents: Any, keys: Any
    ) -> jax.Array:
        return attend(self, spec, q, k, v, Masks.of(spec, documents, keys, jnp.arange(q.shape[1])))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(passes: Passes, spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks) -> jax.Array:
    """The output and its log-sum-exp are named "attention", for a checkpoint policy to keep."""
    return passes.forward(spec, q, k, v, masks)[0]


def _forward(passes: Passes, spec: AttentionSpec, *inputs: Any) -> Any:
    output, lse = (checkpoint_name(x, "attention") for x in passes.forward(spec, *inputs))
    return output, (*inputs, output, lse)


attend.defvjp(_forward, lambda passes, spec, kept, d_output: (*passes.backward(spec, *kept, d_output), None))
