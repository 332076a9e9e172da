"""Every use of a private part of JAX. tests/test_jax_internals.py pins each, on both ends of the supported range."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as _cudnn
from jax._src.distributed import global_state as distributed_state

__all__ = ["cudnn_checks_for", "cudnn_packed_attention", "distributed_state"]


@contextlib.contextmanager
def cudnn_checks_for(capability: float | None) -> Iterator[None]:
    """JAX checks attention's shapes against the local GPU. When we compile without one, it must check the target."""
    if capability is None or jax.default_backend() == "gpu":
        yield
        return
    with mock.patch.object(_cudnn, "check_compute_capability", lambda needed: capability >= float(needed)):
        yield


def cudnn_packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, starts: jax.Array
) -> jax.Array:
    """Causal attention within each row's documents. `lengths` is [rows, n], `starts` [rows, n + 1]; -1 fills both."""
    if jax.__version_info__ < (0, 12, 1):  # these find the keys' offsets from the number of query heads
        k, v = (x.repeat(q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    return _cudnn.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=starts,
        kv_offsets=starts,
        scale=q.shape[-1] ** -0.5,
        mask_type=_cudnn.MaskType.PADDING_CAUSAL,
    )
