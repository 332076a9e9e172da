"""One row of the flag table, and the ways to write one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxgpt.config import SETTINGS
from jaxgpt.config.setting import Setting
from jaxgpt.errors import UserError

_SHAPES = {int: "N", float: "X", str: "TEXT", bool: "0|1"}


@dataclasses.dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    meaning: str
    """What it does; or, if it is not honoured, why not."""
    status: str = "honoured"
    """Or "no effect", or "refused"."""
    shape: str = ""
    """What follows it: nothing, "N", several words ("PATH..."), or a word or none ("[0|1]")."""
    read: Callable[[str], Any] = lambda text: True
    keys: tuple[str, ...] = ()
    sets: Callable[[Any], Mapping[str, Any]] | None = None
    """From its value to config values. Without this, a rule reads the flag together with others."""
    neutral: str | None = None
    """The one value with which a refused flag is accepted."""
    dialect: str | None = None
    """The only system that has this flag."""

    @property
    def name(self) -> str:
        return self.names[0]

    def parse(self, words: Sequence[str]) -> Any:
        if self.status == "refused":
            return " ".join(words)
        if not words and self.shape and not self.shape.startswith("["):
            raise UserError(f"{self.name} needs a value: {self.name} {self.shape}. Is a shell variable empty?")
        if self.shape == "PATH...":
            return list(words)
        if len(words) > bool(self.shape) and "..." not in self.shape:
            count = "one value" if self.shape else "no value"
            raise UserError(f"{self.name} takes {count}, but is followed by {' '.join(words)!r}.")
        return self.read(" ".join(words)) if words else True


def value(names: str, *keys: str, shape: str = "", meaning: str = "") -> Flag:
    """Its value is that of the config keys."""
    setting = dataclasses.replace(SETTINGS[keys[0]], key=names.split()[0])
    return Flag(
        tuple(names.split()),
        meaning or setting.meaning,
        shape=shape or "|".join(map(str, setting.choices)) or _SHAPES[setting.kind],
        read=setting.parse,
        keys=keys,
        sets=lambda given: dict.fromkeys(keys, given),
    )


def switch(names: str, values: Mapping[str, Any], meaning: str = "") -> Flag:
    """It takes no value, and sets these."""
    meaning = meaning or SETTINGS[next(iter(values))].meaning
    return Flag(tuple(names.split()), meaning, keys=tuple(values), sets=lambda given: values)


def choice(names: str, key: str, options: Mapping[str, Any], meaning: str = "") -> Flag:
    """Each of its options stands for a value of the key, or with None leaves the key unset."""
    flag = rule(names, tuple(options), key, meaning or SETTINGS[key].meaning)
    return dataclasses.replace(flag, sets=lambda given: {} if options[given] is None else {key: options[given]})


def rule(names: str, takes: type | tuple[str, ...] | None, keys: str, meaning: str, least: int = 1) -> Flag:
    """A rule reads it. It takes nothing, one of some words (in any letter case), a list of paths, or a typed value."""
    flag = Flag(tuple(names.split()), meaning, keys=tuple(keys.split()))
    if takes is None:
        return flag
    if takes is list:
        return dataclasses.replace(flag, shape="PATH...")
    if isinstance(takes, tuple):
        setting, spellings = Setting(flag.name, str, "", "", choices=takes), {word.lower(): word for word in takes}
        return dataclasses.replace(
            flag, shape="|".join(takes), read=lambda text: setting.parse(spellings.get(text.lower(), text))
        )
    setting = Setting(flag.name, takes, "", "", least=least if takes in (int, float) else None)
    return dataclasses.replace(flag, shape=_SHAPES[takes], read=setting.parse)


def no_effect(reason: str, names: str) -> list[Flag]:
    """Those that take a value are written `--name=X`, or `--name=X...`. The others must not swallow a stray word."""
    parts = (name.partition("=") for name in names.split())
    return [Flag((name,), reason, "no effect", shape and f"[{shape}]") for name, _, shape in parts]


def refused(feature: str, names: str, neutral: str | None = None) -> list[Flag]:
    return [Flag((name,), feature, "refused", neutral=neutral) for name in names.split()]


def only_in(dialect: str, flags: Sequence[Flag]) -> list[Flag]:
    return [dataclasses.replace(flag, dialect=dialect) for flag in flags]
