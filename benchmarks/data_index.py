"""Indexes and the loader at scale.

    python benchmarks/data_index.py index loader

`index` writes a sparse 20 GB file, and also times megatron-core if that is installed.
"""

import argparse
import importlib.util
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxgpt.config import load_config
from jaxgpt.data.indexed import IndexedWriter
from jaxgpt.data.loader import load_batches
from jaxgpt.data.run_data import RunData
from jaxgpt.data.samples import Samples

SEQ_LENGTH = 2048
VOCAB_SIZE = 50_257


def write_dataset(prefix: Path, documents: int, mean_length: int, sparse: bool) -> int:
    generator = np.random.default_rng(documents)
    lengths = generator.integers(1, 2 * mean_length, documents)
    with IndexedWriter(prefix, np.dtype("<u2")) as writer:
        if sparse:
            os.truncate(next(prefix.parent.glob(f"{prefix.name}.bin.*.partial")), 2 * lengths.sum())
        else:
            writer.write_tokens(generator.integers(0, VOCAB_SIZE, lengths.sum(), np.uint16))
        writer.end_documents(lengths)
        return writer.commit().tokens


def timed_open(folder: Path, path: str, samples: int) -> tuple[Samples, float]:
    """From the settings to the first sample."""
    settings = {"data.path": path, "data.split": "1", "data.cache_dir": folder / "cache"}
    config = load_config("tiny", settings | {"model.seq_length": SEQ_LENGTH, "model.vocab_size": VOCAB_SIZE})
    start = time.perf_counter()
    train = RunData(config, samples, 0, 0).train
    train.read(np.array([samples - 1]))
    return train, time.perf_counter() - start


def megatron_seconds(folder: Path, prefix: str, samples: int) -> float:
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer

    off = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")
    config = GPTDatasetConfig(
        random_seed=1234,
        sequence_length=SEQ_LENGTH,
        blend=([prefix], None),
        split="1",
        path_to_cache=str(folder / "megatron"),
        tokenizer=NullTokenizer(VOCAB_SIZE),
        **dict.fromkeys(off, False),
    )
    start = time.perf_counter()
    BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0][samples - 1]
    return time.perf_counter() - start


def index(folder: Path) -> None:
    tokens = write_dataset(folder / "large", 10**7, 1000, sparse=True)
    arguments = folder, str(folder / "large"), (tokens - 1) // SEQ_LENGTH
    built, reopened = timed_open(*arguments)[1], timed_open(*arguments)[1]
    print(f"10M documents, {tokens / 1e9:.1f}B tokens: built in {built:.2f} s, reopened in {reopened:.2f} s")
    if importlib.util.find_spec("megatron"):
        theirs = megatron_seconds(*arguments)
        print(f"megatron-core: built in {theirs:.2f} s; jaxgpt takes {built / theirs:.2f} times that")


def loader(folder: Path) -> None:
    for mean_length, rows in ((1000, 64), (1000, 8), (100, 64)):
        prefix = folder / f"documents{mean_length}"
        count = (write_dataset(prefix, 10**8 // mean_length, mean_length, sparse=False) - 1) // SEQ_LENGTH
        samples, spans = timed_open(folder, str(prefix), count)[0], [(i * rows, rows) for i in range(20_000 // rows)]
        start = time.perf_counter()
        tokens = sum(len(batch) * SEQ_LENGTH for batch in load_batches(samples, spans, np.arange(rows), workers=2))
        rate = tokens / (time.perf_counter() - start)
        print(f"loader, documents of {mean_length} tokens, {rows} rows a batch: {rate / 1e6:.1f}M tokens/s")


def main() -> None:
    measures = {"index": index, "loader": loader}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=measures)
    for name in parser.parse_args().measures:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](Path(folder))


if __name__ == "__main__":
    main()
