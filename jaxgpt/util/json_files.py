"""Files that hold a JSON object, in any Unicode encoding. Typed ones may have comments and trailing commas."""

import contextlib
import io
import json
import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxgpt.errors import UserError, did_you_mean
from jaxgpt.util.paths import expand_home

LARGEST_BYTES = 16 * 2**20

# jsonyx knows the other two kinds of comment. They and strings are matched too, so that a # in one is left alone.
_HASH_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z))|#[^\n]*')
_USUAL_MISTAKES = {
    "['\u2018\u2019\u201c\u201d]": 'JSON text goes between plain double quotes (")',
    "True|False|None": "JSON spells these true, false and null",
    "NaN|-?Infinity": "there is no NaN or Infinity in JSON; write a finite number",
    r"\$": "a shell variable was left unexpanded",
}


def read_json_object(path: str | Path) -> dict[str, Any]:
    """The object in a file that a person may have typed, or a `UserError` with the file, line and cause."""
    try:
        with expand_home(path).open("rb") as file:
            raw = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > LARGEST_BYTES:
        raise UserError(f"{path} is over {LARGEST_BYTES >> 20} MiB, too large for a file of settings. Check the path.")
    return _object(path, raw, _parse_typed)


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


def _object(path: str | Path, raw: bytes, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    if not raw.strip():
        raise UserError(f"{path}, line 1: the file is empty.")
    try:
        with naming(str(path)):
            content = parse(raw)
    except json.JSONDecodeError as error:
        cause = _explain(error.msg, error.doc[error.pos :])
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: {cause}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise UserError(f"{path}, line {line}: this is not Unicode text; save the file as UTF-8.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} nests too deeply, or has a number of thousands of digits. Check the path.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path}, line 1: the file must hold one JSON object, between {{ and }}.")
    return content


def _parse_typed(raw: bytes) -> Any:
    import jsonyx
    from jsonyx import allow

    text = _HASH_COMMENT.sub(r"\1", io.TextIOWrapper(io.BytesIO(raw), jsonyx.detect_encoding(raw)).read())
    allowed = allow.COMMENTS | allow.TRAILING_COMMA | allow.SURROGATES  # the last are in paths that are not UTF-8
    try:
        return jsonyx.loads(text, allow=allowed, hooks={"object": _without_conflicts})
    except jsonyx.JSONSyntaxError as error:
        message, _, _, position, _ = error.args
        raise json.JSONDecodeError(message, text, position) from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object's keys and values. A parser would let the last of two values for one key win in silence."""
    content = dict(pairs)
    for key, value in pairs:
        if value != content[key]:
            first, last = (textwrap.shorten(json.dumps(each), 60) for each in (value, content[key]))
            raise UserError(f'"{key}" is given twice in one object, as {first} and as {last}; keep one.')
    return content


def _explain(message: str, rest: str) -> str:
    """The cause of a parser's error, given the text from where it stopped."""
    if not rest.strip():
        return "the file ends before its JSON does"
    if mistake := next((advice for start, advice in _USUAL_MISTAKES.items() if re.match(start, rest)), None):
        return mistake
    return f"this is not valid JSON ({message.removesuffix(' at').lower()} at {rest.strip()[:20].splitlines()[0]!r})"
