"""The training, validation and test samples of a run."""

import dataclasses
import hashlib
import logging
import os
from pathlib import PurePath
from typing import Any

from jaxgpt.config import SETTINGS, Config, DataConfig
from jaxgpt.data.chat.sources import ChatSources
from jaxgpt.data.dataset import Dataset
from jaxgpt.data.indexed import as_prefix
from jaxgpt.data.limits import check_datasets
from jaxgpt.data.order import (
    Phase,
    check_order,
    describe_order,
    first_change,
    has_counts,
    phases_of,
    resume_order,
    with_found,
)
from jaxgpt.data.paths import parse_split
from jaxgpt.data.sample_index import DatasetSplit, window_count
from jaxgpt.data.samples import Samples
from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.util.progress import keep_alive

SPLITS = {"train": "training", "valid": "validation", "test": "test"}

# What makes a phase's paths into its tokens.
_READING = ("split", "json_key", "prepend_bos", "eod_id", "chat", "chat_template", "chat_overlong", "chat_date")
_FIXED_SEED = SETTINGS["train.seed"].default  # so that runs with different seeds compare too

_Selection = tuple[list[DatasetSplit], list[float] | None]
"""A split's datasets and their weights."""

logger = logging.getLogger(__name__)


class RunData:
    """`pinned` is the `order` of an earlier part of the run, which had reached the position `consumed` in it."""

    def __init__(
        self,
        config: Config,
        train_samples: int,
        valid_samples: int,
        test_samples: int,
        pinned: Phase | None = None,
        consumed: int = 0,
    ) -> None:
        data, seed, self._seq_length = config.data, config.train.seed, config.model.seq_length
        self._data, self._vocab_size = data, config.model.vocab_size
        self._sources = sources = ChatSources(data, self._vocab_size, self._seq_length)
        sizes = {"train": train_samples, "valid": valid_samples, "test": test_samples}
        # Every split is opened and checked before the first index is built, which may take minutes.
        train, weights = _select(data, sources, "train")
        held_out = {split: _select(data, sources, split) for split in ("valid", "test") if sizes[split]}
        _warn_of_repeats(train, "data.train_path" if data.train_path else "data.path")
        if data.test_path and test_samples:
            _warn_of_repeats(held_out["test"][0], "data.test_path")
        self.order = describe_order(train, weights, seed, self._seq_length, sizes) | {"reading": reading_of(data)}
        if pinned is not None:
            check_order(pinned)
            if data.chat and not data.chat_template:  # the checkpoint's tokenizer carries the one that was last named
                self.order["reading"]["chat_template"] = pinned["reading"]["chat_template"]
            self.order = resume_order(self.order, self._with_sizes(pinned), consumed, data.allow_new_order)
        planned, is_fixed = self.order["planned"], config.train.eval_data == "fixed"
        if is_fixed and valid_samples:
            sizes |= dict.fromkeys(held_out, self._fix_evaluation(config, (pinned or {}).get("evaluation"), held_out))
            _refuse_overlap(train, held_out)
            seed, planned = _FIXED_SEED, dict.fromkeys(held_out, 0)

        def build(split: str, parts: list[DatasetSplit], weights: list[float] | None) -> Samples:
            for part in parts:
                if part.tokens <= self._seq_length and not part.dataset.is_packed:
                    message = "The %s split of %s has only %d tokens, so each sample repeats them."
                    logger.warning(message, SPLITS[split], part.name, part.tokens)
            phase = self.order if split == "train" else describe_order(parts, weights, seed, self._seq_length, planned)
            size = sizes[split]
            if is_fixed and split != "train" and not (weights and parts[1:]):  # no sample need be read twice
                size = min(size, sum(max(part.samples(self._seq_length), 1) for part in parts))
            return Samples(parts, phase, split, size, sources.vocab_size, sources.cache)

        self.train = build("train", train, weights)
        (valid, valid_weights), (test, test_weights) = (held_out.get(split, ([], None)) for split in ("valid", "test"))
        self.valid: dict[str, Samples] = {}
        if valid and data.valid_path:
            if valid_weights:
                logger.warning("The weights in data.valid_path have no effect: each dataset gets a loss of its own.")
            names = _short_names([part.name for part in valid])
            self.valid = {name: build("valid", [part], None) for name, part in zip(names, valid, strict=True)}
        elif valid:
            self.valid = {"valid": build("valid", valid, valid_weights)}
        self.test = build("test", test, test_weights) if test else None
        self.train.prepare(consumed)
        for samples in [*self.valid.values(), *([self.test] if self.test else [])]:
            samples.prepare(0)
        self._by_phase = {self.train.first: self.train}

    @property
    def tokenizer(self) -> Tokenizer:
        return self._sources.tokenizer

    def holding(self, position: int) -> Samples:
        """The training samples of the phase that a position in the order belongs to."""
        phases = phases_of(self.order)
        if not (number := sum(phase["first_sample"] <= position for phase in phases)):
            raise UserError(
                f"This run's order is known from sample {phases[0]['first_sample']} on. An earlier jaxgpt replaced it "
                "there, so only a checkpoint from before has the rest."
            )
        phase = phases[number - 1]
        if phase["first_sample"] not in self._by_phase:
            parts, end, sources = self._reopen(phase, "train")[0], phases[number]["first_sample"], self._sources
            self._by_phase[phase["first_sample"]] = Samples(
                parts, phase, "train", end, sources.vocab_size, sources.cache
            )
        return self._by_phase[phase["first_sample"]]

    def _reopen(self, phase: Phase, split: str) -> _Selection:
        """A split of an earlier phase's sources, from where they were last seen."""
        changed = {key: value for key, value in phase["reading"].items() if value != self.order["reading"][key]}
        data = dataclasses.replace(self._data, **changed)
        sources = (
            self._sources
            if not changed and phase["seq_length"] == self._seq_length
            else ChatSources(data, self._vocab_size, phase["seq_length"])
        )
        names = [each.get("path", each["name"]) for each in phase["datasets"]]
        try:
            parts = _parts(names, sources, "train", phase["reading"]["split"])
        except UserError as error:
            raise UserError(f"The phase from sample {phase['first_sample']} needs its data back. {error}") from error
        if change := first_change(
            phase, describe_order(parts, phase["weights"], phase["seed"], phase["seq_length"], {})
        ):
            what = "data, with its chat template," if data.chat else "data"
            raise UserError(f"The phase from sample {phase['first_sample']} needs its {what} as it was: {change}.")
        if split == "train":
            return parts, phase["weights"]
        if data.chat and phase["seq_length"] != self._seq_length:  # evaluation's rows have the present length
            sources = ChatSources(data, self._vocab_size, self._seq_length)
        return _parts(names, sources, split, phase["reading"]["split"]), phase["weights"]

    def _with_sizes(self, pinned: Phase) -> Phase:
        """Version 0.1.0 recorded none, and a source that has since been dropped may be gone."""
        if has_counts(pinned := with_found(pinned, self.order)) or not self._data.allow_new_order:
            return pinned
        try:
            return with_found(pinned, describe_order(*self._reopen(pinned, "train"), 0, 0, {}))
        except UserError as error:
            logger.warning("%s Without it, the other sources' places can't be worked out.", error)
            return pinned

    def _fix_evaluation(self, config: Config, kept: dict[str, Any] | None, held_out: dict[str, _Selection]) -> int:
        """Its samples outlast a change of batch or of mix. Puts their sources in `held_out`, and gives their number."""
        train, data = config.train, config.data
        now = {"iters": train.eval_iters, "tokens": train.eval_iters * train.global_batch_size * self._seq_length}
        now["phase"] = len(phases_of(self.order)) - 1
        if kept and kept["iters"] == now["iters"]:
            now["tokens"] = kept["tokens"]
        phase = phases_of(self.order)[kept["phase"] if kept else -1]
        splits = [split for split in held_out if not getattr(data, f"{split}_path")]
        if phase is not self.order and phase["reading"]["split"] and splits:
            try:
                held_out |= self._held_out_in(phase, splits)
                now["phase"] = phases_of(self.order).index(phase)
            except UserError as error:
                logger.warning("%s Evaluation goes on with this phase's data, so its losses won't compare.", error)
        self.order |= {"evaluation": now}
        return train.eval_samples or -(-now["tokens"] // self._seq_length)

    def _held_out_in(self, phase: Phase, splits: list[str]) -> dict[str, _Selection]:
        for key in ("split", "chat", "chat_template"):
            if (now := self.order["reading"][key]) not in (None, phase["reading"][key]):
                raise UserError(f"data.{key} was {phase['reading'][key]} and is now {now}.")
        found = {split: self._reopen(phase, split) for split in splits}
        if any(parts for parts, _ in found.values()):
            logger.info("The held-out data stays that of the phase from sample %d.", phase["first_sample"])
        return found


def _refuse_overlap(train: list[DatasetSplit], held_out: dict[str, _Selection]) -> None:
    """A source that an earlier phase split for a fixed evaluation may now be named whole."""
    trained = {(each := part.unpacked or part).dataset.fingerprint: each.stop for part in train}
    for part in (part.unpacked or part for parts, _ in held_out.values() for part in parts):
        if 0 < part.start < trained.get(part.dataset.fingerprint, 0):
            raise UserError(
                f"This phase would train on the part of {part.name} that the run evaluates on. Give its mix as "
                "data.path, which keeps the split and each source's place. Or set data.valid_path and data.test_path."
            )


def reading_of(data: DataConfig) -> dict[str, Any]:
    """With no split for data that is used whole."""
    return {key: getattr(data, key) for key in _READING} | ({"split": None} if data.train_path else {})


def epoch_samples(config: Config) -> int:
    """Samples in one epoch of the training split, over all of its datasets."""
    sources = ChatSources(config.data, config.model.vocab_size, config.model.seq_length)
    parts, _ = _select(config.data, sources, "train")
    return window_count(
        sum(part.tokens for part in parts) + any(part.dataset.is_packed for part in parts), config.model.seq_length
    )


def _select(data: DataConfig, sources: ChatSources, split: str) -> _Selection:
    """There are no datasets if the split has no path and no share."""
    key = f"data.{split}_path" if (own_path := getattr(data, f"{split}_path")) else "data.path"
    if not (path := own_path or data.path):
        if split == "train":
            raise UserError(
                "There is no data to train on. Set data.path to a dataset's prefix, a file, or builtin:mock."
            )
        return [], None
    names, weights = sources.named_by(path, key)
    check_datasets(len(names), key)
    parts = _parts(names, sources, split, None if own_path else data.split)
    return parts, None if own_path and len(names) == 1 else weights


def _parts(names: list[str], sources: ChatSources, split: str, shares: str | None) -> list[DatasetSplit]:
    """`shares` is `data.split`, or None for whole datasets."""
    low, high = parse_split(shares)[list(SPLITS).index(split)] if shares is not None else (0.0, 1.0)
    if low == high:
        if split == "train":
            raise UserError(f"data.split={shares} leaves the training split empty. Its first share is training's.")
        return []
    parts = []
    for name in names:
        keep_alive()
        dataset = sources.open(name)
        if dataset.tokens == 0:
            raise UserError(f"The dataset {name} has no tokens. Preprocess it again, or leave it out.")
        parts.append(DatasetSplit(name, dataset, round(low * len(dataset)), round(high * len(dataset))))
        if parts[-1].tokens == 0 and len(dataset) == 1:
            raise UserError(
                f"The {SPLITS[split]} split of {name} is empty: it is one document, which data.split can't divide. "
                "Set data.split=100,0,0, or give more documents. Each line end of a text file can start one, if "
                "data.path names the file itself."
            )
        if parts[-1].tokens == 0:
            otherwise = "" if split == "train" else ", or a share of 0 to do without it, or set train.eval_iters=0"
            raise UserError(
                f"The {SPLITS[split]} split of {name} is empty: data.split={shares} gives it no tokens of the "
                f"{len(dataset):,} documents. Give it a larger share{otherwise}."
            )
        parts[-1] = sources.pack(parts[-1])
        dataset.release_pages()
    return parts


def _warn_of_repeats(parts: list[DatasetSplit], key: str) -> None:
    """All datasets are shuffled with one seed, so two that are alike give the same samples side by side."""
    one_type = len({part.dataset.dtype for part in parts}) == 1
    first_names: dict[str, str] = {}
    repeats = []
    for part in parts:
        content = part.dataset.fingerprint if one_type else _digest_of_ids(part.dataset)
        keep_alive()
        if content in first_names:
            repeats.append((first_names[content], part.name))
        first_names.setdefault(content, part.name)
    if repeats:
        logger.warning(
            "%s names the same dataset more than once: %s and %s hold the same tokens%s. Its samples may come twice "
            "before others come at all. Name it once, with the sum of the weights.",
            *(key, *repeats[0], f", and {len(repeats) - 1:,} more are repeats" if repeats[1:] else ""),
        )


def _digest_of_ids(dataset: Dataset) -> str:
    """Like a fingerprint, but the same whatever type the tokens are stored in."""
    digest = hashlib.sha256(dataset.lengths.view("u1").data)
    dataset.release_pages()
    for stretch in range(64):
        digest.update(dataset.stretch(dataset.tokens * stretch // 64, 1 << 10).astype("<i8").data)
    return digest.hexdigest()


def _short_names(paths: list[str]) -> list[str]:
    """The ends of the paths, with as many folders as it takes to tell them apart."""
    # They name metrics, which must be Unicode, and a file's name need not be.
    pieces = [PurePath(os.fsencode(as_prefix(path)).decode(errors="backslashreplace")).parts for path in paths]
    for depth in range(1, max(map(len, pieces)) + 1):
        names = [str(PurePath(*piece[-depth:])) for piece in pieces]
        if len(set(names)) == len(names):
            return names
    raise UserError("data.valid_path names the same dataset twice. Name each once.")
