"""The table as text: `--help`, and the manual's page, which `python -m jaxgpt.compat.megatron.reference` prints."""

import collections
import textwrap
from collections.abc import Iterable, Sequence

from jaxgpt.compat.megatron import deepspeed
from jaxgpt.compat.megatron.dialects import DIALECTS
from jaxgpt.compat.megatron.flag import Flag
from jaxgpt.compat.megatron.idle import IDLE
from jaxgpt.compat.megatron.missing import FEATURES, Feature
from jaxgpt.compat.megatron.table import HONOURED, NO_EFFECT
from jaxgpt.config import SETTINGS

_EXAMPLES = 3
_INTRODUCTION = """\
# Flags of `jaxgpt megatron`

<!-- Made by: python -m jaxgpt.compat.megatron.reference > docs/megatron-flags.md -->

A flag is honoured, or accepted with no effect and listed at start-up, or else refused by name.
`-` and `_` are the same in a name, and `--config.KEY=VALUE` sets any key of `jaxgpt train`.
Of the flags with no effect this page gives examples, and `jaxgpt megatron --help` lists them all.
[Coming from Megatron](megatron.md) is the guide.
"""


def help_text() -> str:
    lines = ["usage: jaxgpt megatron FLAGS... [--config.KEY=VALUE...]"]
    for group, flags in HONOURED.items():
        lines += ["", f"{group}:"]
        for flag in flags:
            lines += [f"  {', '.join(flag.names)} {flag.shape}".rstrip(), _wrap(flag.meaning.replace("`", ""))]
    refused = {feature.name: _asking(feature) for feature in FEATURES}
    idle = {reason: [flag.name for flag in alike] for reason, alike in _by_meaning(NO_EFFECT).items()}
    for title, groups in (("Refused", refused), ("Accepted with no effect", idle)):
        lines += ["", f"{title}:"]
        for reason, names in groups.items():
            lines += [f"  {reason.replace('`', '')}", _wrap(", ".join(names).replace("`", ""))]
    return "\n".join(lines)


def page() -> str:
    parts = [_INTRODUCTION]
    for group, flags in HONOURED.items():
        implied = f"Each of these implies `--dialect {flags[0].dialect}`.\n\n" if flags[0].dialect else ""
        rows = [
            (_code(flag.names), _code(flag.shape.strip("[]").split("|")), flag.meaning, _code(flag.keys))
            for flag in flags
        ]
        parts.append(f"## {group}\n\n{implied}" + _table(("Flag", "Takes", "Meaning", "Config keys"), rows))
    keys = [key for key in SETTINGS if any(key in defaults for defaults in DIALECTS.values())]
    required = "A key that is not here has the default of `jaxgpt train`; an empty cell means as Megatron.\n\n"
    rows_of_defaults = [(_code([key]), *(_default(key, dialect) for dialect in DIALECTS)) for key in keys]
    parts.append("## Defaults\n\n" + required + _table(("Config key", *DIALECTS), rows_of_defaults))
    features = [(f.name, ", ".join(_asking(f)), _examples(f.settings)) for f in FEATURES]
    parts.append(
        "## Refused\n\nThe flags that only tune one of these features are accepted, with no effect.\n\n"
        + _table(("Not built", "Asked for by", "Tuned by"), features)
    )
    idle = [(reason, _examples(alike)) for reason, alike in _by_meaning(IDLE).items()]
    parts.append("## Accepted with no effect\n\n" + _table(("Because", "Flags"), idle))
    return "\n".join([*parts, _deepspeed_section()])


def _deepspeed_section() -> str:
    def rows(groups: dict[str, str]) -> list[tuple[str, str]]:
        return [(why, _code(names.replace("zero_optimization.", ".").split())) for why, names in groups.items()]

    return "\n".join(
        [
            "## DeepSpeed JSON\n",
            'A value of `"auto"` leaves a key to the flags. A name that begins with a dot is in `zero_optimization`. '
            "Other keys are refused unless they are off, but for "
            "[`optimizer` and `scheduler`](megatron.md#deepspeeds-file).\n",
            _table(("Key", "Config key"), [(_code([name]), _code([key])) for name, key in deepspeed.KEYS.items()]),
            _table(("Not built", "Asked for by"), rows(deepspeed.MISSING)),
            _table(("No effect, because", "Keys"), rows(deepspeed.NO_EFFECT)),
        ]
    )


def _asking(feature: Feature) -> list[str]:
    values = [f"`{name} {word}`" for name, words in feature.values.items() for word in words.split()]
    return [*map(_listed, feature.flags), *values]


def _examples(flags: Sequence[Flag]) -> str:
    more = len(flags) - _EXAMPLES
    shown = flags[:_EXAMPLES] if more > 1 else flags
    return _code(flag.name for flag in shown) + f" and {more} more" * (more > 1)


def _default(key: str, dialect: str) -> str:
    value, megatron = (DIALECTS[name].get(key) for name in (dialect, "megatron"))
    if value is None and dialect == "megatron":
        stated = key.startswith("model.") or key in ("optimizer.lr", "train.global_batch_size")
        return "from the flags" if stated or SETTINGS[key].default is None else str(SETTINGS[key].default)
    return str(value) if dialect == "megatron" or value != megatron else ""


def _listed(flag: Flag) -> str:
    when = [flag.condition.words] if flag.condition else []
    when += [f"but for {' or '.join(flag.neutrals)}"] * bool(flag.neutrals)
    return f"`{flag.name}`" + f" ({'; '.join(when)})" * bool(when)


def _by_meaning(flags: Iterable[Flag]) -> dict[str, list[Flag]]:
    groups = collections.defaultdict(list)
    for flag in flags:
        groups[flag.meaning].append(flag)
    return groups


def _wrap(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent=" " * 6, subsequent_indent=" " * 6, break_on_hyphens=False)


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words if word)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(row) for row in (header, ["---"] * len(header), *rows)]
    return "".join(f"| {line} |\n" for line in lines)


if __name__ == "__main__":
    print(page(), end="")
