"""How many bytes of text tokens stand for, which makes losses under different tokenizers comparable."""

import re

import numpy as np

from jaxgpt.data.tokenizer import Tokenizer


def token_bytes(tokenizer: Tokenizer) -> np.ndarray | None:
    """The UTF-8 bytes of each id. A special token has none. None if the ids stand for no text."""
    if tokenizer.kind == "null":
        return None
    backend, sizes = tokenizer.backend, np.zeros(tokenizer.vocab_size, np.int64)
    decode = backend.decoder.decode if backend.decoder else " ".join
    is_byte_level = decode(["a", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}a"]) == "a a"
    for piece, token in backend.get_vocab(with_added_tokens=False).items():
        if is_byte_level:
            sizes[token] = len(piece)
        else:  # after a word, so that the space before it counts
            sizes[token] = 1 if re.fullmatch("<0x[0-9A-F]{2}>", piece) else len(decode(["a", piece]).encode()) - 1
    for token, added in backend.get_added_tokens_decoder().items():
        sizes[token] = 0 if added.special else len(added.content.encode())
    return sizes
