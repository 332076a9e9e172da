"""Time and memory to the first step of `jaxgpt train` on a folder of shards, and on their merged file.

    python benchmarks/data_shards.py [--shards 1000 10000] [--documents 1000] [--length 50]

The first start has an empty data cache, and the second a full one. The compile cache and the page cache are warm in
both. Every process may open 256 files. The defaults write 2.4 GB.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from data_blend import SETTINGS, start
from data_index import SEQ_LENGTH

from jaxgpt.data.indexed import IndexedWriter

COMPARED_SAMPLES = 2000
VOCAB_SIZE = 257  # with more, the peak of memory would be the logits'


def write_shards(folder: Path, shards: int, documents: int, mean_length: int) -> int:
    generator, tokens = np.random.default_rng(0), 0
    for number in range(shards):
        lengths = generator.integers(0, 2 * mean_length + 1, documents)
        with IndexedWriter(folder / f"{number // 500:03}" / f"shard_{number:05}", np.dtype("<u2")) as writer:
            writer.write_tokens(generator.integers(0, VOCAB_SIZE, lengths.sum(), np.uint16))
            writer.end_documents(lengths)
            tokens += writer.commit().tokens
    return tokens


def jaxgpt(folder: Path, *words: str) -> bytes:
    return subprocess.run(
        [sys.executable, "-m", "jaxgpt", *words], cwd=folder, stdout=subprocess.PIPE, check=True
    ).stdout


def measure(folder: Path, shards: int, documents: int, mean_length: int) -> None:
    tokens = write_shards(folder / "shards", shards, documents, mean_length)
    jaxgpt(folder, "data", "merge", "shards", "--output-prefix", "merged")
    samples = max(tokens * 9 // 10 // SEQ_LENGTH, COMPARED_SAMPLES)
    print(f"{shards:,} shards, {shards * documents:,} documents, {tokens:,} tokens", flush=True)
    start(folder, "warm-up", "merged", 1, samples)
    seen = []
    for path in ("shards", "merged"):
        print(f"  {path}, first start:", start(folder, f"first-{path}", path, 1, samples), flush=True)
        print(f"  {path}, second start:", start(folder, f"second-{path}", path, 1, samples, cold=False), flush=True)
        loss = json.loads((folder / f"first-{path}" / "metrics.jsonl").read_text().splitlines()[0])["loss"]
        seen.append((loss, jaxgpt(folder, "data", "samples", f"--workdir=first-{path}", f"--count={COMPARED_SAMPLES}")))
    if seen[0] != seen[1] or seen[0][1].count(b"\n") != COMPARED_SAMPLES:
        sys.exit("The shards and their merged file gave different samples.")
    print(f"  the first {COMPARED_SAMPLES:,} samples and the first loss are equal", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--documents", type=int, default=1000, help="in each shard")
    parser.add_argument("--length", type=int, default=50, help="a document's mean number of tokens")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    SETTINGS["train.global_batch_size"] = 8
    for shards in args.shards:
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), shards, args.documents, args.length)


if __name__ == "__main__":
    main()
