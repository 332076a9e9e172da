"""Files as text, whatever their compression and Unicode encoding."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zstandard

from jaxgpt.errors import UserError

STANDARD_INPUT = "-"
COMPRESSED_ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


@contextlib.contextmanager
def open_text(path: str, newline: str | None, on_bytes: Callable[[int], object]) -> Iterator[io.TextIOWrapper]:
    """Bytes that are not valid text come through as surrogates, so that the reader can name their line."""
    name = display_name(path)
    with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else Path(path).open("rb") as file:
        try:
            head, stream = _look_ahead(_blocks(file, on_bytes))
            if (blocks := _decompressed(head, stream)) is not None:
                head, stream = _look_ahead(blocks)
            if encoding := next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None):
                yield io.TextIOWrapper(stream, encoding, "surrogatepass", newline)
            elif 4 * head[:256].count(0) > len(head[:256]) or head.startswith(b"PK\x03\x04"):
                raise UserError(
                    f"{name}, line 1: this is binary data, an archive, or UTF-16 with no byte-order mark. "
                    "Give text saved as UTF-8."
                )
            else:
                yield io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline)
        except (EOFError, OSError, UnicodeDecodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise UserError(f"{name} is cut short or damaged ({error}). Copy or download it again.") from error


def _decompressed(head: bytes, stream: io.BufferedReader) -> Iterator[bytes] | None:
    if head.startswith(b"\x1f\x8b"):
        return _blocks(gzip.GzipFile(fileobj=stream))
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):  # the second is a frame of metadata
        return _zstd_blocks(stream)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
        return _blocks(bz2.BZ2File(stream))
    if head.startswith(b"\xfd7zXZ\0"):
        return _blocks(lzma.LZMAFile(stream))
    return None


def _blocks(file: Any, on_bytes: Callable[[int], object] = lambda _: None) -> Iterator[bytes]:
    while block := file.read(1 << 16):
        on_bytes(len(block))
        yield block


def _zstd_blocks(stream: io.BufferedReader) -> Iterator[bytes]:
    """zstandard's own reader takes a file that is cut short for a whole one."""
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None
    while block := stream.read(1 << 12):  # a few bytes can stand for a great many
        while block:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(block)
            block, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it ends inside a zstd frame")


def _look_ahead(blocks: Iterator[bytes]) -> tuple[bytes, io.BufferedReader]:
    """The first block, and a stream that still starts with it. A pipe can't be rewound."""
    head = next((block for block in blocks if block), b"")
    return head, io.BufferedReader(_BlockStream(head, blocks), 1 << 16)


class _BlockStream(io.RawIOBase):
    def __init__(self, head: bytes, blocks: Iterator[bytes]) -> None:
        self._rest, self._blocks = memoryview(head), blocks

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next((block for block in self._blocks if block), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
