"""Perplexity of one stream of tokens, in overlapping windows."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxgpt.data.cache import Cache
from jaxgpt.data.dataset import Dataset
from jaxgpt.data.document_ends import start_tokens_in
from jaxgpt.data.documents import DocumentReader, expand, format_of
from jaxgpt.data.indexed import IndexedDataset, as_prefix
from jaxgpt.data.preprocess import available_cores, write_datasets
from jaxgpt.data.shard_files import names_shards, without_form
from jaxgpt.data.sharded import open_stored, record_files, record_of
from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.inference.network import Network
from jaxgpt.inference.score import Request, score, windows
from jaxgpt.util.paths import expand_home
from jaxgpt.util.progress import show_tokenizing

logger = logging.getLogger(__name__)

_WINDOWS_AT_ONCE = 1024


@contextlib.contextmanager
def open_tokens(path: str, tokenizer: Tokenizer, key: str = "text") -> Iterator[Dataset]:
    """Tokens as they are stored, a text file as one document, or JSON Lines with an end token after each line.

    Text begins with the model's start token, if it has one.
    """
    prefix = as_prefix(path)
    # A bare glob stands for files of text.
    is_source = names_shards(path) and (expand_home(path).exists() or without_form(path) != path)
    if is_source or Path(f"{prefix}.idx").is_file() or prefix != expand_home(path):
        dataset = open_stored(path, Cache(None)) if is_source else IndexedDataset(prefix)
        if (record := record_of(dataset)) and not record.matches(tokenizer):
            raise UserError(
                f"{path} was made with the tokenizer {record.tokenizer}, and the model's differs ({tokenizer.name}). "
                f"Give the text itself, or preprocess it again. If their ids agree, delete {record_files(dataset)}."
            )
        if start_tokens_in(dataset, record, tokenizer) not in (None, tokenizer.start_tokens):
            had, have = ("with", "without") if tokenizer.start_tokens else ("without", "with")
            logger.warning(
                "The model was trained %s a start token, and %s was made %s one (--prepend-bos). It is scored as is.",
                *(had, path, have),
            )
        yield dataset
        return
    files = expand([path])
    append_eod = tokenizer.eod is not None and (len(files) > 1 or format_of(files[0]) != "text")
    with tempfile.TemporaryDirectory() as folder:
        with show_tokenizing(files) as on_bytes:
            reader, prefixes = DocumentReader([key], on_bytes=on_bytes), [Path(folder, "data")]
            documents = (document for file in files for document in reader.read(file))
            write_datasets(
                documents,
                prefixes,
                tokenizer,
                append_eod=append_eod,
                workers=available_cores(),
                source=path,
                start_tokens=tokenizer.start_tokens,
            )
        yield IndexedDataset(Path(folder, "data"))


def check_windows(tokens: int, context: int, stride: int, longest: int) -> None:
    if tokens < 2:
        raise UserError(f"The first token is never scored, so perplexity needs at least 2, and there are {tokens}.")
    if not 1 <= context <= longest:
        raise UserError(f"--context must be from 1 to the model's own, {longest}, not {context}.")
    if not 1 <= stride <= context:
        raise UserError(f"--stride must be from 1 to the context, {context}, not {stride}: a longer one skips tokens.")


def evaluate_perplexity(
    network: Network,
    dataset: Dataset,
    tokens: int,
    context: int,
    stride: int,
    batch_tokens: int | None = None,
    advance: Callable[[float], object] = lambda _: None,
) -> dict[str, Any]:
    """Each of the first `tokens` tokens is scored once, except the very first, which nothing comes before."""
    total, count, spans = 0.0, 0, windows(tokens, 1, context, stride)
    while some := list(itertools.islice(spans, _WINDOWS_AT_ONCE)):
        requests = [Request(dataset.stretch(start, stop - start), targets) for start, stop, targets in some]
        for scores in score(network, requests, batch_tokens, lambda done: advance(done * stride)):
            total -= float(scores.log_probabilities.sum())
            count += len(scores.log_probabilities)
    loss = total / count
    return {"tokens": count, "loss": loss, "perplexity": perplexity(loss), "context": context, "stride": stride}


def perplexity(loss: float) -> float:
    return float(np.exp(min(loss, 709.0)))  # JSON has no infinity
