"""`jaxgpt data`: info, merge and samples."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from jaxgpt.cli.arguments import add_config_arguments, config_from
from jaxgpt.errors import UserError
from jaxgpt.util.paths import expand_home, local_path
from jaxgpt.util.terminal import show, show_text

if TYPE_CHECKING:
    from jaxgpt.data.run_data import RunData
    from jaxgpt.data.samples import Samples

_SAMPLES_AT_ONCE = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="{info,merge,samples}")

    info = actions.add_parser("info", help="documents, tokens, dtype and lengths of a dataset")
    info.add_argument("prefix", help="a dataset's prefix, or either of its files")
    info.add_argument("--json", action="store_true", help="print one JSON object")

    merge = actions.add_parser("merge", help="join datasets into one")
    merge.add_argument("prefixes", nargs="*", metavar="PREFIX", help="datasets, globs, or folders of datasets")
    merge.add_argument("--input", nargs="+", action="extend", default=[], help="the same, as Megatron spells it")
    merge.add_argument("--output-prefix", "--output", required=True, metavar="P", help="write P.bin and P.idx")
    merge.add_argument("--json", action="store_true", help="print one JSON object")

    samples = actions.add_parser("samples", help="the samples as training sees them, a JSON array of ids on each line")
    add_config_arguments(samples)
    samples.add_argument(
        "--workdir", type=expand_home, help="show this run's order, with its config unless --config is given"
    )
    samples.add_argument("--split", default="train", choices=("train", "valid", "test"))
    samples.add_argument("--name", help="which validation set, if data.valid_path has several")
    samples.add_argument("--start", type=int, default=0, help="the first sample's number (default: 0)")
    samples.add_argument("--count", type=int, default=1, help="how many samples (default: 1)")
    samples.add_argument("--decode", action="store_true", help="print text in place of ids")


def run(args: argparse.Namespace) -> None:
    if args.action == "samples":
        _print_samples(args)
    else:
        _describe(args)


def _describe(args: argparse.Namespace) -> None:
    from jaxgpt.data.indexed import IndexedDataset, as_prefix
    from jaxgpt.data.merge import merge_datasets
    from jaxgpt.data.summary import as_text, summarise

    if args.action == "info":
        dataset = IndexedDataset(args.prefix)
    else:
        prefix = as_prefix(local_path(args.output_prefix, "--output-prefix"))
        dataset = merge_datasets(_datasets_named([*args.prefixes, *args.input]), prefix)
    show(json.dumps(summarise(dataset)) if args.json else as_text(summarise(dataset)))


def _datasets_named(words: list[str]) -> list[str]:
    from jaxgpt.data.indexed import as_prefix
    from jaxgpt.data.paths import matching_datasets
    from jaxgpt.data.record import RECORD_ENDING

    names: list[str] = []
    for word in words:
        if Path(word).is_dir() and not Path(f"{word}.idx").is_file():
            if not (found := sorted(Path(word).glob("*.idx"))):
                raise UserError(f"The folder {word} holds no .idx files. Name the datasets to merge.")
            names += map(str, found)
        elif not word.endswith(RECORD_ENDING):
            names += matching_datasets(word)
    if not names:
        raise UserError("Name the datasets to merge, as in `jaxgpt data merge a b --output-prefix both`.")
    # A shell's glob names each dataset by its .bin file and again by its .idx file.
    return [str(as_prefix(name)) for name in names if not (name.endswith(".bin") and f"{name[:-4]}.idx" in names)]


def _print_samples(args: argparse.Namespace) -> None:
    if args.workdir and not (args.workdir / "config.json").is_file():
        raise UserError(f"{args.workdir} is not a run's workdir: it has no config.json. Check the path.")

    import numpy as np

    from jaxgpt.run.settings import config_for
    from jaxgpt.run.start import open_run_data

    if args.workdir:
        config = config_for(args.workdir, args.config or args.workdir / "config.json", args.config_flags)
    else:
        config = config_from(args)
    data = open_run_data(config, args.workdir)
    samples, stop = _chosen_split(data, args.split, args.name), args.start + args.count
    if not samples.first <= args.start <= stop <= len(samples):
        raise UserError(
            f"--start={args.start} and --count={args.count} reach outside the {args.split} split, which has samples "
            f"{samples.first} to {len(samples) - 1} in this run. Ask for others, or for a longer run."
        )
    for start in range(args.start, stop, _SAMPLES_AT_ONCE):
        for number, ids in enumerate(samples.read(np.arange(start, min(start + _SAMPLES_AT_ONCE, stop))), start):
            if args.decode:
                show_text(f"--- sample {number} ---\n{data.tokenizer.decode(ids)}")
            else:
                print(json.dumps(ids.tolist()))


def _chosen_split(data: "RunData", split: str, name: str | None) -> "Samples":
    found = data.valid if split == "valid" else {split: data.train if split == "train" else data.test}
    sets = {key: samples for key, samples in found.items() if samples is not None}
    if not sets:
        raise UserError(
            f"This run has no {split} samples. They need a share in data.split, or data.{split}_path, "
            "and train.eval_iters above 0."
        )
    if name in sets or (name is None and len(sets) == 1):
        return sets[name or next(iter(sets))]
    raise UserError(f"Choose a set of the {split} split with --name: {', '.join(sets)}.")
