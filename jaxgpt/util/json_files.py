"""Files that hold a JSON object, in any Unicode encoding. Typed ones may have comments and trailing commas."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxgpt.errors import UserError, did_you_mean

LARGEST_BYTES = 16 * 2**20

# Strings are matched too, so that what looks like a comment or a comma inside one is left alone.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|(\Z))")
_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{]\s*+,)|,(?=\s*+[\]}}])")
_STRUCTURE = re.compile(rf"({_STRING})(\s*+:)?|[{{}}]|NaN|Infinity")


def read_json_object(path: str | Path) -> dict[str, Any]:
    """The object in a file that a person may have typed, or a `UserError` with the file, line and cause."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > LARGEST_BYTES:
        raise UserError(f"{path} is over {LARGEST_BYTES >> 20} MiB, too large for a file of settings. Check the path.")
    return _object(path, raw, _parse)


def read_stored_object(path: Path) -> dict[str, Any]:
    """The object in a file that a program wrote, such as a tokenizer: plain JSON, of any size."""
    return _object(path, path.read_bytes(), json.loads)


def check_format(content: Mapping[str, Any], newest: int, what: object, fields: Collection[str] = ()) -> None:
    """Refuse what a later release stored, and what lacks one of `fields`."""
    version = content.get("format")
    if version is not None and not isinstance(version, int):
        raise UserError(f"{what} has the format {version!r}, so it is another kind of file. Check the path.")
    if version is not None and version > newest:
        raise UserError(f"{what} has format {version}, and this jaxgpt reads up to {newest}. Upgrade jaxgpt.")
    if missing := [field for field in fields if field not in content]:
        raise UserError(f"{what} is damaged: it has no {missing[0]!r}. Restore it from a copy.")


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Say where a mistake was found, such as "In the strategy file a.json", before what it is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def check_keys(content: Mapping[str, Any], required: Collection[str], optional: Collection[str]) -> None:
    known = [*required, *optional]
    for key in content:
        if key not in known:
            raise UserError(f"the key {key!r} is unknown.{did_you_mean(key, known)} The keys are {', '.join(known)}.")
    if missing := [key for key in required if key not in content]:
        raise UserError(f"{' and '.join(missing)} must be given.")


def _object(path: str | Path, raw: bytes, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        content = parse(_decode(raw))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: {_explain(error)}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} nests too deeply, or has a number of thousands of digits. Check the path.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path}, line 1: the file must hold one JSON object, between {{ and }}.")
    return content


def _decode(raw: bytes) -> str:
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        before = raw[: error.start].decode(encoding, "replace")
        raise json.JSONDecodeError("this is not Unicode text; save the file as UTF-8", before, len(before)) from None
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def _parse(text: str) -> Any:
    def blank(match: re.Match[str]) -> str:  # keeps every line and column where it was
        if match.lastindex == 2:
            raise json.JSONDecodeError("this comment never ends; close it with */", match.string, match.start())
        return match[1] or re.sub(r"[^\n]", " ", match[0])

    text = _TRAILING_COMMA.sub(blank, _COMMENT.sub(blank, text))
    content = json.loads(text)
    _refuse_ambiguity(text)
    return content


def _refuse_ambiguity(text: str) -> None:
    """Python's parser takes NaN, and lets the last of two values for one key win in silence."""
    objects: list[dict[str, int]] = []  # for each open object, where the value of each key starts

    def value_at(start: int) -> Any:
        return json.JSONDecoder().raw_decode(text[start:].lstrip())[0]

    for match in _STRUCTURE.finditer(text):
        if match[0] == "{":
            objects.append({})
        elif match[0] == "}":
            objects.pop()
        elif not match[1]:
            raise json.JSONDecodeError(f"there is no {match[0]} in JSON; write a finite number", text, match.start())
        elif match[2]:
            first = objects[-1].setdefault(json.loads(match[1]), match.end())
            if first != match.end() and value_at(first) != value_at(match.end()):
                line = text.count("\n", 0, first) + 1
                raise json.JSONDecodeError(
                    f"{match[1]} has another value on line {line}; keep one", text, match.start()
                )


def _explain(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 200]
    if not error.doc.strip() and error.msg == "Expecting value":
        return "the file is empty"
    if not error.msg[0].isupper():  # one of ours
        return error.msg
    if not error.doc[error.pos :].strip():
        return "the file ends before its JSON does"
    if rest[0] in "'\u2018\u2019\u201c\u201d":
        return f'JSON text goes between plain double quotes ("), not {rest[0]}'
    if rest.startswith(("True", "False", "None")):
        return "JSON spells these true, false and null"
    if rest[0] == "$":
        return "a shell variable was left unexpanded"
    found = rest.split("\n")[0][:20] or rest[0]
    return f"this is not valid JSON ({error.msg.removesuffix(' at').lower()} at {found!r})"
