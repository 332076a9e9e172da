"""cuDNN's flash attention, whole and as two passes, through JAX's public call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpt.kernels.passes import Masks
from jaxgpt.kernels.spec import AttentionSpec


def cudnn_attention(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks) -> jax.Array:
    asking, asked, _ = masks
    mask = None if asking is None else asking[:, None, :, None] == asked[:, None, None, :]
    window = (spec.window - 1, 0) if spec.window and spec.window < q.shape[1] else None
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=spec.scale, is_causal=True, local_window_size=window, implementation="cudnn"
    )


def forward(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks) -> tuple[jax.Array, jax.Array]:
    return _opened(spec, q, k, v, masks)[:2]


def backward(spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks, *rest: jax.Array) -> Any:
    """Nothing reads this forward call's results, so XLA drops it."""
    output, lse, d_output = rest
    return _opened(spec, q, k, v, masks)[2](output, lse)(d_output)


def _opened(
    spec: AttentionSpec, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks
) -> tuple[jax.Array, jax.Array, Callable[..., Any]]:
    """The output, the log-sum-exp, and a function from two others to the pullback that holds them.

    JAX's `return_residual` won't do: it rounds the log-sum-exp to 16 bits, and silently drops its gradient.
    """
    output, pullback = jax.vjp(lambda q, k, v: cudnn_attention(spec, q, k, v, masks), q, k, v)
    leaves, structure = jax.tree.flatten(pullback)
    made = {n: x for n, x in enumerate(leaves) if not any(x is given for given in (q, k, v))}
    (at_lse,) = (n for n, x in made.items() if x.ndim == 3 and x.dtype == jnp.float32)
    (at_output,) = (n for n, x in made.items() if x.shape == q.shape)

    def holding(output: jax.Array, lse: jax.Array) -> Any:
        return jax.tree.unflatten(structure, [{at_output: output, at_lse: lse}.get(n, x) for n, x in enumerate(leaves)])

    return output, leaves[at_lse], holding
