"""Megatron's indexed datasets: tokens back to back in a .bin file, and where each sequence lies in an .idx file."""

import bisect
import contextlib
import os
import shutil
import struct
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from jaxgpt.data.dataset import Dataset
from jaxgpt.data.mapped import map_bytes, release_pages
from jaxgpt.errors import UserError
from jaxgpt.util.paths import expand_home

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}  # 9 and 10 are fairseq's
_DTYPES = {code: np.dtype(name) for code, name in _TYPE_CODES.items()}
_FLOAT_CODES = (6, 7)


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65_500 else "<i4")


def as_prefix(path: str | Path) -> Path:
    """People name a dataset by either of its files, or by what the shell completes: the prefix and a dot."""
    path = expand_home(path)
    if Path(f"{path}.idx").is_file():
        return path
    if path.name.endswith(".") and path.name.strip("."):
        return path.with_name(path.name[:-1])
    return path.with_suffix("") if path.suffix.lower() in (".bin", ".idx") else path


class IndexedDataset(Dataset):
    """An open, checked pair of files. Tokens are read with pread, which releases the GIL where a page fault doesn't."""

    def __init__(self, prefix: str | Path, name: str | None = None) -> None:
        self.prefix = as_prefix(prefix)
        self.name = name or str(self.prefix)
        self.bin_path, self.idx_path = Path(f"{self.prefix}.bin"), Path(f"{self.prefix}.idx")
        if not (self.idx_path.is_file() and self.bin_path.is_file()):
            raise UserError(f"There is no dataset {self.prefix}: {self._why_missing()}")
        self._read_index()
        self._descriptor = os.open(self.bin_path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._bytes = os.fstat(self._descriptor).st_size
        self.tokens = int(self.lengths.sum(dtype=np.int64))
        self._check_sizes()

    @property
    def documents(self) -> int:
        """A document may have no sequence (it was empty) or several (it was split into sentences)."""
        return max(len(self.boundaries) - 1, 0)

    def read(self, sequences: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        offsets = self.offsets[sequences] + starts.astype(np.int64) * self.dtype.itemsize
        return self._read_bytes(offsets.tolist(), (counts.astype(np.int64) * self.dtype.itemsize).tolist())

    def stretch(self, start: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        return self._read_bytes([start * size], [min(count, self.tokens - start) * size])

    def place(self, sequence: int) -> str:
        # Some tools write no table of documents. Each sequence is then one.
        has_table = self.documents and self.boundaries[0] == 0 and self.boundaries[-1] == len(self)
        return f"{self.name}, document {bisect.bisect(self.boundaries, sequence) if has_table else sequence + 1}"

    def release_pages(self) -> None:
        release_pages(self._index)

    def _why_missing(self) -> str:
        for present, absent in ((self.bin_path, self.idx_path), (self.idx_path, self.bin_path)):
            if present.is_file():
                return f"{present} needs {absent} beside it. Copy that too, or run `jaxgpt preprocess` again."
        if self.prefix.exists():
            return "that is not the prefix of a .bin and an .idx file. `jaxgpt preprocess` makes those."
        others = sorted(path for path in self.prefix.parent.glob("*.idx") if path.name.startswith(self.prefix.name))
        hint = f"Did you mean {others[0].with_suffix('')}?" if others else f"Check the path (from {Path.cwd()})."
        return f"neither that file nor {self.idx_path.name} exists. {hint}"

    def _read_bytes(self, offsets: list[int], sizes: list[int]) -> np.ndarray:
        content = b"".join([os.pread(self._descriptor, size, at) for at, size in zip(offsets, sizes, strict=True)])
        if len(content) != sum(sizes):
            raise UserError(f"{self.bin_path} ends before tokens that {self.idx_path} lists. Restore both files.")
        return np.frombuffer(content, self.dtype)

    def _read_index(self) -> None:
        self._index = content = map_bytes(path := self.idx_path)
        header = content[: _HEADER.size].tobytes()
        if header.startswith(b"TNTIDX"):
            raise UserError(f"{path} is in the older TNTIDX (lazy or cached) format. Run `jaxgpt preprocess` again.")
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise UserError(f"{path} is not a Megatron index: it does not start with MMIDIDX.")
        if len(header) < _HEADER.size:
            raise UserError(f"{path} is cut short: it has only {len(header)} bytes. Copy it again.")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != 1:
            raise UserError(f"{path} has index version {version}, and only version 1 is known.")
        if code not in _DTYPES:
            kind = "is for floating-point numbers, and not token ids" if code in _FLOAT_CODES else "is unknown"
            raise UserError(f"{path} has dtype code {code}, which {kind}. Run `jaxgpt preprocess` on the text.")
        if len(content) == _HEADER.size - 8 + 12 * sequences:
            raise UserError(
                f"{path} has the size of fairseq's kind of index, which has no table of documents and is not read. "
                "Run `jaxgpt preprocess` on the text. If it is Megatron's, it is cut short: copy it again."
            )
        ends = [_HEADER.size + size for size in (4 * sequences, 12 * sequences, 12 * sequences + 8 * boundaries)]
        if len(content) not in (ends[2], ends[2] + sequences):  # multimodal files end with a mode for each sequence
            fault = "cut short" if len(content) < ends[2] else "damaged"
            raise UserError(f"{path} is {fault}: it has {len(content):,} bytes, not {ends[2]:,}. Copy it again.")
        self.dtype, self.has_modes = _DTYPES[code], len(content) > ends[2]
        self.lengths = content[_HEADER.size : ends[0]].view("<i4")
        self.offsets = content[ends[0] : ends[1]].view("<i8")
        self.boundaries = content[ends[1] : ends[2]].view("<i8")

    def _check_sizes(self) -> None:
        if self.lengths.min(initial=0) < 0:
            raise UserError(f"{self.idx_path} is damaged: it lists a negative length. Copy it again.")
        needed = self.tokens * self.dtype.itemsize
        if self._bytes != needed:
            fault = "is cut short" if self._bytes < needed else "does not belong with its index"
            raise UserError(
                f"{self.bin_path} {fault}: it has {self._bytes:,} bytes, and {self.idx_path} lists {needed:,}. "
                "Copy both again, or run `jaxgpt preprocess` again."
            )
        if len(self) and int(self.offsets[-1]) + int(self.lengths[-1]) * self.dtype.itemsize != needed:
            raise UserError(f"{self.idx_path} is damaged: its offsets disagree with its lengths. Copy it again.")


class IndexedWriter(contextlib.ExitStack):
    """Writes a dataset in constant memory. Nothing has its final name before `commit`."""

    def __init__(self, prefix: str | Path, dtype: np.dtype) -> None:
        super().__init__()
        self.prefix, self.dtype = Path(prefix), np.dtype(dtype)
        self.sequences = self.documents = self.tokens = 0
        self.prefix.parent.mkdir(parents=True, exist_ok=True)
        self._tag = uuid.uuid4().hex[:8]
        self._bin = self._open_partial("bin")
        self._lengths, self._boundaries = (
            self.enter_context(tempfile.TemporaryFile(dir=self.prefix.parent))  # noqa: SIM115
            for _ in range(2)
        )
        self._boundaries.write(bytes(8))

    def write_tokens(self, tokens: np.ndarray) -> None:
        self._bin.write(tokens.astype(self.dtype, copy=False).data)

    def end_documents(self, lengths: np.ndarray) -> None:
        """Divide written tokens into documents. As in Megatron, an empty document has a boundary and no sequence."""
        if lengths.max(initial=0) >= 2**31:
            raise UserError(f"A document has {lengths.max():,} tokens, and the format stops at 2**31. Split its file.")
        self.add_index(lengths[lengths > 0], self.sequences + np.cumsum(lengths > 0))

    def add_index(self, lengths: np.ndarray, boundaries: np.ndarray) -> None:
        self._lengths.write(lengths.astype("<i4").data)
        self._boundaries.write(boundaries.astype("<i8").data)
        self.sequences += len(lengths)
        self.documents += len(boundaries)
        self.tokens += int(lengths.sum(dtype=np.int64))

    def commit(self) -> IndexedDataset:
        index = self._open_partial("idx")
        code = next(code for code, dtype in _DTYPES.items() if dtype == self.dtype)
        index.write(_HEADER.pack(_MAGIC, 1, code, self.sequences, self.documents + 1))
        index.writelines(self._spooled_lengths())
        offset = 0
        for lengths in self._spooled_lengths():
            sizes = np.frombuffer(lengths, "<i4").astype("<i8") * self.dtype.itemsize
            index.write((offset + np.cumsum(sizes) - sizes).data)
            offset += int(sizes.sum())
        self._boundaries.seek(0)
        shutil.copyfileobj(self._boundaries, index)
        for file in (self._bin, index):
            file.flush()
            os.fsync(file.fileno())
        # The index goes first and comes back last, so that no moment pairs new tokens with an old index.
        Path(f"{self.prefix}.idx").unlink(missing_ok=True)
        Path(self._bin.name).replace(f"{self.prefix}.bin")
        Path(index.name).replace(f"{self.prefix}.idx")
        return IndexedDataset(self.prefix)

    def _spooled_lengths(self) -> Iterator[bytes]:
        self._lengths.seek(0)
        return iter(lambda: self._lengths.read(1 << 20), b"")

    def _open_partial(self, ending: str) -> IO[bytes]:
        path = Path(f"{self.prefix}.{ending}.{self._tag}.partial")
        self.callback(path.unlink, missing_ok=True)
        return self.enter_context(path.open("wb"))
