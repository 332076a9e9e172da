"""Small runs through the command line, in this process. Runs with the same step share its compiled program."""

import itertools
import json
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jaxgpt.checkpoint.array_store import read_tree
from jaxgpt.checkpoint.format import find_checkpoint
from jaxgpt.cli import main
from jaxgpt.config import SETTINGS
from jaxgpt.run.start import look_at_run
from jaxgpt.train.step import Trainer
from tests.support import small_flags

# An epoch of `corpus` is under 13 steps.
USUAL = {
    "train__iters": 20,
    "train__log_interval": 1,
    "train__eval_interval": 5,
    "train__eval_iters": 2,
    "checkpoint__interval": 5,
    "checkpoint__keep": 0,
    "data__split": "80,10,10",
    "model__hidden_dropout": 0.1,
}
TIMED = ("time_", "tokens_per_second", "tflops_per_device", "peak_memory_bytes")


def corpus(path, seed=0, lines=100):
    rng, words = random.Random(seed), ["the", "cat", "sat", "on", "a", "mat", "and", "slept", "well"]
    path.write_text("".join(" ".join(rng.choices(words, k=5)) + "\n" for _ in range(lines)))
    return path


class SpiedTrainer(Trainer):
    """Keeps the rows that it trains on, and calls `hook(kind, state)` before each step and evaluation batch."""

    rows: list
    hook = None

    def step(self, state, batch):
        self.rows += np.asarray(batch.tokens).reshape(-1, batch.tokens.shape[-1])[: int(batch.size)].tolist()
        return super().step(self.hook("step", state) or state, batch)

    def evaluate(self, state, batch):
        self.hook("evaluate", state)
        return super().evaluate(state, batch)


class Runner:
    def __init__(self, text):
        self.text, self.rows, self.trainer, self._trainers = text, [], None, {}

    def __call__(self, workdir, *words, hook=lambda kind, state: None, status=0, **settings):
        """Run `jaxgpt train`. Afterwards, `rows` holds the samples that it trained on."""
        return self.again(workdir, *self.flags(**settings), *words, hook=hook, status=status)

    def again(self, workdir, *words, hook=lambda kind, state: None, status=0):
        """The same with none of the usual flags."""
        with self.sharing_trainers(hook):
            assert main(["train", f"--workdir={workdir}", *words]) == status
        return Path(workdir)

    def flags(self, **settings):
        return small_flags(**({"data__path": self.text} | USUAL | settings))

    def sharing_trainers(self, hook=lambda kind, state: None):
        def make(config, strategy, schedule, eod):
            key = (config.model, config.optimizer, config.train.precision, config.train.seed, strategy, schedule)
            key += (config.train.fp8, config.log.zeros_in_grad, config.log.params_norm)
            key += tuple(config[name] for name in SETTINGS if re.search("spike|_by_layer|max_logit", name))
            if key not in self._trainers:
                self._trainers[key] = SpiedTrainer(config, strategy, schedule, eod)
            self.trainer = self._trainers[key]
            self.trainer.rows, self.trainer.hook = self.rows, hook
            return self.trainer

        self.rows = []
        return mock.patch("jaxgpt.run.training.Trainer", make)


def records(workdir, having="loss"):
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if having in line]


def column(workdir, name):
    return [record[name] for record in records(workdir, name)]


def untimed(workdir):
    return [{k: v for k, v in line.items() if not k.startswith(TIMED)} for line in records(workdir, "step")]


def saved(workdir):
    return sorted((entry.name for entry in (workdir / "checkpoints").iterdir()), key=lambda name: (len(name), name))


def arrays(path, item):
    """The leaves of a checkpoint's `params` or `optimizer`."""
    return jax.tree.leaves(read_tree(find_checkpoint(path).path / item))


def assert_same_state(one, other):
    for item in ("params", "optimizer"):
        for ours, theirs in zip(arrays(one, item), arrays(other, item), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def rewound(workdir, copy, step):
    """A copy of a run, as if it had been killed some time after it saved `step`."""
    shutil.copytree(workdir, copy)
    for name in saved(copy):
        if int(name) > step:
            shutil.rmtree(copy / "checkpoints" / name)
    return copy


def snapshot(workdir):
    """Every file but those that tell of the latest start, even of one that is refused."""
    files = [path for path in workdir.rglob("*") if path.is_file() and path.name not in ("lock", "status.json")]
    return {path: path.read_bytes() for path in files}


def status(workdir):
    content = json.loads((workdir / "status.json").read_text())
    return content["status"], content["step"], content["cause"]


def flip(file, position=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    file.write_bytes(content)


def largest(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def from_step(first, action):
    """A hook that acts before each step from this one of the start on."""
    steps = itertools.count(1)
    return lambda kind, state: action(state) if kind == "step" and next(steps) >= first else None


def open_run_data(config, workdir=None):
    return look_at_run(config, workdir)[2]
