"""Kill a run with SIGKILL at random moments, restart it each time, and compare it with an unbroken run, bit for bit.

    python benchmarks/chaos.py --kills 50 --seed 0 [--config.KEY=VALUE ...]

Each start is a fork of this process, which has imported everything and touched no device, so a kill costs seconds.
"""

import argparse
import collections
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import jax
import tensorboard.summary  # noqa: F401

import jaxgpt.job.training  # noqa: F401
from jaxgpt import cli
from jaxgpt.array_store import read_tree
from jaxgpt.checkpoint_files import find_checkpoint

INTERVAL = 8
# What appears as a save begins, writes its arrays, has written them, is about to be renamed, and is complete.
SAVE_STAGES = (".partial*", ".partial*/*/*/d/*", ".partial", ".partial/checksums.json", "")
SETTINGS = {
    "model.num_layers": 2,
    "model.hidden_size": 32,
    "model.seq_length": 16,
    "model.hidden_dropout": 0.1,
    "train.log_interval": 1,
    "train.eval_interval": 12,
    "train.eval_iters": 2,
    "checkpoint.interval": INTERVAL,
    "checkpoint.keep": 1,
    "log.sample_tokens": 0,
}


def start(workdir: Path, flags: list[str], moment: str | None, rng: random.Random, startup: float) -> float | None:
    """One start of the run. Returns the seconds to its first step if it ran to the end, and None if it was killed."""
    reader, writer = os.pipe()
    began, child = time.monotonic(), os.fork()
    if child == 0:
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        try:
            os._exit(cli.main(["train", f"--workdir={workdir}", *flags]))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writer)
    lines, steps, first_step = [], 0, 0.0
    wanted = rng.randint(1, 2 * INTERVAL)
    with os.fdopen(reader, errors="replace") as output:
        if moment == "start-up":
            time.sleep(rng.uniform(0, startup))
        else:
            for line in output:
                lines.append(line)
                if match := re.match(r"step +(\d+)/\d+ \| loss", line):
                    steps, first_step = steps + 1, first_step or time.monotonic() - began
                    if moment == "save" and int(match[1]) % INTERVAL == 0:
                        await_stage(workdir / "checkpoints", match[1], rng.choice(SAVE_STAGES))
                    elif moment != "step" or steps < wanted:
                        continue
                    time.sleep(rng.uniform(0, 0.02))
                    break
        if moment:
            os.kill(child, signal.SIGKILL)
        lines += output
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status not in (0, -signal.SIGKILL) or any("damaged" in line for line in lines):
        sys.exit(f"A start went wrong, with status {status}:\n{''.join(lines[-30:])}")
    return first_step if status == 0 else None


def await_stage(checkpoints: Path, step: str, stage: str) -> None:
    """Timing by the disk, and not by the clock, reaches the end of a save on a machine of any speed."""
    deadline = time.monotonic() + 60
    while not ((checkpoints / step).exists() or any(checkpoints.glob(step + stage)) or time.monotonic() > deadline):
        time.sleep(0.002)


def outcome(workdir: Path) -> dict[str, object]:
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    losses = [{name: value for name, value in line.items() if name == "step" or "loss" in name} for line in lines]
    trees = {name: read_tree(find_checkpoint(workdir).path / name) for name in ("params", "optimizer")}
    return {"losses": losses} | {name: jax.tree.map(lambda leaf: leaf.tobytes(), tree) for name, tree in trees.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args, more = parser.parse_known_args()
    steps = INTERVAL * (args.kills + 4)
    flags = [f"--config.{key}={value}" for key, value in (SETTINGS | {"train.iters": steps}).items()] + more
    rng, kills, in_save = random.Random(args.seed), collections.Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        unbroken, victims = Path(folder, "unbroken"), [Path(folder, "killed-0")]
        start(unbroken, flags, None, rng, 0)
        # With the caches warm, a second run shows how long a start takes.
        startup = start(Path(folder, "timed"), [*flags, "--config.train.exit_at_iter=1"], None, rng, 0)
        while kills.total() < args.kills:
            moment = rng.choice(["start-up", "step", "step", "save", "save"])
            if start(victims[-1], flags, moment, rng, startup) is not None:  # it reached its end first
                victims.append(Path(folder, f"killed-{len(victims)}"))
                continue
            kills[moment] += 1
            left = sorted(entry.name for entry in victims[-1].glob("checkpoints/*"))
            in_save += moment != "start-up" and not all(name.isdecimal() for name in left)
            print(f"kill {kills.total()} ({moment}) left {left}", file=sys.stderr, flush=True)
        start(victims[-1], flags, None, rng, 0)
        expected = outcome(unbroken)
        different = {name for victim in victims for name, found in outcome(victim).items() if found != expected[name]}
    print(f"{kills.total()} kills in {steps} steps: {dict(kills)}; {in_save} cut a save short.")
    print(f"DIFFERENT: {sorted(different)}" if different else "Weights, optimizer state and losses have the same bits.")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
