"""The training, validation and test samples of a run."""

import errno
import hashlib
import logging
import os
from pathlib import PurePath
from typing import Any

from jaxgpt.config import Config, DataConfig
from jaxgpt.data.indexed import IndexedDataset, as_prefix
from jaxgpt.data.limits import check_datasets
from jaxgpt.data.order import describe_order, resume_order
from jaxgpt.data.paths import parse_paths, parse_split
from jaxgpt.data.sample_index import DatasetSplit
from jaxgpt.data.samples import Samples
from jaxgpt.data.sources import Sources
from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.util.progress import keep_alive

SPLITS = {"train": "training", "valid": "validation", "test": "test"}

logger = logging.getLogger(__name__)


class RunData:
    """`pinned` is the `order` of an earlier part of the run, which had trained on `consumed` samples."""

    def __init__(
        self,
        config: Config,
        train_samples: int,
        valid_samples: int,
        test_samples: int,
        pinned: dict[str, Any] | None = None,
        consumed: int = 0,
    ) -> None:
        data, seed, seq_length = config.data, config.train.seed, config.model.seq_length
        self._sources = sources = Sources(data, config.model.vocab_size)
        sizes = {"train": train_samples, "valid": valid_samples, "test": test_samples}
        # Every split is opened and checked before the first index is built, which may take minutes.
        train, weights = _select(data, sources, "train")
        valid, valid_weights = _select(data, sources, "valid") if valid_samples else ([], None)
        test, test_weights = _select(data, sources, "test") if test_samples else ([], None)
        _warn_of_repeats(train, "data.train_path" if data.train_path else "data.path")
        if data.test_path:
            _warn_of_repeats(test, "data.test_path")
        self.order = describe_order(train, weights, seed, seq_length, sizes)
        if pinned is not None:
            self.order = resume_order(self.order, pinned, consumed, data.allow_new_order)

        def build(split: str, parts: list[DatasetSplit], weights: list[float] | None) -> Samples:
            for part in parts:
                if part.tokens <= seq_length:
                    message = "The %s split of %s has only %d tokens, so each sample repeats them."
                    logger.warning(message, SPLITS[split], part.name, part.tokens)
            return Samples(
                parts,
                weights,
                size=sizes[split],
                planned=self.order["planned"][split],
                first=self.order["first_sample"] if split == "train" else 0,
                seq_length=seq_length,
                seed=seed,
                vocab_size=sources.vocab_size,
                cache=sources.cache,
            )

        self.train = build("train", train, self.order["weights"])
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

    @property
    def tokenizer(self) -> Tokenizer:
        return self._sources.tokenizer


def training_tokens(config: Config) -> int:
    """Tokens in one epoch of the training split, over all of its datasets."""
    parts, _ = _select(config.data, Sources(config.data, config.model.vocab_size), "train")
    return sum(part.tokens for part in parts)


def _select(data: DataConfig, sources: Sources, split: str) -> tuple[list[DatasetSplit], list[float] | None]:
    """A split's datasets and their weights. There are none if it has no path and no share."""
    if own_path := getattr(data, f"{split}_path"):
        names, weights = parse_paths(own_path, f"data.{split}_path")
        weights, (low, high) = weights if len(names) > 1 else None, (0.0, 1.0)
    elif data.path:
        names, weights = parse_paths(data.path, "data.path")
        low, high = parse_split(data.split)[list(SPLITS).index(split)]
    elif split == "train":
        raise UserError("There is no data to train on. Set data.path to a dataset's prefix, a file, or builtin:mock.")
    else:
        return [], None
    if low == high:
        if split == "train":
            raise UserError(f"data.split={data.split} leaves the training split empty. Its first share is training's.")
        return [], None
    check_datasets(len(names), f"data.{split}_path" if own_path else "data.path")
    parts = []
    for name in names:
        dataset = _open(sources, name, len(names))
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
                f"The {SPLITS[split]} split of {name} is empty: data.split={data.split} gives it no tokens of the "
                f"{len(dataset):,} documents. Give it a larger share{otherwise}."
            )
        dataset.release_pages()
    return parts, weights


def _open(sources: Sources, name: str, among: int) -> IndexedDataset:
    keep_alive()
    try:
        return sources.open(name)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise UserError(
            f"Each of the {among:,} datasets keeps a file open, and this process may not open so many. "
            "Raise `ulimit -Hn`, or join some with `jaxgpt data merge`."
        ) from error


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


def _digest_of_ids(dataset: IndexedDataset) -> str:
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
