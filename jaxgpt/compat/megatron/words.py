"""From command-line words to flags and their values. Every fault in them is named at once."""

import difflib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxgpt.compat.megatron.flag import Flag, refusal, value
from jaxgpt.compat.megatron.missing import FEATURES
from jaxgpt.compat.megatron.table import FLAGS
from jaxgpt.config import SETTINGS
from jaxgpt.errors import UserError


def _spelling(name: str) -> str:
    return name.replace("_", "-")


@functools.cache
def _by_spelling(keys: tuple[str, ...]) -> dict[str, Flag]:
    """Extensions add to the config's keys."""
    flags = (*FLAGS, *(value(f"--config.{key}", key) for key in keys))
    return {_spelling(name): flag for flag in flags for name in flag.names}


_FEATURE_OF_VALUE = {
    (name, word.lower()): feature.name
    for feature in FEATURES
    for name, words in feature.values.items()
    for word in words.split()
}
# Also with one dash, or the longer ones of a word processor: as the value of the flag before, those would be lost.
_LOOKS_LIKE_A_FLAG = re.compile(r"--|[-\u2010-\u2015\u2212]+[A-Za-z]")
_LAUNCHERS = """--nproc-per-node --nnodes --node-rank --master-addr --master-port --rdzv-endpoint --rdzv-backend
    --rdzv-id --max-restarts --standalone --tee --num-gpus --hostfile"""
_ELSEWHERE = {
    "--workdir": "is a flag of `jaxgpt train`. Here the workdir is --save.",
    "--config": "is a flag of `jaxgpt train`. Here --config.KEY=VALUE sets one key.",
    **dict.fromkeys(_LAUNCHERS.split(), "is a flag of the launcher. Put it before the program's name."),
}


def parse_words(
    words: Sequence[str], more_faults: Callable[[Mapping[Flag, Any]], list[str]] = lambda given: []
) -> tuple[dict[Flag, Any], list[str]]:
    """Each flag's value, and a note for each flag given again with another: as with argparse, the last one counts.

    If a word is at fault, the error also names those that `more_faults` finds among the sound flags.
    """
    given: dict[Flag, Any] = {}
    faults: dict[Flag | int, str] = {}  # a refusal stands under its flag, since a later value withdraws it
    notes = []
    for place, (name, *values) in enumerate(_group(words)):
        try:
            flag = _find(name)
            faults.pop(flag, None)
            if feature := _asked_for(flag, " ".join(values)):
                fix = f" Only {' or '.join(flag.neutrals)} is accepted." if flag.neutrals else ""
                faults[flag] = refusal(" ".join([name, *values]), feature) + fix
                continue
            is_native_switch = flag.name.startswith("--config.") and SETTINGS[flag.keys[0]].kind is bool
            parsed = flag.parse(values or ["true"] * is_native_switch)
        except UserError as error:
            faults[place] = str(error)
            continue
        if given.get(flag, parsed) != parsed:
            notes.append(f"{name} is given more than once: {parsed} replaces {given[flag]}.")
        given[flag] = parsed
    if faults:
        everything = [*faults.values(), *more_faults(given)]
        raise UserError("\n".join([*everything, "`jaxgpt megatron --help` lists the flags."]))
    return given, notes


def _asked_for(flag: Flag, text: str) -> str | None:
    """The missing feature that a flag asks for, whatever the other flags say."""
    if flag.status != "refused":
        return _FEATURE_OF_VALUE.get((flag.name, text.lower()))
    is_blank = bool(flag.shape) and not text  # which is a mistake of its own
    return None if flag.condition or is_blank or flag.is_neutral(text) else flag.meaning


def _group(words: Sequence[str]) -> list[list[str]]:
    """Each flag with the words after it. Empty words, which unset shell variables leave, are none."""
    groups: list[list[str]] = []
    for word in filter(None, map(str.strip, words)):  # a space after a backslash, or a CRLF, clings to a word
        if _LOOKS_LIKE_A_FLAG.match(word):
            name, _, attached = word.partition("=")
            groups.append([name, attached] if attached else [name])
        elif groups:
            groups[-1].append(word)
        else:
            raise UserError(f"{word!r} is not a flag. Put the flags of the training script after `jaxgpt megatron`.")
    return groups


def _find(name: str) -> Flag:
    known = _by_spelling(tuple(SETTINGS))
    flag = known.get(_spelling(name))
    if flag is None:
        if " " in name:
            raise UserError(f"{name!r} arrived as one word. Take the quotes from around it.")
        if not name.lstrip("-")[:1].isascii():
            raise UserError(f"{name} begins with a typographic dash. Type it again, with two hyphens.")
        if _spelling(name) in _ELSEWHERE:
            raise UserError(f"{name} {_ELSEWHERE[_spelling(name)]}")
        # Most unknown flags are real ones of some fork, and a flag that merely looks like them is bad advice.
        close = difflib.get_close_matches(_spelling(name), known, n=1, cutoff=0.88)
        fork = "If it is a fork's own, read there whether it changes the maths."
        fix = f"Did you mean {known[close[0]].name}?" if close else fork
        raise UserError(f"{name} is unknown. {fix}")
    return flag
