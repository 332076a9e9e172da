"""Time and memory to the first step of `jaxgpt train`, on a blend of many datasets.

    python benchmarks/data_blend.py [--batch 1024]

Each start has an empty data cache. The datasets are sparse files of about 20 million tokens in 20,000 documents, with
weights between 0.5 and 1.5. The model is as small as can be. `train.skip_samples` takes a run far into its order.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from data_index import SEQ_LENGTH, write_dataset

from jaxgpt.data.blend import normalise, taken_at

SETTINGS = {
    "model.num_layers": 1,
    "model.hidden_size": 16,
    "model.num_attention_heads": 1,
    "model.seq_length": SEQ_LENGTH,
    "train.micro_batch_size": 8,
    "train.log_interval": 1,
    "train.eval_interval": 10_000,
    "train.eval_iters": 1,
    "log.sample_tokens": 0,
}


def start(folder: Path, run: str, path: str, step: int, samples: int, skip: int = 0, cold: bool = True) -> str:
    """Trains one step, which is the run's `step`. The peak is that of the whole process, its save included."""
    if cold:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    settings = SETTINGS | {"data.path": path, "data.cache_dir": "cache", "train.samples": samples}
    settings |= {"train.exit_at_iter": step} | ({"train.skip_samples": f"0-{skip}"} if skip else {})
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    metrics, began, seconds = folder / run / "metrics.jsonl", time.perf_counter(), None
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "jaxgpt", "train", "--config=tiny", f"--workdir={run}", *flags]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if seconds is None and metrics.exists() and metrics.read_text().count("\n") >= step:
            seconds = time.perf_counter() - began
        time.sleep(0.05)
    if ended[1] or seconds is None:
        sys.exit((folder / "log").read_text())
    return f"{seconds:.1f} s, {ended[2].ru_maxrss / 2**10:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--datasets", type=int, default=1000)
    parser.add_argument("--samples", type=lambda text: int(float(text)), default=10**9)
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    SETTINGS["train.global_batch_size"] = args.batch
    generator, samples = np.random.default_rng(0), args.samples
    with tempfile.TemporaryDirectory() as name:
        folder, words = Path(name), []
        for number, weight in enumerate(generator.uniform(0.5, 1.5, args.datasets)):
            write_dataset(folder / f"part{number}", 20_000 + number, 1000, sparse=True)
            words.append(f"{weight:.6f} part{number}")
        blend, rest = " ".join(words), samples // 1000
        start(folder, "warm-up", "part0", 1, args.batch)
        print("one small dataset:", start(folder, "small", "part0", 1, 100 * args.batch), flush=True)
        print("a new run:", start(folder, "new", blend, 1, samples), flush=True)
        start(folder, "far", blend, 1, rest, skip=samples - rest)
        print("a resume at 99.9%:", start(folder, "far", blend, 2, rest), flush=True)
        print("made twice as long:", start(folder, "far", blend, 3, samples + rest), flush=True)
        print("and resumed at 150%:", start(folder, "far", blend, 4, samples // 2, skip=3 * samples // 2), flush=True)
    for decades in (3, 6, 9):
        shares, began = np.array(normalise(10 ** generator.uniform(-decades, 0, args.datasets))), time.perf_counter()
        taken_at(shares, samples, np.zeros(args.datasets, np.int64))
        print(f"finding the last position, least weight {shares.min():.0e}: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
