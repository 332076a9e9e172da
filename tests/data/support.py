"""Small datasets and tokenizers for the data tests."""

import json

import numpy as np

from jaxgpt.data.indexed import IndexedDataset, IndexedWriter
from jaxgpt.data.run_data import RunData
from tests.support import small_config

TEXTS = ["First line.\nSecond line.", "caf\u00e9 \u2028 \U0001f600", "  spaces\r\nand\ttabs ", "<|endoftext|> is text"]


def write_dataset(prefix, documents, dtype="<u2"):
    with IndexedWriter(prefix, np.dtype(dtype)) as writer:
        writer.write_tokens(np.concatenate(documents))
        writer.end_documents(np.array([len(document) for document in documents]))
        return writer.commit()


def counting_dataset(prefix, documents=40, length=25, start=0):
    """No id occurs twice, so a token says where it came from."""
    return write_dataset(prefix, np.arange(start, start + documents * length).reshape(documents, length))


def documents_of(prefix):
    dataset = IndexedDataset(prefix)
    return [dataset[sequence].tolist() for sequence in range(len(dataset))]


def files_of(prefix):
    dataset = IndexedDataset(prefix)
    return dataset.bin_path.read_bytes(), dataset.idx_path.read_bytes()


def json_lines(texts, newline="\n"):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + newline for text in texts)


def run_data(path, train=20, valid=0, test=0, pinned=None, consumed=0, **settings):
    usual = {"data__path": path and str(path), "data__split": "100,0,0", "model__vocab_size": 60000}
    return RunData(small_config(**usual | settings), train, valid, test, pinned, consumed)


def everything(samples):
    return samples.read(np.arange(samples.first, len(samples)))
