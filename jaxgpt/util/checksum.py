"""What tells a file that has changed from the one that was written."""

import hashlib
import json
import zlib
from pathlib import Path

from jaxgpt.util.progress import keep_alive


def size_and_crc(file: Path) -> tuple[int, int]:
    size = crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            size, crc = size + len(block), zlib.crc32(block, crc)
            keep_alive()
    return size, crc


def json_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
