"""What a packed row of conversations says of each token, in the two bits of an int32 that no id reaches.

A row whose first token has no `STARTS` is plain text, so one batch may hold both kinds.
"""

from typing import TypeVar

STARTS = -(1 << 31)
"""The token is the first of a conversation, or of the padding that ends a row."""
UNSCORED = 1 << 30
"""No loss falls on predicting the token."""

Tokens = TypeVar("Tokens")


def ids_of(tokens: Tokens) -> Tokens:
    """Without their marks. For NumPy's arrays and JAX's."""
    return tokens & (UNSCORED - 1)  # type: ignore[operator]
