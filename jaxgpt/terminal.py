"""A path, or text from a model or a dataset, may hold any character, and a terminal would obey some of them."""

import re


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
