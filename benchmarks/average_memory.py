"""The peak memory and the time of `jaxgpt average`, against the number of checkpoints. It needs Linux.

    python benchmarks/average_memory.py --folder DIR --counts 2,8 --config=gpt2_124m [--config.KEY=VALUE ...]

The checkpoints are hard links to one, so DIR needs room for only three times the model, and reads are cached.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from jaxgpt.checkpoint.writer import CheckpointWriter
from jaxgpt.cli.arguments import Parser, add_config_arguments, config_from
from jaxgpt.cli.numbers import series
from jaxgpt.config import Config
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.model.gpt import Gpt
from jaxgpt.util.text import size_text

# A child's ru_maxrss starts from its parent's, so it reports its own peak.
_MEASURED = "import sys; from jaxgpt.cli import main; assert not main(); print(open('/proc/self/status').read())"


def save_checkpoint(workdir: Path, config: Config) -> int:
    """Gives the bytes of its weights."""
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.random(x.shape, np.float32), Gpt(config.model).logical_shapes())
    with CheckpointWriter(workdir, config.checkpoint, load_tokenizer("byte"), {"config": config.to_dict()}) as writer:
        writer.save({"params": params, "optimizer": {"count": np.ones(1)}}, {"progress": {"step": 1}})
    return sum(array.nbytes for array in jax.tree.leaves(params))


def main() -> None:
    parser = Parser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--counts", type=series, default=[2, 8])
    args = parser.parse_words(sys.argv[1:])
    config = config_from(args)
    config = config.override({"model.vocab_size": config.model.vocab_size or 257})
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        size, checkpoints, output = save_checkpoint(Path(folder), config), Path(folder, "checkpoints"), f"{folder}/mean"
        for step in range(2, max(args.counts) + 1):
            shutil.copytree(checkpoints / "1", checkpoints / str(step), copy_function=os.link)
        for count in args.counts:
            words, began = ["average", "--models", folder, f"--last={count}", "--output", output], time.monotonic()
            status = subprocess.run([sys.executable, "-c", _MEASURED, *words], capture_output=True, check=True).stdout
            seconds, peak = time.monotonic() - began, 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", status)[0])
            print(
                f"{count} checkpoints of {size_text(size)}: peak memory {size_text(peak)}, {seconds:.0f} s", flush=True
            )
            shutil.rmtree(output)


if __name__ == "__main__":
    main()
