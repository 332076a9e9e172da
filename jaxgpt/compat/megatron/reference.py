"""The table as text: `--help`, and the manual's page, which `python -m jaxgpt.compat.megatron.reference` prints."""

import collections
import textwrap
from collections.abc import Iterable, Sequence

from jaxgpt.compat.megatron import deepspeed
from jaxgpt.compat.megatron.dialects import DIALECTS
from jaxgpt.compat.megatron.flag import Flag
from jaxgpt.compat.megatron.table import HONOURED, NO_EFFECT, REFUSED
from jaxgpt.config import SETTINGS

_INTRODUCTION = """\
# Flags of `jaxgpt megatron`

<!-- Made from jaxgpt/compat/megatron/table.py: python -m jaxgpt.compat.megatron.reference > docs/megatron-flags.md -->

A flag is honoured, or accepted with no effect and listed at start-up, or else refused by name.
`-` and `_` are the same in a name, and `--config.KEY=VALUE` sets any key of `jaxgpt train`.
[Coming from Megatron](megatron.md) is the guide.
"""


def help_text() -> str:
    lines = ["usage: jaxgpt megatron FLAGS... [--config.KEY=VALUE...]"]
    for group, flags in HONOURED.items():
        lines += ["", f"{group}:"]
        for flag in flags:
            lines += [f"  {', '.join(flag.names)} {flag.shape}".rstrip(), _wrap(flag.meaning.replace("`", ""))]
    for title, flags in (("Accepted with no effect", NO_EFFECT), ("Refused", REFUSED)):
        lines += ["", f"{title}:"]
        for reason, alike in _by_meaning(flags).items():
            lines += [f"  {reason.replace('`', '')}", _wrap(" ".join(flag.name for flag in alike))]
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
    parts.append(
        "## DeepSpeed JSON\n\n"
        'A value of `"auto"` leaves a key to the flags. Keys that are not here are refused, unless they are `false` or '
        'their section has `"enabled": false`.\n\n'
        + _table(("Key", "Config key"), [(_code([name]), _code([key])) for name, key in deepspeed.KEYS.items()])
        + "\n"
        + _table(("No effect", "Because"), [(_code(names.split()), why) for why, names in deepspeed.NO_EFFECT.items()])
    )
    for title, column, flags in (("Accepted with no effect", "Because", NO_EFFECT), ("Refused", "Not built", REFUSED)):
        listed = [(", ".join(map(_listed, alike)), reason) for reason, alike in _by_meaning(flags).items()]
        parts.append(f"## {title}\n\n" + _table(("Flags", column), listed))
    return "\n".join(parts)


def _default(key: str, dialect: str) -> str:
    value, megatron = (DIALECTS[name].get(key) for name in (dialect, "megatron"))
    if value is None and dialect == "megatron":
        stated = key.startswith("model.") or key in ("optimizer.lr", "train.global_batch_size")
        return "from the flags" if stated or SETTINGS[key].default is None else str(SETTINGS[key].default)
    return str(value) if dialect == "megatron" or value != megatron else ""


def _listed(flag: Flag) -> str:
    return f"`{flag.name}`" + (f" (but for {flag.neutral})" if flag.neutral else "")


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
