"""Flags that take numbers."""

import argparse
import re

_MOST = 10**9


def whole(text: str, most: int = _MOST) -> int:
    if not re.fullmatch(r"\d{1,18}", text) or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, at least 1 and at most {most:,}")
    return int(text)


def positive(text: str) -> float:
    try:
        if 0 < (number := float(text)) <= _MOST:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} must be a number above 0, and at most {_MOST:,}")


def series(text: str) -> list[int]:
    """`8`, `1,2,4`, `64:256:64` by steps or `64:1024:x2` by factors. A range includes its end."""
    numbers: list[int] = []
    for item in text.replace(",", " ").split():
        if ":" not in item:
            numbers.append(whole(item))
            continue
        match = re.fullmatch(r"([1-9]\d{0,17}):(\d{1,18})(?::(x?)([1-9]\d*))?", item)
        if not match or int(match[2]) < int(match[1]) or (match[3] and match[4] == "1"):
            raise argparse.ArgumentTypeError(f"{item!r} must be FIRST:LAST:STEP or FIRST:LAST:xFACTOR, going up")
        number, last, step = whole(match[1]), whole(match[2]), whole(match[4] or "1")
        while number <= last:
            numbers.append(number)
            number = number * step if match[3] else number + step
            if len(numbers) > 100_000:
                raise argparse.ArgumentTypeError(f"{item!r} has too many values; take a larger step")
    if not numbers:
        raise argparse.ArgumentTypeError("give at least one number")
    return list(dict.fromkeys(numbers))
