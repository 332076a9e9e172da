"""Several indexed datasets as one."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxgpt.data.indexed import IndexedDataset, IndexedWriter
from jaxgpt.data.record import merged_record, read_record, record_path, write_record
from jaxgpt.errors import UserError

_CHUNK = 1 << 22
_MEGATRON_TYPES = {np.dtype("<u4"): np.dtype("<i4"), np.dtype("<u8"): np.dtype("<i4")}  # for those that it lacks

logger = logging.getLogger(__name__)


def merge_datasets(prefixes: Sequence[str], output: Path) -> IndexedDataset:
    """Join datasets in order, in a dtype that holds the ids of all. They are opened in turn: there may be thousands."""
    dtypes, records, without_table = set(), {}, set()
    for prefix in prefixes:
        dataset = IndexedDataset(prefix)
        if dataset.idx_path.resolve() == Path(f"{output}.idx").resolve():
            raise UserError(f"The output {output} is also one of the datasets to merge. Choose another prefix.")
        if dataset.has_modes:
            raise UserError(f"{dataset.idx_path} is multimodal, and merging would lose its modes. Leave it out.")
        _check_offsets(dataset)
        if not _has_whole_table(dataset):
            without_table.add(prefix)
            logger.warning(
                "The table of documents in %s does not run in order from 0 to its %s sequences. Each sequence is "
                "merged as a document, which is how training takes it.",
                *(dataset.idx_path, f"{len(dataset):,}"),
            )
        dtypes.add(_MEGATRON_TYPES.get(dataset.dtype, dataset.dtype))
        if prefix in records:
            logger.warning("%s is named more than once, and is merged each time.", prefix)
        records[prefix] = read_record(dataset)
    record = merged_record(records)
    with IndexedWriter(output, np.result_type(*dtypes)) as writer:
        for prefix in prefixes:
            _append(IndexedDataset(prefix), writer, prefix not in without_table)
        merged = writer.commit()
    if record:
        write_record(merged, record)
    else:
        record_path(merged).unlink(missing_ok=True)
    return merged


def _append(dataset: IndexedDataset, writer: IndexedWriter, with_table: bool) -> None:
    earlier = writer.sequences
    for start in range(0, dataset.tokens, _CHUNK):
        tokens = dataset.stretch(start, _CHUNK)
        if dataset.dtype in _MEGATRON_TYPES and tokens.max() >= 2**31:
            raise UserError(f"{dataset.bin_path} holds the id {tokens.max()}, so it is damaged. Copy it again.")
        writer.write_tokens(tokens)
    for start in range(0, max(len(dataset), dataset.documents), _CHUNK):
        lengths = dataset.lengths[start : start + _CHUNK]
        ends = dataset.boundaries[start + 1 : start + 1 + _CHUNK] if with_table else start + 1 + np.arange(len(lengths))
        writer.add_index(lengths, earlier + ends)


def _check_offsets(dataset: IndexedDataset) -> None:
    """The tokens are copied as they lie, so each sequence must start where the one before it ends."""
    position = 0
    for start in range(0, len(dataset), _CHUNK):
        sizes = dataset.lengths[start : start + _CHUNK].astype(np.int64) * dataset.dtype.itemsize
        if len(wrong := np.flatnonzero(dataset.offsets[start : start + _CHUNK] != position + np.cumsum(sizes) - sizes)):
            raise UserError(
                f"{dataset.idx_path} is damaged: the offset of sequence {start + wrong[0]:,} disagrees with the "
                "lengths before it. Copy it again, or run `jaxgpt preprocess` again."
            )
        position += int(sizes.sum())


def _has_whole_table(dataset: IndexedDataset) -> bool:
    table = dataset.boundaries
    if not len(table) or table[0] != 0 or table[-1] != len(dataset):
        return False
    chunks = (table[start : start + _CHUNK + 1] for start in range(0, len(table), _CHUNK))
    return all((chunk[:-1] <= chunk[1:]).all() for chunk in chunks)
