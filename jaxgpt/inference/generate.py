"""Continuing prompts, a token at a time."""

import logging
from collections.abc import Collection, Iterator, Sequence
from numbers import Integral

import jax
import numpy as np

from jaxgpt.config import ModelConfig
from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.inference.cache import extend, prefill
from jaxgpt.inference.network import Network, padded_length
from jaxgpt.inference.sampling import NOT_FINITE, Sampling
from jaxgpt.util.trees import Tree

logger = logging.getLogger(__name__)

ROWS_PER_REPLICA = 16
MOST_NEW_TOKENS = 1 << 24
LARGEST_BATCH = 1 << 16


def check_sizes(max_new_tokens: int, batch_size: int | None) -> None:
    if not isinstance(max_new_tokens, Integral) or not 0 <= max_new_tokens <= MOST_NEW_TOKENS:
        raise UserError(
            f"The number of new tokens must be 0 or more, and at most {MOST_NEW_TOKENS:,}, not {max_new_tokens!r}."
        )
    if batch_size is not None and not 1 <= batch_size <= LARGEST_BATCH:
        raise UserError(f"The batch size must be 1 or more, and at most {LARGEST_BATCH:,}, not {batch_size}.")


class Generation:
    """Iterate over it for (prompt number, new token) pairs, as they are made. A stop token is not among them.

    A text that outgrows the context is read again from a later start: its last tokens are kept, as many as leave room
    for the tokens still to come, and at least half of the context.
    """

    def __init__(
        self,
        network: Network,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        stop_tokens: Collection[int] = (),
        batch_size: int | None = None,
    ) -> None:
        check_sizes(max_new_tokens, batch_size)
        for prompt in prompts:
            if not len(prompt):
                raise UserError("A prompt is empty, and the tokenizer has no end-of-document token to start from.")
            network.check_ids(np.asarray(prompt))
        network.check_length(max(map(len, prompts), default=0) + max_new_tokens - 1)
        self._network, self._prompts, self._limit = network, prompts, max_new_tokens
        self._sampling, self._stop_tokens = sampling, stop_tokens
        self._batch_size = min(batch_size or ROWS_PER_REPLICA * network.replicas, max(len(prompts), 1))
        self.finished: set[int] = set()
        """The prompts that get no more tokens. The caller may add to it."""
        if long := [len(prompt) for prompt in prompts if len(prompt) > network.context]:
            logger.warning(
                "%d of %d prompts are longer than the model's context of %d tokens (up to %d), so only their last %d "
                "tokens are read.",
                *(len(long), len(prompts), network.context, max(long), self._kept(0)),
            )

    def __iter__(self) -> Iterator[tuple[int, int]]:
        by_length = sorted(range(len(self._prompts)), key=lambda number: -len(self._prompts[number]))
        for first in range(0, len(by_length), self._batch_size):
            numbers = by_length[first : first + self._batch_size]
            yield from self._batch(numbers)
            self.finished.update(numbers)

    def _kept(self, step: int) -> int:
        context = self._network.context
        return context - min(max(self._limit - step - 1, 0), context // 2)

    def _batch(self, numbers: list[int]) -> Iterator[tuple[int, int]]:
        network, context = self._network, self._network.context
        replicas = network.replicas
        rows = padded_length(-(-len(numbers) // replicas), 1, -(-self._batch_size // replicas)) * replicas
        texts = [list(self._prompts[number]) for number in numbers] + [[0] for _ in range(rows - len(numbers))]
        capacity = padded_length(len(texts[0]) + self._limit - 1, 64, context)
        row_numbers, cache = np.resize(np.array(numbers, np.int32), rows), None
        for step in range(self._limit):
            if cache is None or not network.per_token or max(map(len, texts)) > context:
                texts = [text[-self._kept(step) :] if len(text) > context else text for text in texts]
                width, cache = padded_length(max(map(len, texts)), 16, capacity), None
                tokens = np.array([text + [0] * (width - len(text)) for text in texts], np.int32)
                logits, cache = prefill(network, tokens, np.array(list(map(len, texts)), np.int32), capacity)
            else:
                last, positions = np.array([(text[-1], len(text) - 1) for text in texts], np.int32).T
                logits, cache = extend(network, cache, last, positions)
            chosen = self._sampling.choose(logits, row_numbers, step).tolist()
            for number, text, token in zip(numbers, texts, chosen, strict=False):
                if number in self.finished:
                    continue
                if token == NOT_FINITE:
                    raise network.not_finite()
                if token in self._stop_tokens:
                    self.finished.add(number)
                else:
                    text.append(token)
                    yield number, token
            if self.finished.issuperset(numbers):
                return


def sample_text(model: ModelConfig, weights: Tree, tokenizer: Tokenizer, tokens: int, seed: int) -> str:
    """Text from the start of a document or a line, on one device, to show what a run has learnt."""
    network = Network(model, jax.device_get(weights), devices=jax.local_devices()[:1])
    # A run on plain text has never seen an end-of-document token, but every run has seen a new line.
    prompt = list(tokenizer.start_tokens) or tokenizer.encode("\n") or [tokenizer.eod or 0]
    generation = Generation(network, [prompt], tokens, Sampling(temperature=0.8, top_k=40, seed=seed))
    return tokenizer.decode([token for _, token in generation])
