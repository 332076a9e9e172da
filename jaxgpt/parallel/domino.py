"""Domino: pieces of a micro-batch take turns, so that one's collectives run behind another's matmuls.

A layer is written as a generator that yields between its phases, which alternate: communicate, compute,
communicate... With each piece one phase behind the last, every round holds both kinds, independent of each other. A
barrier ends the round. Without it XLA merges the pieces' collectives into one, and nothing overlaps. The barriers'
gradients are barriers too, so the backward pass has the same rounds in reverse.
"""

from collections.abc import Generator, Sequence

import jax
from jax import lax

Phases = Generator[jax.Array, jax.Array, jax.Array]


def interleave(pieces: Sequence[Phases]) -> list[jax.Array]:
    """Run the generators to their ends, and return what they return."""
    waiting = list(enumerate(pieces))
    running: dict[int, jax.Array] = {}
    results: dict[int, jax.Array] = {}
    while waiting or running:
        for number, value in list(running.items()):
            try:
                running[number] = pieces[number].send(value)
            except StopIteration as end:
                results[number] = end.value
                del running[number]
        if waiting:
            number, piece = waiting.pop(0)
            running[number] = next(piece)
        if running and len(running) + len(results) > 1:
            running, results = lax.optimization_barrier((running, results))
    return [results[number] for number in range(len(pieces))]
