"""Data that every machine has."""

import importlib
import sys
import sysconfig
import zlib
from pathlib import Path

import numpy as np

from jaxgpt.data.indexed import IndexedWriter, token_dtype
from jaxgpt.errors import UserError

_PASSAGE_CHARACTERS = 2000
_MOCK_DOCUMENTS = 8192


def python_passages() -> list[str]:
    """Python's help topics and the single-file modules of its standard library, in passages of a page or so."""
    try:
        topics = importlib.import_module("pydoc_data.topics").topics
    except ImportError:  # some distributions leave them out
        topics = {}
    library = Path(sysconfig.get_path("stdlib"))
    modules = [library / f"{name}.py" for name in sorted(sys.stdlib_module_names)]
    texts = [*topics.values(), *(file.read_text("utf-8", "replace") for file in modules if file.is_file())]
    passages = set()  # topics repeat each other, and a repeat could land on both sides of a split
    for text in texts:
        start = 0
        while start < len(text):
            blank_line = text.find("\n\n", start + _PASSAGE_CHARACTERS)
            stop = len(text) if blank_line < 0 else blank_line + 2
            passages.add(text[start:stop])
            start = stop
    if not passages:
        raise UserError(f"builtin:python needs Python's source files, and {library} has none. Set data.path.")
    # Splits are consecutive, so prose and code are mixed first, in an order that depends on the text alone.
    return sorted(passages, key=lambda passage: (zlib.crc32(passage.encode()), passage))


def write_mock(prefix: Path, vocab_size: int, eod: int | None) -> None:
    """About four million uniformly random tokens, the same on every machine."""
    generator = np.random.RandomState(0)
    lengths = generator.randint(1, 1024, _MOCK_DOCUMENTS)
    tokens = generator.randint(0, vocab_size, lengths.sum(), np.int32)
    if eod is not None:
        tokens[np.cumsum(lengths) - 1] = eod
    with IndexedWriter(prefix, token_dtype(vocab_size)) as writer:
        writer.write_tokens(tokens)
        writer.end_documents(lengths)
        writer.commit()
