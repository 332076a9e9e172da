"""LAMBADA: predict the last word of each passage."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgpt.data.documents import DocumentReader, expand, format_of
from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.inference.network import Network
from jaxgpt.inference.perplexity import perplexity
from jaxgpt.inference.score import Scores, score_continuations
from jaxgpt.inference.text import split_pair


def read_passages(path: str, key: str = "text") -> list[str]:
    passages = []
    for file in expand([path]):
        for document in DocumentReader([key]).read(file, "parquet" if format_of(file) == "parquet" else "jsonl"):
            passages.append("".join(document.blocks).rstrip())
            if not re.search(r"\S.* ", passages[-1], re.DOTALL):
                raise UserError(f"{document.place}: a passage needs a space before its last word. Remove the line.")
    if not passages:
        raise UserError(f'{path} has no passages. Each line must be an object like {{"{key}": "..."}}.')
    return passages


def evaluate_lambada(
    network: Network,
    tokenizer: Tokenizer,
    passages: Sequence[str],
    batch_tokens: int | None = None,
    advance: Callable[[float], object] = lambda _: None,
    start_tokens: Sequence[int] = (),
) -> dict[str, dict[str, Any]]:
    """The results of both modes, which nearly always read the same tokens and so share one pass."""
    pairs = [split_pair(tokenizer, text[: text.rindex(" ")], text[text.rindex(" ") :]) for text in passages]
    last_token_pairs = []
    for number, whole in enumerate(tokenizer.encode_batch(passages)):
        if not all(pairs[number]):
            raise UserError(f"The tokenizer gives no token for the context or the last word of passage {number + 1}.")
        is_same = whole == pairs[number][0] + pairs[number][1]
        last_token_pairs.append(number if is_same else len(pairs))
        pairs += [] if is_same else [(whole[:-1], whole[-1:])]
    pairs = [([*start_tokens, *context], word) for context, word in pairs]
    scores = score_continuations(network, pairs, batch_tokens, lambda done: advance(done * len(passages) / len(pairs)))
    last_tokens = [Scores(*(part[-1:] for part in scores[number])) for number in last_token_pairs]
    return {"strict": _summary(scores[: len(passages)]), "last-token": _summary(last_tokens)}


def _summary(scores: Sequence[Scores]) -> dict[str, Any]:
    correct = sum(bool(each.is_greedy.all()) for each in scores)
    loss = -float(np.mean([each.log_probabilities.sum() for each in scores]))
    return {"correct": correct, "total": len(scores), "accuracy": correct / len(scores), "perplexity": perplexity(loss)}
