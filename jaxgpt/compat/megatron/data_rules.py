"""Flags that name the datasets, on the command line or in a file."""

import itertools
import re
import shlex
from typing import NamedTuple

from jaxgpt.compat.megatron.draft import Draft
from jaxgpt.compat.megatron.flag import refusal
from jaxgpt.compat.megatron.table import SPLITS
from jaxgpt.errors import UserError
from jaxgpt.util.json_files import LARGEST_BYTES, check_keys, naming, read_json_object
from jaxgpt.util.paths import expand_home

_PATHS = {"--data-path": "data.path", "--dataset": "data.path"} | {
    f"--{split}-data-path": f"data.{split}_path" for split in SPLITS
}
_NUMBER = r"(\d+\.?\d*(?:[eE][+-]?\d+)?|\.\d+)"
_RANGED = re.compile(rf"\s*{_NUMBER}\s+{_NUMBER}:{_NUMBER}\s+(\S+)\s*")


class _Share(NamedTuple):
    """One dataset of a BigScience group, and the part of it that is read."""

    weight: str
    span: tuple[float, float]
    path: str


def paths(draft: Draft) -> None:
    for flag, key in _PATHS.items():
        if words := draft.take(flag):
            draft.set(key, words[0] if len(words) == 1 else shlex.join(words), flag)
    if "data.path" in draft.defaults and not {"data.path", "data.train_path"} & draft.values.keys():
        draft.warnings.append("There is no --data-path, so this trains on random tokens, as Galvatron's examples do.")


def listed_in_files(draft: Draft) -> None:
    if path := draft.take("--data-args-path"):
        draft.set("data.path", shlex.join(_read("--data-args-path", path).split()), "--data-args-path")
    if path := draft.take("--per-split-data-args-path"):
        content = read_json_object(path)
        with naming(f"In --per-split-data-args-path {path}"):
            check_keys(content, ["train"], SPLITS[1:])
            for split, listed in content.items():
                if not isinstance(listed, str | list | None):
                    raise UserError(f"{split} must be text or a list, of paths that may have weights, not {listed!r}.")
                if listed:
                    words = listed.split() if isinstance(listed, str) else map(str, listed)
                    draft.set(f"data.{split}_path", shlex.join(words), "--per-split-data-args-path")


def weighted_splits(draft: Draft) -> None:
    """BigScience's datasets, each with a range of its own. We read them whole, or cut one blend at the same places."""
    groups = {split: shares for split in SPLITS if (shares := _shares(draft, f"--{split}-weighted-split-paths"))}
    if not groups:
        return
    source = " and ".join(f"--{split}-weighted-split-paths" for split in groups)
    blends = {split: [word for s in shares for word in (s.weight, s.path)] for split, shares in groups.items()}
    spans = [sorted({share.span for share in shares}) for shares in groups.values()]
    if all(each == [(0, 1)] for each in spans):
        for split, words in blends.items():
            draft.set(f"data.{split}_path", shlex.join(words), source)
        return
    cuts = [0.0, *(each[0][1] for each in spans)]
    is_one_blend = all(words == blends.get("train") for words in blends.values()) and cuts[-1] == 1
    if not is_one_blend or spans != [[span] for span in itertools.pairwise(cuts)]:
        raise UserError(refusal(source, "a range of its own for each dataset"))
    sizes = {split: end - start for split, (start, end) in zip(groups, itertools.pairwise(cuts), strict=True)}
    draft.set("data.path", shlex.join(blends["train"]), source)
    draft.set("data.split", ",".join(f"{sizes.get(split, 0):.10g}" for split in SPLITS), source)


def _shares(draft: Draft, flag: str) -> list[_Share]:
    groups = draft.take(flag, [])
    if path := draft.take(f"{flag}-path"):
        groups = re.findall(r'"([^"]*)"', _read(f"{flag}-path", path)) or [""]
    matches = [_RANGED.fullmatch(entry) for group in groups for entry in group.partition(":")[2].split(",")]
    if not all(matches):
        what = f"{flag}-path {path} must hold" if path else f"{flag} takes"
        raise UserError(f'{what} groups such as "NAME: 0.7 0:0.9 a, 0.3 0:0.9 b", each between quotes.')
    return [_Share(match[1], (float(match[2]), float(match[3])), match[4]) for match in matches if match]


def _read(flag: str, path: str) -> str:
    try:
        with expand_home(path).open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Can't read {flag} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        text = ""
    if not text.strip() or "\0" in text or len(text) > LARGEST_BYTES:
        raise UserError(f"{flag} {path} must be UTF-8 text that lists datasets. Check the path, and how it was saved.")
    return text
