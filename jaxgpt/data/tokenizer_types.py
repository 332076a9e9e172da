"""The kinds of tokenizer, behind one interface."""

import abc
import array
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jaxgpt.errors import UserError

DESCRIPTION_FILE = "jaxgpt_tokenizer.json"
DESCRIPTION_FORMAT = 1
END_OF_TEXT = "<|endoftext|>"

# Tells apart tokenizers that share a vocabulary but treat case, accents or a leading space differently.
_PROBE = "Hello, World! It's a naïve café of 1984."


class Tokenizer(abc.ABC):
    """Text to ids and back. Encoding adds no token, and a special token's spelling is text unless `parse_special`."""

    kind: str

    def __init__(self, name: str, vocab_size: int, eod: int | None, parse_special: bool = False) -> None:
        self.name = name
        self.vocab_size = vocab_size
        self.eod = eod
        self.parse_special = parse_special

    @abc.abstractmethod
    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, as an array of integers."""

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abc.abstractmethod
    def _meaning(self) -> Any:
        """What the ids stand for, as JSON, in the same form whichever files the tokenizer was read from."""

    def files(self) -> dict[str, bytes]:
        """The files that define this tokenizer, by name."""
        return {}

    @property
    def backend(self) -> tokenizers.Tokenizer | None:
        return None

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.encode_arrays(texts)]

    def decode(self, ids: Any) -> str:
        """A model's vocabulary may be larger than its tokenizer's, so unknown ids are left out."""
        return self._decode([token for token in map(int, ids) if 0 <= token < self.vocab_size])

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self._meaning()).encode()).hexdigest()[:32]

    def save(self, folder: str | Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        description = {"format": DESCRIPTION_FORMAT, "kind": self.kind, "name": self.name, "eod": self.eod}
        for name, content in (self.files() | {DESCRIPTION_FILE: json.dumps(description).encode()}).items():
            partial = folder / f"{name}.partial"
            partial.write_bytes(content)
            partial.replace(folder / name)


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and 256 for the end of a document."""

    kind = "byte"

    def __init__(self, parse_special: bool = False) -> None:
        super().__init__("byte", 257, 256, parse_special)

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not self.parse_special:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        # UTF-8 never holds the byte 255, so it can stand in for the special token.
        marked = [np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8) for text in texts]
        return [ids.astype(np.int32) + (ids == 255) for ids in marked]

    def _decode(self, ids: list[int]) -> str:
        pieces = (END_OF_TEXT.encode() if token == self.eod else bytes([token]) for token in ids)
        return b"".join(pieces).decode(errors="replace")

    def _meaning(self) -> Any:
        return [sorted(self.backend.get_vocab().items()), self.encode(_PROBE)]

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """The same tokenizer as a byte-level BPE with no merges, which transformers can load."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (letter for letter in alphabet if ord(letter) > 255)
        letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
        return byte_level_bpe({letter: token for token, letter in enumerate([*letters, END_OF_TEXT])}, [])


class NullTokenizer(Tokenizer):
    """Text that is already ids, between spaces. As in Megatron, the id after the last ends a document."""

    kind = "null"

    def __init__(self, size: int) -> None:
        super().__init__(str(size), size + 1, size)

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array([self._id(word) for word in text.split()], np.int32) for text in texts]

    def _id(self, word: str) -> int:
        if word.isascii() and word.isdigit() and len(word) < 20 and int(word) < self.vocab_size:
            return int(word)
        raise UserError(f"The null tokenizer reads whole numbers from 0 to {self.eod}, not {word[:40]!r}.")

    def _decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def _meaning(self) -> Any:
        return [self.kind, self.vocab_size]


class HuggingFaceTokenizer(Tokenizer):
    """Anything that the tokenizers library runs: BPE, WordPiece, Unigram."""

    kind = "huggingface"

    def __init__(self, name: str, backend: tokenizers.Tokenizer, eod: int | None, parse_special: bool = False) -> None:
        # A saved tokenizer may ask for these, which would cut, pad or randomise documents.
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        if eod is not None:
            backend.add_special_tokens([] if eod in _special_ids(backend) else [backend.id_to_token(eod)])
        super().__init__(name, max(backend.get_vocab().values()) + 1, eod, parse_special)
        self._backend = backend
        self._encoder = backend if parse_special else _blind_to_special_tokens(backend)

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            encodings = self._encoder.encode_batch_fast(list(texts), add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"The tokenizer {self.name!r} can't encode this text ({error}). Give it a token for unknown words."
            ) from error
        return [np.frombuffer(array.array("i", encoding.ids), np.int32) for encoding in encodings]  # the quickest way

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def _meaning(self) -> Any:
        try:
            probe = self.encode(_PROBE)
        except UserError:  # a closed vocabulary may still cover the user's own text
            probe = None
        return [sorted(self._backend.get_vocab().items()), probe]

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.json": self._backend.to_str().encode()}

    @property
    def backend(self) -> tokenizers.Tokenizer:
        return self._backend


class SentencePieceTokenizer(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, name: str, model: bytes, parse_special: bool = False) -> None:
        import sentencepiece

        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        size = processor.get_piece_size()
        self._controls = {processor.id_to_piece(token): token for token in range(size) if processor.is_control(token)}
        super().__init__(name, size, processor.eos_id() if processor.eos_id() >= 0 else None, parse_special)

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        encode = self._encode_with_controls if self.parse_special and self._controls else self._processor.encode
        return [np.array(encode(text), np.int32) for text in texts]

    def _encode_with_controls(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in re.split(f"({'|'.join(map(re.escape, self._controls))})", text):
            ids += [self._controls[part]] if part in self._controls else self._processor.encode(part)
        return ids

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids) if ids else ""

    def _meaning(self) -> Any:
        pieces = ((self._processor.id_to_piece(token), token) for token in range(self.vocab_size))
        return [sorted(pieces), self.encode(_PROBE)]

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.model": self._model}


def byte_level_bpe(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    """GPT-2's kind of tokenizer."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT] if END_OF_TEXT in vocabulary else [])
    return backend


def _special_ids(backend: tokenizers.Tokenizer) -> set[int]:
    return {token for token, added in backend.get_added_tokens_decoder().items() if added.special}


def _blind_to_special_tokens(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    if isinstance(backend.model, tokenizers.models.Unigram):
        # Unigram would still find special tokens among its own pieces, so a copy gets other spellings for them.
        definition, special = backend.to_str(), _special_ids(backend)
        model = json.loads(definition)["model"]
        pieces = [
            (f"\U0010ffff{token}\U0010ffff" if token in special else piece, score)
            for token, (piece, score) in enumerate(model["vocab"])
        ]
        backend = tokenizers.Tokenizer.from_str(definition)
        backend.model = tokenizers.models.Unigram(pieces, model["unk_id"], model.get("byte_fallback", False))
    backend.encode_special_tokens = True
    return backend
