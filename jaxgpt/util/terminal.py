"""A path, or text from a model or a dataset, may hold any character, and a terminal would obey some of them."""

import re
import sys


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def encodable(text: str) -> str:
    """For standard output, which unlike standard error fails on what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(result: str) -> None:
    """Print a command's result, which may name the user's files."""
    print(encodable(printable(result)), flush=True)
