"""The attention mask as ranges, from which a kernel knows which blocks to skip and which to mask.

Causality, a window and documents each leave a token one unbroken run of positions, with the token itself at one end.
So one number for each token describes all three, and a block's work is a walk away from the diagonal.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

BLOCK = 64
"""Positions in a block of queries or of keys: the height of one wgmma."""
WIDEST_FOR_ONE_WALK = 128
"""Beyond this head size, a thread's 255 registers can't hold its share of both dk and dv, so keys walk twice."""


class Ranges(NamedTuple):
    """Step 0 of a block's walk is the tile on the diagonal. Queries walk to earlier blocks, and keys to later ones."""

    bounds: jax.Array
    """[rows, length]: the far end of each token's run, inclusive."""
    steps: jax.Array
    """[rows, blocks]: the length of the walk, at least 1. Every tile beyond it is wholly masked."""
    unmasked: jax.Array
    """[rows, blocks]: steps 1 to this one, inclusive, meet tiles with nothing to mask."""


def key_ranges(rows: int, length: int, window: int | None, query_documents: Any, key_documents: Any) -> Ranges:
    """The keys that each query sees. `length` is a multiple of the block. A run is empty if its bound lies ahead."""
    positions = lax.broadcasted_iota(jnp.int32, (rows, length), 1)
    first = jnp.maximum(positions - min(window or length, length) + 1, 0)
    if query_documents is not None:
        opening = jax.vmap(partial(jnp.searchsorted, method="scan_unrolled"))(key_documents, query_documents)
        first = jnp.maximum(first, opening)
    # Bounds never fall, so a block's first query sees furthest back, and its last the least far.
    behind = jnp.maximum(positions[:, ::BLOCK, None] - first.reshape(rows, -1, BLOCK), 0)
    return Ranges(first, 1 + (behind[..., 0] + BLOCK - 1) // BLOCK, behind[..., -1] // BLOCK)


def query_ranges(rows: int, length: int, window: int | None, query_documents: Any, key_documents: Any) -> Ranges:
    """The queries that see each key, which are the keys that it would see if the row were read backwards."""
    mirrored = (None if x is None else -x[:, ::-1] for x in (key_documents, query_documents))
    bounds, steps, unmasked = (x[:, ::-1] for x in key_ranges(rows, length, window, *mirrored))
    return Ranges(length - 1 - bounds, steps, unmasked)
