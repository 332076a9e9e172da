"""Several indexed datasets as one."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxgpt.data.indexed import IndexedDataset, IndexedWriter
from jaxgpt.data.record import Record, read_record, record_path, write_record
from jaxgpt.errors import UserError

_CHUNK = 1 << 22

logger = logging.getLogger(__name__)


def merge_datasets(prefixes: Sequence[str], output: Path) -> IndexedDataset:
    """Join datasets in order, in a dtype that holds the ids of all. They are opened in turn: there may be thousands."""
    dtypes, records = [], {}
    for prefix in prefixes:
        dataset = IndexedDataset(prefix)
        if dataset.idx_path.resolve() == Path(f"{output}.idx").resolve():
            raise UserError(f"The output {output} is also one of the datasets to merge. Choose another prefix.")
        if dataset.has_modes:
            raise UserError(f"{dataset.idx_path} is multimodal, and merging would lose its modes. Leave it out.")
        dtypes.append(dataset.dtype)
        records[prefix] = read_record(dataset)
    record = _common_record(records)
    with IndexedWriter(output, np.result_type(*set(dtypes))) as writer:
        for dataset in map(IndexedDataset, prefixes):
            earlier = writer.sequences
            for start in range(0, dataset.tokens, _CHUNK):
                writer.write_tokens(dataset.stretch(start, _CHUNK))
            for start in range(0, max(len(dataset), dataset.documents), _CHUNK):
                chunk = slice(start, start + _CHUNK)
                writer.add_index(dataset.lengths[chunk], earlier + dataset.boundaries[1:][chunk])
        merged = writer.commit()
    if record:
        write_record(merged, record)
    else:
        record_path(merged).unlink(missing_ok=True)
    return merged


def _common_record(records: dict[str, Record | None]) -> Record | None:
    known = {prefix: record for prefix, record in records.items() if record}
    if not known:
        return None
    first, common = next(iter(known.items()))
    for prefix, record in known.items():
        if record.tokenizer_fingerprint != common.tokenizer_fingerprint:
            raise UserError(
                f"{first} was made with the tokenizer {common.tokenizer}, and {prefix} with a different one, "
                f"{record.tokenizer}. Preprocess them with the same tokenizer."
            )
    if unknown := [prefix for prefix in records if prefix not in known]:
        logger.warning("%s has no record of its tokenizer, and is taken to share %s.", unknown[0], common.tokenizer)
    if len({record.appended_eod for record in known.values()}) > 1:
        logger.warning("These datasets do not all end their documents with the same token, or with one at all.")
        return dataclasses.replace(common, appended_eod=None)
    return common
