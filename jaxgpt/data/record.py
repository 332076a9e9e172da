"""The note beside a dataset that says which tokenizer made it."""

import dataclasses
import json
import logging
from pathlib import Path

from jaxgpt.data.indexed import IndexedDataset
from jaxgpt.json_files import check_format, read_stored_object

RECORD_FORMAT = 1
RECORD_ENDING = ".jaxgpt.json"

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Record:
    tokenizer: str
    tokenizer_kind: str
    tokenizer_fingerprint: str
    vocab_size: int
    appended_eod: int | None
    """The token that was put after each document, if any."""


def record_path(dataset: IndexedDataset) -> Path:
    return Path(f"{dataset.prefix}{RECORD_ENDING}")


def write_record(dataset: IndexedDataset, record: Record) -> None:
    content = {"format": RECORD_FORMAT, "dataset_fingerprint": dataset.fingerprint, **dataclasses.asdict(record)}
    partial = record_path(dataset).with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=2) + "\n")
    partial.replace(record_path(dataset))


def read_record(dataset: IndexedDataset) -> Record | None:
    path = record_path(dataset)
    if not path.is_file():
        return None
    content, fields = read_stored_object(path), [field.name for field in dataclasses.fields(Record)]
    check_format(content, RECORD_FORMAT, path, ("format", "dataset_fingerprint", *fields))
    if content["dataset_fingerprint"] != dataset.fingerprint:
        logger.warning("%s has changed since %s was written, so its tokenizer is unknown.", dataset.prefix, path.name)
        return None
    return Record(**{field: content[field] for field in fields})
