"""What a run costs beyond its steps. Each figure comes from the real commands, in fresh processes.

    python benchmarks/overheads.py loop       `train`, which loads, logs and saves, against `bench train`
    python benchmarks/overheads.py depth      compile time for 32 layers against 4
    python benchmarks/overheads.py restart    a restart against a cold start

With no --config, the model has 6 layers, hidden size 384, 6 heads, sequence 256 and vocabulary 8192, at batch 8.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shapes import preset_and_flags

from jaxgpt.cli.arguments import Parser
from jaxgpt.config import load_config
from jaxgpt.errors import UserError

Settings = dict[str, object]


class Commands:
    """Runs jaxgpt on one model, with the built-in text as its data."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.folder = folder
        self._preset, flags = preset_and_flags(args)
        model = load_config(self._preset, flags).model
        self.seq_length = model.seq_length
        text = {"data.path": "builtin:python", "data.tokenizer": "byte", "model.vocab_size": model.vocab_size}
        quiet = {"train.eval_iters": 0, "log.sample_tokens": 0}
        self._flags = quiet | ({} if "data.path" in flags else text) | flags

    def run(self, words: Sequence[str], settings: Settings, cache: str = "cache") -> str:
        flags = [f"--config.{key}={value}" for key, value in (self._flags | settings).items()]
        done = subprocess.run(
            [sys.executable, "-m", "jaxgpt", *words, f"--config={self._preset}", *flags],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(self.folder / cache)},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    def train(self, name: str, settings: Settings, cache: str = "cache") -> list[dict[str, Any]]:
        self.run(["train", f"--workdir={self.folder / name}"], settings, cache)
        return [json.loads(line) for line in (self.folder / name / "metrics.jsonl").read_text().splitlines()]


def loop(commands: Commands, args: argparse.Namespace) -> None:
    """`train` is timed between its first and last log lines, by the wall clock, with one save between them."""
    interval = max(args.steps // 4, 1)
    last = interval + args.steps
    settings = {"train.iters": last, "train.log_interval": interval, "checkpoint.interval": last // 2 + 1}
    trained, benched = [], []
    for number in range(args.rounds):
        start, *_, end = commands.train(f"loop{number}", settings)
        seconds = sum(end[key] - start[key] for key in end if key.startswith("time_"))
        trained.append((end["consumed_samples"] - start["consumed_samples"]) * commands.seq_length / seconds)
        result = commands.run(["bench", "train", f"--steps={args.steps}", "--json"], settings)
        benched.append(json.loads(result)["tokens_per_second"])
    report("train against bench train", trained, benched, "tokens/s")


def depth(commands: Commands, args: argparse.Namespace) -> None:
    """Tracing counts too."""
    seconds: dict[int, list[float]] = {32: [], 4: []}
    for _ in range(args.rounds):
        for layers, taken in seconds.items():
            result = commands.run(["explain", "--json"], {"model.num_layers": layers, "compiler.cache": False})
            taken.append(json.loads(result)["compile_seconds"])
    report("compiling 32 layers against 4", *seconds.values(), "s")


def restart(commands: Commands, args: argparse.Namespace) -> None:
    """Each start takes one step and saves. The first finds no checkpoint and an empty compilation cache."""
    compiles: tuple[list[float], ...] = ([], [])
    wholes: tuple[list[float], ...] = ([], [])
    for number in range(args.rounds):
        earlier = 0.0
        for step in (1, 2):
            settings = {"train.iters": 100, "train.exit_at_iter": step, "train.log_interval": 1}
            start = time.perf_counter()
            so_far = commands.train(f"restart{number}", settings, f"cache{number}")[-1]["time_compile"]
            wholes[step - 1].append(time.perf_counter() - start)
            compiles[step - 1].append(so_far - earlier)
            earlier = so_far
    report("compiling at a restart against a cold start", *reversed(compiles), "s")
    report("the whole command, with imports, a step and a save", *reversed(wholes), "s")


def report(title: str, these: list[float], those: list[float], unit: str) -> None:
    this, that = statistics.median(these), statistics.median(those)
    ratios = [a / b for a, b in zip(these, those, strict=True)]
    print(
        f"{title}: {this / that:.3f}x ({min(ratios):.3f} to {max(ratios):.3f} by round), "
        f"{this:,.1f} against {that:,.1f} {unit}",
        flush=True,
    )


def main() -> None:
    measures = {measure.__name__: measure for measure in (loop, depth, restart)}
    parser = Parser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=list(measures))
    parser.add_argument("--config", metavar="PRESET_OR_FILE", help="with --config.KEY=VALUE, as for `jaxgpt train`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40, help="steps that `loop` times in a round (default: 40)")
    try:
        args = parser.parse_words(sys.argv[1:])
        if args.rounds < 1 or args.steps < 2:
            raise UserError("--rounds must be at least 1, and --steps at least 2.")
        with tempfile.TemporaryDirectory() as folder:
            for name in dict.fromkeys(args.measures):
                measures[name](Commands(args, Path(folder)), args)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
