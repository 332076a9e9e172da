"""A translation under way. It records who set each key, so that no flag is overwritten or dropped in silence."""

import collections
from collections.abc import Mapping
from typing import Any

from jaxgpt.compat.megatron.flag import Flag
from jaxgpt.config import SETTINGS
from jaxgpt.errors import UserError


class Draft:
    def __init__(self, given: Mapping[Flag, Any]) -> None:
        self.defaults: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        """For each of `values`, the flag or the file that set it."""
        self.warnings: list[str] = []
        self.idle: dict[str, list[str]] = collections.defaultdict(list)
        """Flags that have no effect, by the reason."""
        self.unread: dict[str, Any] = {}
        """Flags that wait for a rule."""
        for flag, value in given.items():
            if flag.status != "honoured":
                reason = flag.meaning if flag.status == "no effect" else "their values turn them off"
                self.idle[reason].append(flag.name)
            elif flag.sets is None:
                self.unread[flag.name] = value
            else:
                for key, setting in flag.sets(value).items():
                    self.set(key, setting, flag.name)

    def __getitem__(self, key: str) -> Any:
        return self.values.get(key, self.defaults.get(key, SETTINGS[key].default))

    @property
    def strategy_file(self) -> str | None:
        return None if self["parallel.strategy"] == "auto" else self["parallel.strategy"]

    def take(self, name: str, default: Any = None) -> Any:
        """A flag's value, for a rule that now acts on it. What no rule takes is reported."""
        return self.unread.pop(name, default)

    def set(self, key: str, value: Any, source: str) -> None:
        if self.values.setdefault(key, value) != value:
            raise UserError(
                f"{self.sources[key]} and {source} contradict each other: they set {key} to {self.values[key]} and to "
                f"{value}. Keep one."
            )
        self.sources.setdefault(key, source)

    def overrule(self, key: str, value: Any, source: str) -> None:
        """Set a key over any flag's value, and say so."""
        if self.values.get(key, value) != value:
            shown = "unset" if value is None else value
            self.warnings.append(f"{source} wins over {self.sources[key]}: {key} is {shown}, not {self.values[key]}.")
        self.values[key], self.sources[key] = value, source

    def drop(self, key: str, reason: str) -> None:
        """Take back a flag that has nothing to act on."""
        if key in self.values:
            del self.values[key]
            self.idle[reason].append(self.sources.pop(key))
