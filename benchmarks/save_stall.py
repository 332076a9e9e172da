"""How long a save holds training up, against how long it takes to write.

    python benchmarks/save_stall.py --folder DIR --config=gpt2_124m [--config.KEY=VALUE ...]

DIR should be on the disk that runs will use. The state does not depend on the batch, so a small one will do.
"""

import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np

from jaxgpt.checkpoint.writer import CheckpointWriter
from jaxgpt.cli.arguments import Parser, add_config_arguments, config_from
from jaxgpt.cluster.runtime import configure
from jaxgpt.data.tokenizer import load_tokenizer
from jaxgpt.train.step import Trainer
from jaxgpt.train.strategy import strategy_from_config


def main() -> None:
    parser = Parser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--saves", type=int, default=3)
    args = parser.parse_words(sys.argv[1:])
    config = config_from(args).override({"checkpoint.keep": 0})
    configure(config.compiler)
    trainer = Trainer(config, strategy_from_config(config, jax.device_count()))
    state = trainer.init_state()
    shape = (len(trainer.host_rows), config.model.seq_length + 1)
    batch = trainer.place_batch(np.random.default_rng(0).integers(config.model.vocab_size, size=shape), 0)

    def step() -> float:
        nonlocal state
        began = time.perf_counter()
        state, _ = jax.block_until_ready(trainer.step(state, batch))
        return time.perf_counter() - began

    usual = statistics.median([step() for _ in range(4)][1:])
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(trainer.export_state(state)))
    print(f"{jax.devices()[0].device_kind}: {size / 1e9:.2f} GB of state; a step takes {usual:.2f} s")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        writer = CheckpointWriter(Path(folder), config.checkpoint, load_tokenizer("byte"), {})
        with writer:
            for number in range(1, args.saves + 1):
                began, ended = time.perf_counter(), []
                writer.save(trainer.export_state(state), {"progress": {"step": number}})
                stall = time.perf_counter() - began
                waiter = threading.Thread(target=lambda e=ended: (writer.wait(), e.append(time.perf_counter())))
                waiter.start()
                lost = 0.0
                while waiter.is_alive():
                    lost += step() - usual
                write = ended[0] - began
                print(
                    f"save {number}: written in {write:.2f} s; the loop stood still for {stall:.3f} s "
                    f"({stall / write:.1%}); the steps meanwhile took {lost:.2f} s longer ({lost / write:.0%})"
                )


if __name__ == "__main__":
    main()
