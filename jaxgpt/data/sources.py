"""From a name in `data.path` to a checked dataset, tokenizing it first if it is text."""

import contextlib
import functools
import hashlib
import io
import logging
import re
import resource
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from jaxgpt.config import DataConfig
from jaxgpt.data.builtin import python_passages, write_mock
from jaxgpt.data.cache import Cache
from jaxgpt.data.documents import Document, DocumentReader, format_of
from jaxgpt.data.indexed import IndexedDataset, as_prefix
from jaxgpt.data.preprocess import available_cores, write_datasets
from jaxgpt.data.record import Record, read_record, record_path
from jaxgpt.data.samples import check_ids
from jaxgpt.data.tokenizer import Tokenizer, configured_tokenizer
from jaxgpt.errors import UserError
from jaxgpt.progress import show_tokenizing

_TEXT_DOCUMENTS = 1000
_MANY_DATASETS = 20
_FULLY_CHECKED_TOKENS = 1 << 24
_CHECKED_TOKENS = 1 << 19  # of a larger dataset

_OnBytes = Callable[[int], None]

logger = logging.getLogger(__name__)


class Sources:
    """Opens each dataset of a run once. The tokenizer is loaded only if one of them needs it."""

    def __init__(self, data: DataConfig, vocab_size: int) -> None:
        self.cache = Cache(data.cache_dir)
        self._data, self._vocab_size = data, vocab_size
        self._uses_eod = data.eod_mask_loss or data.reset_attention_mask or data.reset_position_ids
        self._opened: dict[str, IndexedDataset] = {}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return configured_tokenizer(self._data)

    @property
    def vocab_size(self) -> int:
        return self._vocab_size or self.tokenizer.vocab_size

    def open(self, name: str) -> IndexedDataset:
        if name not in self._opened:
            if len(self._opened) == _MANY_DATASETS:
                _allow_more_open_files()
            self._opened[name] = self._locate(name)
            self._check(name, self._opened[name])
        return self._opened[name]

    def _locate(self, name: str) -> IndexedDataset:
        if name == "builtin:mock":
            settings = self.vocab_size, self.tokenizer.eod if self._uses_eod else None
            return self.cache.entry("mock", settings, lambda folder: write_mock(folder / "data", *settings), _load)
        if name == "builtin:python":
            passages = python_passages()
            digest = hashlib.sha256("\0".join(passages).encode()).hexdigest()
            return self._tokenized(name, [digest], lambda _: (Document((text,), name) for text in passages), True)
        if name.startswith("builtin:"):
            raise UserError(f"There is no {name}. The built-in data is builtin:python and builtin:mock.")
        path = as_prefix(name)
        if Path(f"{path}.idx").is_file() or path != Path(name).expanduser() or not path.exists():
            return IndexedDataset(name)
        if not path.is_file():
            raise UserError(f"{name} is a folder or a pipe. Give a dataset's prefix, a file, or a glob of them.")
        with path.open("rb") as file:
            key = [hashlib.file_digest(file, "sha256").hexdigest(), format_of(name), self._data.json_key]
        if format_of(name) == "text":
            return self._tokenized(name, key, functools.partial(cut_text, str(path)), False)
        reader = functools.partial(DocumentReader, [self._data.json_key])
        return self._tokenized(name, key, lambda on_bytes: reader(on_bytes=on_bytes).read(str(path)), True)

    def _tokenized(
        self, name: str, key: list[str], documents: Callable[[_OnBytes], Iterable[Document]], append_eod: bool
    ) -> IndexedDataset:
        tokenizer = self.tokenizer
        append_eod = append_eod and tokenizer.eod is not None

        def build(folder: Path) -> None:
            logger.info("Tokenizing %s, once, into %s.", name, self.cache.folder)
            prefixes, workers = [folder / "data"], available_cores()
            with show_tokenizing([str(Path(name).expanduser())]) as on_bytes:
                read = documents(on_bytes)
                write_datasets(read, prefixes, tokenizer, append_eod=append_eod, workers=workers, source=name)

        definition = hashlib.sha256(b"".join(tokenizer.files().values())).hexdigest()
        return self.cache.entry("tokens", [key, tokenizer.fingerprint, definition, tokenizer.eod], build, _load)

    def _check(self, name: str, dataset: IndexedDataset) -> None:
        """Catch a wrong tokenizer now. Every sample is checked again as it is read."""
        record = read_record(dataset)
        if record and not self._agrees_with(record):
            raise UserError(
                f"{name} was made with the tokenizer {record.tokenizer} ({record.tokenizer_kind}, {record.vocab_size} "
                f"ids), and this run's differs: {self.tokenizer.name} ({self.tokenizer.vocab_size} ids). Set "
                f"data.tokenizer to the former, or preprocess again. If their ids agree, delete {record_path(dataset)}."
            )
        head = dataset.stretch(0, dataset.tokens if dataset.tokens <= _FULLY_CHECKED_TOKENS else _CHECKED_TOKENS)
        check_ids(head, self.vocab_size, name)
        if not self._uses_eod or name == "builtin:mock":
            return
        eod = self.tokenizer.eod
        if head.max(initial=0) >= self.tokenizer.vocab_size:
            raise UserError(
                f"{name} holds ids up to {head.max()}, so the tokenizer {self.tokenizer.name} did not make it, and "
                "the end-of-document settings would act on the wrong token. Set data.tokenizer to the dataset's."
            )
        if eod is not None and not (head == eod).any():
            logger.warning(
                "The end-of-document token %d is not among the first %s tokens of %s, so the end-of-document settings "
                "may have nothing to act on. `jaxgpt preprocess --append-eod` adds it.",
                *(eod, f"{len(head):,}", name),
            )

    def _agrees_with(self, record: Record) -> bool:
        if "null" not in (record.tokenizer_kind, self.tokenizer.kind):
            return record.tokenizer_fingerprint == self.tokenizer.fingerprint
        # The null tokenizer says nothing of what ids mean.
        same_end = not self._uses_eod or record.appended_eod in (None, self.tokenizer.eod)
        return same_end and record.vocab_size <= self.tokenizer.vocab_size


def _allow_more_open_files() -> None:
    """Each dataset of a blend keeps a few files open, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def cut_text(path: str, on_bytes: _OnBytes) -> Iterator[Document]:
    """A plain text file as about a thousand documents of like size, cut at line ends, so that it can be split."""
    total = sum(map(len, DocumentReader(on_bytes=lambda _: on_bytes(0)).text_blocks(path)))
    lines: list[str] = []
    position = passed = 0
    for block in DocumentReader(on_bytes=on_bytes).text_blocks(path):
        for line in io.StringIO(block, newline=""):
            for stretch in _stretches(line, total):
                lines.append(stretch)
                position += len(stretch)
                if (mark := position * _TEXT_DOCUMENTS // total) > passed:
                    yield Document(("".join(lines),), path)
                    lines, passed = [], mark


def _stretches(line: str, total: int) -> Iterator[str]:
    """A line that is a large part of its file is cut before spaces: a file with no line ends must split too."""
    start = 0
    if len(line) > max(total // 100, 4096):
        size, space = max(total // _TEXT_DOCUMENTS // 4, 256), re.compile(r"\s")
        while start + 2 * size < len(line):
            found = space.search(line, start + size, start + 2 * size)
            stop = found.start() if found else start + size
            yield line[start:stop]
            start = stop
    yield line[start:]


def _load(folder: Path) -> IndexedDataset:
    return IndexedDataset(folder / "data")
