"""Flat files of tokens, which have no index: NumPy's, llm.c's, and raw ones whose type the user states."""

import math
import struct
import tokenize
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from jaxgpt.data.dataset import Dataset
from jaxgpt.data.streams import COMPRESSED_ENDINGS
from jaxgpt.data.token_files import JoinedFiles, TokenFile
from jaxgpt.errors import UserError

_LLMC_HEADER_BYTES = 1024  # of int32: a magic number, a version, the number of tokens, and zeros
_LLMC_TYPES: dict[bytes, np.dtype] = {
    struct.pack("<2i", 20240520, 1): np.dtype("<u2"),
    struct.pack("<2i", 20240801, 7): np.dtype("<u4"),
}
_FEWEST_SEQUENCES = 1000
_LONGEST_SEQUENCE = 1 << 16
_LARGEST_ID = 1 << 24


class FlatDataset(Dataset):
    """Files end to end, as one text. It is cut into equal sequences only so that `data.split` can divide it."""

    is_continuous = True

    def __init__(self, name: str, files: Sequence[TokenFile]) -> None:
        self.name, self.files, self._joined = name, files, JoinedFiles(files)
        self.dtype, self.tokens = self._joined.dtype, self._joined.tokens
        count = max(min(_FEWEST_SEQUENCES, self.tokens), -(-self.tokens // _LONGEST_SEQUENCE))
        numbers, (size, rest) = np.arange(count + 1), divmod(self.tokens, count or 1)
        self._starts = numbers * size + numbers * rest // (count or 1)
        self.lengths = np.diff(self._starts).astype("<i4")

    def read(self, sequences: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        # Sequences that follow each other are read at a stroke: a small file's are very short.
        positions = self._starts[sequences] + starts
        firsts = np.flatnonzero(positions != np.append(-1, (positions + counts)[:-1]))
        return self._joined.read(positions[firsts], np.add.reduceat(counts, firsts))

    def stretch(self, start: int, count: int) -> np.ndarray:
        return self._joined.stretch(start, count)

    def place(self, sequence: int, within: int = 0) -> str:
        file, offset = self._joined.locate(int(self._starts[sequence]) + within)
        return f"{file.name}, from token {offset}"

    def release_pages(self) -> None:
        """Nothing is mapped."""


def has_llmc_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8) in _LLMC_TYPES


def open_flat_file(path: Path, stated: np.dtype | None) -> TokenFile:
    if path.suffix.lower() in COMPRESSED_ENDINGS:
        raise UserError(f"{path} is compressed, and tokens are read in place. Unpack it.")
    if (header := _read_header(path)) is None:
        return _open_raw(path, stated)
    dtype, offset, tokens = header
    if stated is not None and stated.name != dtype.name:
        raise UserError(f"{path} has a header that says {dtype.name}, and not {stated.name}. Leave the type out.")
    if (size := path.stat().st_size) != (needed := offset + tokens * dtype.itemsize):
        fault = "cut short" if size < needed else "damaged"
        raise UserError(f"{path} is {fault}: it has {size:,} bytes, and its header says {needed:,}. Copy it again.")
    return TokenFile(path, dtype, offset)


def _read_header(path: Path) -> tuple[np.dtype, int, int] | None:
    """The tokens' type, where they start and their number, if the file says. Its ending does not count."""
    with path.open("rb") as file:
        start = file.read(12)
        if start[:8] in _LLMC_TYPES:
            return _LLMC_TYPES[start[:8]], _LLMC_HEADER_BYTES, int.from_bytes(start[8:], "little")
        if not start.startswith(npy.MAGIC_PREFIX):
            return None
        file.seek(0)
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, by_columns, dtype = read(file)
        except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
            raise UserError(f"{path} is cut short or damaged: NumPy can't read its header. Copy it again.") from error
        if dtype.kind not in "iu":
            raise UserError(f"{path} holds {dtype.name} values, and not token ids. Save one array of integers.")
        if len(shape) not in (1, 2) or (by_columns and min(shape) > 1):
            order = " in Fortran's order" * by_columns
            raise UserError(f"{path} has the shape {shape}{order}. Save it flat, as `array.ravel()` gives it.")
        return dtype, file.tell(), math.prod(shape)


def _open_raw(path: Path, stated: np.dtype | None) -> TokenFile:
    if stated is None:
        index = f" If it is half of an indexed dataset, copy {path.stem}.idx too." * (path.suffix == ".bin")
        raise UserError(
            f"{path} has no header that gives its tokens' type. State it before the path, as in uint16:{path}.{index}"
        )
    file = TokenFile(path, stated)
    if not file.size or file.size % stated.itemsize:
        raise UserError(f"{path} has {file.size:,} bytes, so it is cut short, or not {stated.name}. Check both.")
    if file.extremes[0] < 0 or file.extremes[1] > _LARGEST_ID:
        wrong = file.extremes[0] if file.extremes[0] < 0 else file.extremes[1]
        raise UserError(f"{path} holds the id {wrong} if it is read as {stated.name}. State its real type.")
    # Read in halves, ids alternate with their upper bits, which are all but zero.
    head = file.read(0, min(file.tokens, 1024))
    if len(head) >= 64 and (upper := int(head[1::2].max())) <= 4 and head[::2].max() > 8 * max(upper, 1):
        raise UserError(
            f"Every second id of {path} is {'about ' * bool(upper)}0 if it is read as {stated.name}, so its type is "
            "wider. State its real type."
        )
    return file
