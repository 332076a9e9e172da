"""Any of our tokenizers as the files that AutoTokenizer loads, with the same ids."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import tokenizers

from jaxgpt.data.sentencepiece_backend import SPACE
from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.data.tokenizer_types import probe_ids, special_ids, start_with

logger = logging.getLogger(__name__)

_PROBES = ("Hello, World! It's a naïve café of 1984.", " two  spaces\tand\n\nlines ", "日本語 \N{GRINNING FACE}")


def tokenizer_files(tokenizer: Tokenizer, start_tokens: Sequence[int], context: int) -> dict[str, bytes]:
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    start_with(backend, start_tokens)
    if tokenizer.kind == "sentencepiece":
        _compare(tokenizer, backend)
    settings: dict[str, Any] = {
        "clean_up_tokenization_spaces": False,
        "model_max_length": context,
        **tokenizer.settings,
    }
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    if isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):  # transformers 4 would reset it
        settings["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    settings |= tokenizer.starting_with(start_tokens).named_tokens()
    files = {"tokenizer.json": _oldest_form(backend), "tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}
    return tokenizer.files() | {name: content.encode() for name, content in files.items()}


def special_token_ids(tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """The start and padding tokens, for the config.json of a model that has that many rows."""
    spellings = {role: tokenizer.settings.get(f"{role}_token") for role in ("bos", "pad")}
    ids = {role: tokenizer.backend.token_to_id(word) if word else None for role, word in spellings.items()}
    ids |= {"bos": tokenizer.start_tokens[0]} if tokenizer.start_tokens else {}
    return {f"{role}_token_id": None if token is None or token >= vocab_size else token for role, token in ids.items()}


def needs_description(tokenizer: Tokenizer) -> bool:
    """Whether transformers' files can't say all: that it reads only ids, or that an ordinary token ends a document."""
    return tokenizer.kind == "null" or tokenizer.eod not in {None, *special_ids(tokenizer.backend)}


def _oldest_form(backend: tokenizers.Tokenizer) -> str:
    """tokenizer.json with each merge as one text, as transformers needs before 4.45, unless a piece holds a space."""
    definition = json.loads(backend.to_str())
    merges = [" ".join(pair) for pair in definition["model"].get("merges", ())]
    if merges and all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in merges):
        definition["model"]["merges"] = merges
    return json.dumps(definition, ensure_ascii=False)


def _compare(tokenizer: Tokenizer, backend: tokenizers.Tokenizer) -> None:
    """Holds the conversion to SentencePiece itself, on every piece that is not a special token."""
    special = special_ids(backend)
    pieces = [piece.replace(SPACE, " ") for piece, token in backend.get_vocab().items() if token not in special]
    texts = [*_PROBES, *sorted(pieces)]
    pairs = zip(texts, probe_ids(backend, texts), tokenizer.encode_batch(texts), strict=True)
    if differing := [text for text, theirs, ours in pairs if theirs != ours]:
        logger.warning(
            "tokenizer.json can't express all of %s: it splits %a differently. Encode with tokenizer.model.",
            *(tokenizer.name, differing[0]),
        )
