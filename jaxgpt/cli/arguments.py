"""Flag syntax shared by the commands: `-` or `_`, `--flag value` or `--flag=value`, and `--config.KEY`."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxgpt.config import SETTINGS, Config, load_config, preset_names
from jaxgpt.config.extensions import load_extension
from jaxgpt.config.reference import help_text
from jaxgpt.errors import UserError, did_you_mean


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}{'' if message.endswith(('.', '?')) else '.'} See `{self.prog} --help`.")

    def parse_words(self, words: Sequence[str]) -> argparse.Namespace:
        plain, config_flags = _take_config_flags(words)
        args, unknown = self.parse_known_args(plain)
        if unknown:
            self.error(_not_understood(unknown[0], _flags_of(self), takes_config=hasattr(args, "config")))
        if getattr(args, "config", None) == "":
            self.error("--config is empty. Is a shell variable unset?")
        if config_flags and not hasattr(args, "config"):
            self.error(f"This command takes no config, so --config.{next(iter(config_flags))} can't apply")
        args.config_flags = config_flags
        return args


def load_extensions(words: Sequence[str]) -> list[str]:
    """Run the files of --extension, which every command takes, and give back the other words."""
    rest, queue = [], list(words)
    while queue and queue[0] != "--":
        name, equals, value = (word := queue.pop(0)).partition("=")
        if name == "--extension":
            load_extension(value if equals or not queue else queue.pop(0))
        else:
            rest.append(word)
    return rest + queue


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="PRESET_OR_FILE",
        help=f"a config file, a run's workdir, or one of {', '.join(preset_names())} (default: tiny)",
    )
    parser.epilog = help_text()


def config_from(args: argparse.Namespace) -> Config:
    return load_config(args.config or "tiny", args.config_flags)


def _take_config_flags(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    plain: list[str] = []
    flags: dict[str, str] = {}
    queue = list(words)
    while queue:
        word = queue.pop(0)
        name, equals, value = word.partition("=")
        if word == "--":
            return [*plain, word, *queue], flags
        if not name.startswith("--") or " " in name:
            plain.append(word)
        elif not name.startswith(("--config.", "--noconfig.")):
            plain.append(name.replace("_", "-") + equals + value)
        else:
            key = name.partition(".")[2].replace("-", "_")
            is_switch = key not in SETTINGS or SETTINGS[key].kind is bool
            if name.startswith("--no"):
                if equals or not is_switch:
                    raise UserError(f"{name} only turns a switch off. Write --config.{key}=VALUE.")
                value = "false"
            elif not equals and queue and not queue[0].startswith("--"):
                value = queue.pop(0)
            elif not equals:
                if not is_switch:
                    raise UserError(f"{name} needs a value, as in {name}=VALUE.")
                value = "true"
            if not value:  # an empty checkpoint.init_from must not mean random weights
                raise UserError(f"{name} is empty. Is a shell variable unset? To unset the key, write {name}=None.")
            flags[key] = value
    return plain, flags


def _not_understood(word: str, flags: list[str], takes_config: bool) -> str:
    if not word.startswith("-"):
        return f"{word!r} belongs to no flag. Put its flag before it, and quotes around a value that has spaces."
    flag = word.partition("=")[0]
    name, keys = flag.lstrip("-").replace("-", "_"), list(SETTINGS) if takes_config else []
    # People try --lr, --optimizer.lr and --data-path.
    if meant := [key for key in keys if name in (key, key.split(".")[1], key.replace(".", "_"))]:
        return f"{flag} is not understood here. Did you mean {' or '.join(f'--config.{key}' for key in meant)}?"
    if flag in flags:
        return f"{flag} belongs to another of this command's actions."
    known = [known for known in flags if known not in ("-h", "--help")] + [f"--config.{key}" for key in keys]
    return f"{flag} is not understood here.{did_you_mean(flag, known)}"


def _flags_of(parser: argparse.ArgumentParser) -> list[str]:
    flags: list[str] = []
    for action in parser._actions:
        flags += action.option_strings
        if isinstance(action.choices, dict):  # subcommands
            flags += [flag for subparser in action.choices.values() for flag in _flags_of(subparser)]
    return sorted(set(flags))
