"""What decides a tokenizer's ids, in one form whichever files it was read from."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers

from jaxgpt.data.sentencepiece_backend import SPACE

# Files spell the handling of spaces and of unknown characters in several ways, so it is compared by its effect.
_SPACE_STEPS = (
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
)
_BY_EFFECT = ("unk_token", "unk_id", "fuse_unk", "byte_fallback")
_WITHOUT_EFFECT = ("trim_offsets", "dropout")


def rules_of(backend: tokenizers.Tokenizer) -> Any:
    """The merges or scores, the normaliser, the pre-tokenizer, and how added tokens are matched, as JSON."""
    definition = json.loads(backend.to_str())
    model, added = definition["model"], definition["added_tokens"]
    special = {token["content"] for token in added if token["special"]}
    vocabulary, merges = model.pop("vocab"), model.pop("merges", [])
    merges = [pair for pair in merges if "".join(pair) not in special]
    # Converters from SentencePiece disagree on the order of ties: the ways to make one piece, and runs of spaces.
    order = dict.fromkeys(piece for piece in map("".join, merges) if piece.strip(SPACE))
    pieces = vocabulary if model["type"] == "Unigram" else []
    scores = [float(np.float32(score)) for piece, score in pieces if piece not in special]
    spans_words = any(SPACE in piece[1:] for piece in backend.get_vocab())
    return [
        _stated({key: value for key, value in model.items() if key not in _BY_EFFECT}),
        [list(order), sorted(merges), scores],
        [list(_steps(definition[part], spans_words)) for part in ("normalizer", "pre_tokenizer")],
        [_stated(token) for token in added if not token["special"]],
    ]


def _steps(step: dict[str, Any] | None, spans_words: bool) -> Iterator[Any]:
    if step is None or step in _SPACE_STEPS:
        return
    if step["type"] == "Sequence":
        for inner in step.get("normalizers", step.get("pretokenizers", [])):
            yield from _steps(inner, spans_words)
    elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
        yield from ["split at spaces"] * (step["split"] and spans_words)
    elif step["type"] == "BertNormalizer" and step["strip_accents"] is None:
        yield _stated(step | {"strip_accents": step["lowercase"]})
    else:
        yield _stated(step)


def _stated(options: dict[str, Any]) -> dict[str, Any]:
    """Without the options that are off, which one version of the library writes and another leaves out."""
    return {key: value for key, value in sorted(options.items()) if value and key not in _WITHOUT_EFFECT}
