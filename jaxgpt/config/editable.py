"""The ConfigDict that a config file edits. It remembers the edits, so that they can count as flags do."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, config_dict

from jaxgpt.config.schema import SETTINGS, flatten, group_of

_INHERITED, _ASSIGNED = "_jaxgpt_preset", "_jaxgpt_assigned"


class _Remembering(ConfigDict):
    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.__dict__.setdefault(_ASSIGNED, set()).add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """So that a deep copy remembers too."""
        super().__setstate__(state)
        self.__dict__.update({name: state[name] for name in (_INHERITED, _ASSIGNED) if name in state})


def editable(inherited: Mapping[str, Any]) -> ConfigDict:
    """Every key, as in `inherited` or at its default."""
    config = _Remembering()
    for group in dict.fromkeys(map(group_of, SETTINGS)):
        config[group] = _Remembering()
    for key, setting in SETTINGS.items():
        group, name = key.split(".")
        value = inherited.get(key, setting.default)
        config[group][name] = config_dict.placeholder(setting.kind) if value is None else value
        vars(config[group])[_ASSIGNED].clear()
    config.__dict__[_INHERITED] = dict(inherited)
    return config.lock()


def edits(config: ConfigDict) -> tuple[dict[str, Any], set[str]]:
    """What it inherited, and the keys that its author has set. In a ConfigDict of their own, those are all."""
    named = set(flatten(config.to_dict()))
    for group, values in config.items():
        if isinstance(values, _Remembering):
            named -= {f"{group}.{key}" for key in set(values) - vars(values).get(_ASSIGNED, set())}
    return vars(config).get(_INHERITED, {}), named
