"""Which document of its row each token belongs to, and its position."""

import jax
import jax.numpy as jnp

from jaxgpt.config import DataConfig


def documents_and_positions(inputs: jax.Array, data: DataConfig, eod_token: int) -> tuple[jax.Array | None, jax.Array]:
    """For [rows, length], with any marks of conversations. There are no documents where attention ignores them."""
    documents, positions = None, jnp.arange(inputs.shape[-1])[None]
    if data.reset_attention_mask or data.reset_position_ids:
        numbers = document_numbers(inputs, eod_token)
        positions = positions_in_documents(numbers) if data.reset_position_ids else positions
        documents = numbers if data.reset_attention_mask else None
    if data.chat:
        starts = inputs < 0
        numbers = jnp.cumsum(starts, axis=-1, dtype=jnp.int32) - 1
        positions = jnp.where(starts[:, :1], positions_in_documents(numbers), positions)
        documents = jnp.where(starts[:, :1], numbers, 0 if documents is None else documents)
    return documents, positions


def document_numbers(tokens: jax.Array, eod_token: int) -> jax.Array:
    """A document ends with its end-of-document token."""
    is_end = tokens == eod_token
    return jnp.cumsum(is_end, axis=-1, dtype=jnp.int32) - is_end


def positions_in_documents(documents: jax.Array) -> jax.Array:
    places = jnp.arange(documents.shape[-1])
    starts = jnp.where(documents != jnp.roll(documents, 1, axis=-1), places, 0)
    return places - jax.lax.cummax(starts, axis=documents.ndim - 1)
