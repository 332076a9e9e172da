"""Files as text, whatever their compression and Unicode encoding."""

import bz2
import contextlib
import functools
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxgpt.errors import UserError

STANDARD_INPUT = "-"
COMPRESSED_ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_FORMATS_READ = (
    "jaxgpt reads plain text and JSON Lines, as they are or compressed with gzip, zstd, bzip2 or xz, and Parquet. "
    "It goes by the endings .jsonl and .parquet, or by `jaxgpt preprocess --input-format`."
)
_NOT_TEXT = {
    rb"PAR1\x15": "Parquet, which must be a file named *.parquet, or be given with --input-format parquet",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "compressed with lz4. Unpack it first, with `lz4 -d`",
    rb"\x5d\0\0": "compressed with lzma. Unpack it first, with `unlzma`",
    rb"PK\x03\x04|7z\xbc\xaf|(?s:.{257})ustar(\x0000|  \0)": "an archive. Unpack its files first",
}
_BLOCK_BYTES = 1 << 16
_UTF_8 = "utf-8-sig"


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def encoding_of(head: bytes) -> str:
    """The encoding of text that starts with these bytes: UTF-16 or UTF-32 if it has their mark, or else UTF-8."""
    encoding = json.detect_encoding(head)  # its other answers are guesses from zeros, which hold only for JSON
    return encoding if encoding in ("utf-16", "utf-32") else _UTF_8


@contextlib.contextmanager
def open_text(path: str, newline: str | None, on_bytes: Callable[[int], object]) -> Iterator[io.TextIOWrapper]:
    """A file as a stream of text. Invalid bytes come through as surrogates, so that the reader can name their line."""
    name = display_name(path)
    with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else Path(path).open("rb") as file:
        try:
            head, stream = _look_ahead(_blocks(file, on_bytes))
            if (blocks := _decompressed(head, stream)) is not None:
                head, stream = _look_ahead(blocks)
            if (encoding := encoding_of(head)) != _UTF_8:
                yield io.TextIOWrapper(stream, encoding, "surrogatepass", newline)
            elif what := _other_than_text(head):
                raise UserError(f"{name}, line 1: this is {what}. {_FORMATS_READ}")
            else:
                yield io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
        except (EOFError, OSError, UnicodeDecodeError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{name} is cut short or damaged ({error}). Copy or download it again.") from error


def _other_than_text(head: bytes) -> str | None:
    """What a stream is, if not text. --skip-bad-lines would otherwise keep the lines that happen to be valid."""
    if known := next((what for start, what in _NOT_TEXT.items() if re.match(start, head)), None):
        return known
    start = head[:4096].decode(errors="surrogateescape")
    # Random bytes are a tenth control characters, and two fifths invalid.
    is_noise = all(
        30 * len(re.findall(kind, start)) > len(start) for kind in (r"[\0-\x08\x0e-\x1a]", r"[\udc80-\udcff]")
    )
    if is_noise or 4 * head[:256].count(0) > len(head[:256]):
        return "binary or damaged data, or UTF-16 with no byte-order mark. Give text saved as UTF-8"
    return None


def _decompressed(head: bytes, stream: io.BufferedReader) -> Iterator[bytes] | None:
    """The content of a compressed stream, or None for any other.

    Libraries that tell formats apart take any text that starts with "BZh" for bzip2.
    """
    if head.startswith(b"\x1f\x8b"):
        return _blocks(gzip.GzipFile(fileobj=stream))
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):  # the second is a frame of metadata
        return _zstd_streams(stream)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
        return _streams(stream, bz2.BZ2Decompressor, _in_blocks)
    if head.startswith(b"\xfd7zXZ\0"):
        return _streams(stream, functools.partial(lzma.LZMADecompressor, lzma.FORMAT_XZ), _in_blocks)
    return None


def _blocks(file: Any, on_bytes: Callable[[int], object] = lambda _: None) -> Iterator[bytes]:
    while block := file.read(_BLOCK_BYTES):
        on_bytes(len(block))
        yield block


def _streams(
    file: io.BufferedReader, new_decoder: Callable[[], Any], decode: Callable[[Any, bytes], Iterable[bytes]]
) -> Iterator[bytes]:
    """The content of a file's compressed streams. Every byte must belong to a whole one, or be a zero between two.

    BZ2File and LZMAFile stop in silence at a later stream that they can't read, and zstandard's reader at a cut.
    """
    decoder = None
    while block := file.read(1 << 12):  # a few bytes can stand for a great many
        while block := block if decoder else block.lstrip(b"\0"):
            decoder = decoder or new_decoder()
            yield from decode(decoder, block)
            block, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
    if decoder:
        raise EOFError("it ends inside a compressed stream")


def _in_blocks(decoder: bz2.BZ2Decompressor | lzma.LZMADecompressor, block: bytes) -> Iterator[bytes]:
    yield decoder.decompress(block, _BLOCK_BYTES)
    while not (decoder.eof or decoder.needs_input):
        yield decoder.decompress(b"", _BLOCK_BYTES)


def _zstd_streams(file: io.BufferedReader) -> Iterator[bytes]:
    import zstandard

    new_decoder = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj
    try:
        yield from _streams(file, new_decoder, lambda decoder, block: [decoder.decompress(block)])
    except zstandard.ZstdError as error:
        raise OSError(str(error)) from error


def _look_ahead(blocks: Iterator[bytes]) -> tuple[bytes, io.BufferedReader]:
    """The first block, and a stream that still starts with it. A pipe can't be rewound."""
    head = next((block for block in blocks if block), b"")
    return head, io.BufferedReader(_BlockStream(head, blocks), _BLOCK_BYTES)


class _BlockStream(io.RawIOBase):
    """An iterator of blocks as a binary file."""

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
