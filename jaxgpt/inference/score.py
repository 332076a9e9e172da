"""Log-probabilities of given tokens.

Texts are grouped by length, in powers of two, and short ones share a row behind document masks. So one program
usually serves a whole task, little of a batch is padding, and the head runs only where a token is scored.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpt.cluster.host_memory import spare_memory_bytes
from jaxgpt.errors import UserError
from jaxgpt.inference.network import Network, padded_length
from jaxgpt.model.loss import cross_entropy
from jaxgpt.parallel import sbp
from jaxgpt.util.trees import Tree

SHORTEST_ROW = 256
MOST_BATCH_TOKENS = 1 << 20
_UNSCORED = -1


class Request(NamedTuple):
    """Score the last `targets` of `tokens`. At most the model's context, plus one, of them are read."""

    tokens: np.ndarray
    targets: int


class Scores(NamedTuple):
    log_probabilities: np.ndarray
    is_greedy: np.ndarray
    """Whether each target is the arg-max."""


def all_logits(network: Network, tokens: np.ndarray) -> np.ndarray:
    """[rows, length] -> [rows, length, vocabulary]"""
    rows, length = tokens.shape
    if (size := 4 * rows * length * network.config.vocab_size) > spare_memory_bytes() // 2:  # they are copied once
        raise UserError(
            f"The logits of {rows:,} rows of {length:,} tokens take {size / 2**30:,.1f} GiB, over half of the "
            "free memory. Ask for fewer rows at a time."
        )
    network.check_ids(tokens)
    network.check_length(length)
    room = [(0, -rows % network.replicas), (0, padded_length(length, 16, network.context) - length)]
    logits = network.run(_all_logits, np.pad(tokens.astype(np.int32), room), outputs=network.by_rows)
    return np.array(np.asarray(logits)[:rows, :length])


def _all_logits(network: Network, weights: Tree, _: None, tokens: jax.Array) -> jax.Array:
    context = network.make_context(jnp.arange(tokens.shape[1])[None])
    return network.logits(weights, network.gpt(weights, tokens, context)[0], context)


def windows(length: int, first: int, context: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, stop, targets) for requests that score each of the tokens from `first` to `length` exactly once."""
    done = first
    while done < length:
        stop = min(max(done + stride, context + 1), length)
        yield max(stop - context - 1, 0), stop, stop - done
        done = stop


def score_continuations(
    network: Network,
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
    batch_tokens: int | None = None,
    advance: Callable[[float], object] = lambda _: None,
) -> list[Scores]:
    """Score each (context, continuation). What is too long loses its start, or is scored a context at a time."""
    requests, owners = [], []
    for number, (context, continuation) in enumerate(pairs):
        if not len(context):
            raise UserError("A context is empty, and the tokenizer has no end-of-document token to start from.")
        tokens = np.array([*context, *continuation], np.int64)
        for start, stop, targets in windows(len(tokens), len(context), network.context, network.context):
            requests.append(Request(tokens[start:stop], targets))
            owners.append(number)
    parts = [[Scores(np.zeros(0), np.zeros(0, bool))] for _ in pairs]
    found = score(network, requests, batch_tokens, lambda count: advance(count * len(pairs) / len(requests)))
    for number, scores in zip(owners, found, strict=True):
        parts[number].append(scores)
    return [Scores(*map(np.concatenate, zip(*part, strict=True))) for part in parts]


def check_batch_tokens(tokens: int | None) -> None:
    if tokens is not None and not (isinstance(tokens, Integral) and 1 <= tokens <= MOST_BATCH_TOKENS):
        raise UserError(f"The tokens in a batch must be 1 or more, and at most {MOST_BATCH_TOKENS:,}, not {tokens!r}.")


def score(
    network: Network,
    requests: Sequence[Request],
    batch_tokens: int | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> list[Scores]:
    """`batch_tokens` is what one replica reads at once. `advance` is told how many more requests are done."""
    check_batch_tokens(batch_tokens)
    groups = defaultdict(list)
    for number, request in enumerate(requests):
        network.check_ids(request.tokens)
        network.check_length(len(request.tokens) - 1)
        groups[padded_length(len(request.tokens) - 1, SHORTEST_ROW, network.context)].append(number)
    results: dict[int, Scores] = {}
    for length, numbers in sorted(groups.items(), reverse=True):  # the longest first: it may not fit in memory
        lengths = {number: len(requests[number].tokens) - 1 for number in numbers}
        rows = _pack(lengths, length) if network.per_token else [[number] for number in numbers]
        most = _most_rows(network, batch_tokens, length)
        size = padded_length(-(-len(rows) // network.replicas), 1, most) * network.replicas
        is_sparse = sum(requests[number].targets for number in numbers) * 8 < len(rows) * length
        chunk = min(32 if is_sparse else 512, size // network.replicas * length)
        for first in range(0, len(rows), size):
            found = _score_rows(network, requests, rows[first : first + size], (size, length), chunk)
            results |= found
            advance(len(found))
    return [results[number] for number in range(len(requests))]


def token_losses(
    network: Network, rows: np.ndarray, documents: jax.Array | None, positions: jax.Array, batch_tokens: int | None
) -> np.ndarray:
    """Of every token but the first in training's rows, finite or not."""
    check_batch_tokens(batch_tokens)
    network.check_ids(rows)
    count, length = len(rows), rows.shape[1] - 1
    if length > network.context:
        raise UserError(f"These samples have {length} tokens, and the model's context is {network.context}.")
    size = min(-(-count // network.replicas), _most_rows(network, batch_tokens, length)) * network.replicas
    columns = rows[:, :-1], np.int32(0) if documents is None else documents, positions, rows[:, 1:]
    arrays = [np.pad(np.broadcast_to(each, (count, length)), [(0, -count % size), (0, 0)]) for each in columns]
    how = {"outputs": network.by_rows, "chunk": min(512, length), "packed": documents is not None}
    batches = ([each[first : first + size] for each in arrays] for first in range(0, count, size))
    return np.concatenate([network.run(_score, *batch, **how)[0] for batch in batches])[:count]


def _most_rows(network: Network, batch_tokens: int | None, length: int) -> int:
    return max((batch_tokens or (2048 if network.platform == "cpu" else 16384)) // length, 1)


def _pack(lengths: dict[int, int], room: int) -> list[list[int]]:
    """Each row takes the longest text that is left, then the shortest while two more fit, then the best fit."""
    left = sorted((length, number) for number, length in lengths.items())
    rows: list[list[int]] = []
    while left:
        rows.append([])
        free = room
        while fitting := bisect.bisect(left, (free + 1,)):
            length, number = left.pop(0 if rows[-1] and free >= 2 * left[0][0] else fitting - 1)
            rows[-1].append(number)
            free -= length
    return rows


def _score_rows(
    network: Network, requests: Sequence[Request], rows: list[list[int]], shape: tuple[int, int], chunk: int
) -> dict[int, Scores]:
    tokens, starts, labels = np.zeros(shape, np.int32), np.zeros(shape, bool), np.full(shape, _UNSCORED, np.int32)
    places = {}
    for row, numbers in enumerate(rows):
        end = 0
        for number in numbers:
            text, targets = requests[number]
            start, end = end, end + len(text) - 1
            places[number] = row, slice(end - targets, end)
            tokens[row, start:end], labels[places[number]], starts[row, start] = text[:-1], text[-targets:], True
    documents = np.maximum(starts.cumsum(axis=1, dtype=np.int32) - 1, 0)
    is_packed = shape[1] <= SHORTEST_ROW  # longer rows hold one text, and attention is faster with no mask
    columns = np.arange(shape[1], dtype=np.int32)
    arrays = tokens, documents, columns - np.maximum.accumulate(starts * columns, axis=1), labels
    found = network.run(_score, *arrays, outputs=network.by_rows, chunk=chunk, packed=is_packed)
    losses, is_greedy = jax.device_get(found)
    if not np.isfinite(losses).all():
        raise network.not_finite()
    return {number: Scores(-losses[place].astype(np.float64), is_greedy[place]) for number, place in places.items()}


def _score(
    network: Network,
    weights: Tree,
    _: None,
    tokens: jax.Array,
    documents: jax.Array,
    positions: jax.Array,
    labels: jax.Array,
    chunk: int,
    packed: bool,
) -> tuple[jax.Array, jax.Array]:
    config, axes = network.config, network.layout.tensor
    context = network.make_context(positions, documents=documents if packed else None)
    x, labels = network.gpt(weights, tokens, context)[0].reshape(tokens.size, -1), labels.ravel()
    (places,) = jnp.nonzero(labels != _UNSCORED, size=labels.size + chunk, fill_value=labels.size)

    def one_chunk(number: jax.Array, found: Any) -> Any:
        at = lax.dynamic_slice_in_dim(places, number * chunk, chunk)
        logits, ids = network.gpt.logits(weights, x[at], context)
        losses, _ = cross_entropy(logits, labels[at], axes)
        is_best = logits == sbp.maximum(logits.max(axis=-1), axes)[:, None]
        best = -sbp.maximum(jnp.where(is_best, -ids, -config.vocab_size).max(axis=-1), axes)  # a tie: the lowest id
        return found[0].at[at].set(losses, mode="drop"), found[1].at[at].set(best == labels[at], mode="drop")

    chunks = sbp.maximum(-(-(labels != _UNSCORED).sum() // chunk), network.layout.data)
    losses, is_greedy = lax.fori_loop(0, chunks, one_chunk, (jnp.zeros(labels.size), jnp.zeros(labels.size, bool)))
    return losses.reshape(tokens.shape), is_greedy.reshape(tokens.shape)
