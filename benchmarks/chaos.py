"""Kill runs with SIGKILL at random moments, restart them each time, and compare them with an unbroken run.

    python benchmarks/chaos.py --kills 200 --seed 0 [--one-layout] [--config.KEY=VALUE ...]

Between starts a run moves to another odd name, takes another layout, and may lose its config.json or have its newest
checkpoint damaged. With --one-layout the results must have the same bits; otherwise they must agree to rounding.
Each start is a fork of this process, which has imported everything and touched no device, so a kill costs seconds.
"""

import argparse
import collections
import json
import logging
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import jax
import numpy as np
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import jaxgpt.run.training  # noqa: F401
from jaxgpt import cli
from jaxgpt.checkpoint.array_store import read_tree
from jaxgpt.checkpoint.format import find_checkpoint, saved_steps

INTERVAL, STEPS, TOLERANCE = 4, 48, 1e-5
# What appears as a save begins, writes its arrays, has written them, is about to be renamed, and is complete.
SAVE_STAGES = (".partial*", ".partial*/*/*/d/*", ".partial", ".partial/checksums.json", "")
SETTINGS = {
    "model.num_layers": 2,
    "model.hidden_size": 32,
    "model.seq_length": 16,
    "model.hidden_dropout": 0.1,
    "train.iters": STEPS,
    "train.global_batch_size": 8,
    "train.log_interval": 1,
    "train.eval_interval": 12,
    "train.eval_iters": 2,
    "checkpoint.interval": INTERVAL,
    "checkpoint.keep": 2,
    "log.sample_tokens": 0,
}
PLAIN = {"tensor": 1, "pipeline": 1, "zero": 0, "sequence": False}
LAYOUTS = [  # devices, and the `parallel` keys
    (1, {}),
    (2, {"zero": 3}),
    (2, {"tensor": 2, "sequence": True}),
    (2, {"pipeline": 2}),
    (4, {"tensor": 2, "zero": 1}),
]
NAMES = [
    "lr[3e-4]",
    "a\\b",
    "two words",
    "*?",
    "100%25#x",
    'it\'s "é"',
    "new\nline",
    "caf\udce9",
    "\x1b[2J",
    "{a,b}",
    "-x",
]


def start(
    workdir: Path,
    flags: list[str],
    layout: tuple[int, dict],
    moment: str | None,
    rng: random.Random,
    startup: float = 0,
) -> float | None:
    """One start of the run. Returns the seconds to its first step if it ran to the end, and None if it was killed."""
    reader, writer = os.pipe()
    began, child = time.monotonic(), os.fork()
    if child == 0:
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        try:
            jax.config.update("jax_num_cpu_devices", layout[0])
            parallel = [f"--config.parallel.{key}={value}" for key, value in (PLAIN | layout[1]).items()]
            os._exit(cli.main(["train", f"--workdir={workdir}", *flags, *parallel]))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writer)
    lines, steps, first_step = [], 0, 0.0
    wanted = rng.randint(1, 5 * INTERVAL)
    with os.fdopen(reader, errors="replace") as output:
        if moment == "start-up":
            time.sleep(rng.uniform(0, startup))
        else:
            for line in output:
                lines.append(line)
                if match := re.match(r"step +(\d+)/\d+ \| loss", line):
                    steps, first_step = steps + 1, first_step or time.monotonic() - began
                    if moment is None or steps < wanted or (moment == "save" and int(match[1]) % INTERVAL):
                        continue
                    if moment == "save":
                        await_stage(workdir / "checkpoints", match[1], rng.choice(SAVE_STAGES))
                    time.sleep(rng.uniform(0, 0.02))
                    break
        if moment:
            os.kill(child, signal.SIGKILL)
        lines += output
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status not in (0, -signal.SIGKILL):
        sys.exit(f"A start went wrong, with status {status}:\n{''.join(lines[-30:])}")
    return first_step if status == 0 else None


def await_stage(checkpoints: Path, step: str, stage: str) -> None:
    """Timing by the disk, and not by the clock, reaches the end of a save on a machine of any speed."""
    deadline = time.monotonic() + 60
    while not ((checkpoints / step).exists() or any(checkpoints.glob(step + stage)) or time.monotonic() > deadline):
        time.sleep(0.002)


class Victim:
    """A run, with what has been done to it and every line that it was ever seen to hold."""

    def __init__(self, home: Path, rng: random.Random) -> None:
        home.mkdir()
        self.workdir, self._rng = home / rng.choice(NAMES), rng
        self._lines: set[bytes] = set()
        self._damaged: set[int] = set()
        self._damages = 0

    def lines(self, name: str) -> list[bytes]:
        file = self.workdir / name
        return file.read_bytes().split(b"\n")[:-1] if file.exists() else []

    def mistreat(self, done: collections.Counter) -> None:
        self._lines.update(self.lines("metrics.jsonl"))
        if not self.workdir.exists():
            return
        self.workdir = self.workdir.rename(self.workdir.with_name(self._rng.choice(NAMES)))
        checkpoints = self.workdir / "checkpoints"
        if len(list(checkpoints.glob("*.damaged*"))) == self._damages:
            self._damaged.clear()
        whole = [step for step in saved_steps(checkpoints) if step not in self._damaged]
        if len(whole) > 1 and not self._damaged and self._rng.random() < 0.35:
            damage(checkpoints / str(whole[-1]), self._rng)
            self._damaged.add(whole[-1])
            self._damages += 1
            done["damaged the newest checkpoint"] += 1
        if whole and self._rng.random() < 0.15:
            os.truncate(self.workdir / "config.json", self._rng.randrange(100))
            done["tore config.json"] += 1

    def flags(self, all_flags: list[str]) -> list[str]:
        """Once it has a checkpoint, its own settings serve as well as its command."""
        can_tell = saved_steps(self.workdir / "checkpoints") and self._rng.random() < 0.5
        return [f"--config={self.workdir}"] if can_tell else all_flags

    def faults(self) -> list[str]:
        """In the history of the finished run."""
        events = shutil.copytree(self.workdir / "tensorboard", self.workdir.with_name("events"))
        curve = EventAccumulator(str(events), size_guidance={"tensors": 0}).Reload().Tensors("loss")
        checks = {
            "lines were lost": self._lines <= {*self.lines("metrics.jsonl"), *self.lines("metrics.superseded.jsonl")},
            "TensorBoard lacks or repeats steps": [event.step for event in curve] == list(range(1, STEPS + 1)),
            "it is not called finished": json.loads((self.workdir / "status.json").read_text())["status"] == "finished",
            "other checkpoints were set aside than were damaged": self._damages
            == len(list(self.workdir.glob("checkpoints/*.damaged*"))),
        }
        return [fault for fault, holds in checks.items() if not holds]


def damage(checkpoint: Path, rng: random.Random) -> None:
    file = rng.choice(sorted(path for path in checkpoint.rglob("*") if path.is_file()))
    content, how = bytearray(file.read_bytes()), rng.choice(["flip", "cut", "zero", "delete"])
    if how == "delete":
        file.unlink()
        return
    content[rng.randrange(len(content))] ^= 1
    file.write_bytes({"flip": content, "cut": content[: len(content) // 2], "zero": bytes(len(content))}[how])


def losses(workdir: Path) -> tuple[list[tuple[int, str]], np.ndarray]:
    """Which were logged, in order, and their values."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    found = [(line["step"], name, line[name]) for line in lines for name in line if name.endswith("loss")]
    return [(step, name) for step, name, _ in found], np.array([value for *_, value in found])


def state(workdir: Path) -> list[bytes]:
    trees = [read_tree(find_checkpoint(workdir).path / name) for name in ("params", "optimizer")]
    return [leaf.tobytes() for leaf in jax.tree.leaves(trees)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one-layout", action="store_true")
    args, more = parser.parse_known_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it tells of every restart
    flags = [f"--config.{key}={value}" for key, value in SETTINGS.items()] + more
    layouts = LAYOUTS[:1] if args.one_layout else LAYOUTS
    rng, kills, done = random.Random(args.seed), collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        unbroken, victims = Path(folder, "unbroken"), [Victim(Path(folder, "0"), rng)]
        startup = start(unbroken, flags, LAYOUTS[0], None, rng)
        while kills.total() < args.kills:
            victim, moment = victims[-1], rng.choice(["start-up", "step", "step", "save", "save"])
            if start(victim.workdir, victim.flags(flags), rng.choice(layouts), moment, rng, startup) is not None:
                victims.append(Victim(Path(folder, str(len(victims))), rng))  # it reached its end first
                continue
            kills[moment] += 1
            left = sorted(entry.name for entry in victim.workdir.glob("checkpoints/*"))
            done["cut a save short"] += moment != "start-up" and any(re.search("partial|deleting", n) for n in left)
            print(f"kill {kills.total()} ({moment}) in {victim.workdir.name!a} left {left}", file=sys.stderr)
            victim.mistreat(done)
        start(victims[-1].workdir, flags, LAYOUTS[0], None, rng)
        (names, expected), faults, worst = losses(unbroken), set(), 0.0
        for victim in victims:
            faults.update(victim.faults())
            logged, found = losses(victim.workdir)
            if logged != names:
                faults.add("metrics.jsonl lacks or repeats steps")
                continue
            worst = np.max([worst, *np.abs(found / expected - 1)])
            if args.one_layout and state(victim.workdir) != state(unbroken):
                faults.add("the weights or the optimizer's state differ")
        if not worst <= (0 if args.one_layout else TOLERANCE):
            faults.add("the losses differ")
    print(f"{kills.total()} kills in {len(victims)} runs of {STEPS} steps: {dict(kills)}; {dict(done)}.")
    print(f"Losses are within {worst:.2g} of the unbroken run's. {'; '.join(sorted(faults)) or 'No history was lost'}.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
