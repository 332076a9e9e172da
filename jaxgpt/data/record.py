"""The note beside a dataset that says which tokenizer made it."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxgpt.data.indexed import IndexedDataset
from jaxgpt.data.jobs import job_series
from jaxgpt.data.tokenizer import Tokenizer
from jaxgpt.errors import UserError
from jaxgpt.util.json_files import check_format, read_stored_object

RECORD_FORMAT = 1
RECORD_ENDING = ".jaxgpt.json"

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Record:
    tokenizer: str
    tokenizer_kind: str
    tokenizer_fingerprint: str
    """Of the vocabulary."""
    vocab_size: int
    appended_eod: int | None
    """The token that was put after each document, if any."""
    prepended_bos: tuple[int, ...] = ()
    """The tokens that were put before each document."""
    full_fingerprint: str | None = None
    """Of all that decides the ids. Version 0.1.0 wrote none."""
    jobs_fingerprint: str | None = None
    """Of the inputs and settings that the jobs of one `preprocess --job` must share."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, appended_eod: int | None, prepended_bos: tuple[int, ...]) -> "Record":
        identity = tokenizer.name, tokenizer.kind, tokenizer.vocabulary_fingerprint, tokenizer.vocab_size
        return cls(*identity, appended_eod, prepended_bos, tokenizer.fingerprint)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Record":
        stated = {field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content}
        stated["prepended_bos"] = tuple(content.get("prepended_bos") or ())
        return cls(**stated)

    def matches(self, tokenizer: Tokenizer) -> bool:
        if self.full_fingerprint:
            return self.full_fingerprint == tokenizer.fingerprint
        return self.tokenizer_fingerprint == tokenizer.vocabulary_fingerprint or self.predates_settings_of(tokenizer)

    def predates_settings_of(self, tokenizer: Tokenizer) -> bool:
        """Whether version 0.1.0 made the dataset from this tokenizer's main file, and other files change its ids."""
        if self.full_fingerprint or self.tokenizer_fingerprint == tokenizer.vocabulary_fingerprint:
            return False
        return self.tokenizer_fingerprint in tokenizer.main_file()


def record_path(dataset: IndexedDataset) -> Path:
    return Path(f"{dataset.prefix}{RECORD_ENDING}")


def write_record(dataset: IndexedDataset, record: Record) -> None:
    content = {"format": RECORD_FORMAT, "dataset_fingerprint": dataset.fingerprint, **dataclasses.asdict(record)}
    if record.jobs_fingerprint is None:
        del content["jobs_fingerprint"]
    partial = record_path(dataset).with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=2) + "\n")
    partial.replace(record_path(dataset))


def read_record(dataset: IndexedDataset, verify: bool = True) -> Record | None:
    path = record_path(dataset)
    if not path.is_file():
        return None
    content, fields = read_stored_object(path), dataclasses.fields(Record)
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    check_format(content, RECORD_FORMAT, path, ("format", "dataset_fingerprint", *required))
    if verify and content["dataset_fingerprint"] != dataset.fingerprint:
        logger.warning("%s has changed since %s was written, so its tokenizer is unknown.", dataset.prefix, path.name)
        return None
    return Record.from_json(content)


def merged_record(records: Mapping[str, Record | None]) -> Record | None:
    """The record of these datasets, by prefix, as one."""
    known = {prefix: record for prefix, record in records.items() if record}
    if not known:
        return None
    first = next((prefix for prefix, record in known.items() if record.full_fingerprint), next(iter(known)))
    common = dataclasses.replace(known[first], jobs_fingerprint=None)
    firsts_of_series: dict[str, str] = {}
    for prefix, record in known.items():
        same_rules = record.full_fingerprint in (None, common.full_fingerprint)
        if record.tokenizer_fingerprint != common.tokenizer_fingerprint or not same_rules:
            raise UserError(
                f"{first} was made with the tokenizer {common.tokenizer}, and {prefix} with a different one, "
                f"{record.tokenizer}. Preprocess them with the same tokenizer."
            )
        sibling = firsts_of_series.setdefault(job_series(prefix) or prefix, prefix)
        if known[sibling].jobs_fingerprint != record.jobs_fingerprint:
            raise UserError(
                f"The jobs that wrote {sibling} and {prefix} had different inputs or settings, so their shares do "
                "not fit together. Run the jobs again, with the same command but for --job."
            )
    if unknown := [prefix for prefix in records if prefix not in known]:
        logger.warning("%s has no record of its tokenizer, and is taken to share %s.", unknown[0], common.tokenizer)
    if len({record.appended_eod for record in known.values()}) > 1:
        logger.warning("These datasets do not all end their documents with the same token, or with one at all.")
        common = dataclasses.replace(common, appended_eod=None)
    if len({record.prepended_bos for record in known.values()}) > 1:
        logger.warning("Only some of these datasets begin their documents with a start token (--prepend-bos).")
        common = dataclasses.replace(common, prepended_bos=())
    return common
