"""Runs a plan's commands one after another in each process of a job, since starting processes is the dearest part.

A run is {"name", "words", "words_of_rank", "fault"}. A fault is {"at", "call", "ranks", "do"}: on those ranks, just
before that call of the trainer's method, send this process a signal, "hang", or "await" SIGUSR1 from outside.
"""

import collections
import contextlib
import functools
import io
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jaxgpt.cli import main
from jaxgpt.cluster import processes
from jaxgpt.cluster.launch import read_launch
from jaxgpt.train.step import Trainer


def hang_like_a_dead_disk():
    time.sleep(3600)


def await_warning(folder):
    heard, handler = [], signal.getsignal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, lambda *arguments: heard.append(handler(*arguments)))
    (folder / f"awaiting{processes.rank()}").touch()
    while not heard:
        time.sleep(0.1)


def copies_of(init_state):
    """Each call would compile the initialisation again."""
    first = functools.cache(init_state)
    return lambda: jax.tree.map(copied, first())


def copied(array):
    shards = [jax.device_put(np.array(shard.data), shard.device) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


class Driver:
    def __init__(self, folder):
        self.folder, self.rank, self.trainers = folder, read_launch(os.environ).rank, {}

    def run(self, name, words, words_of_rank=None, fault=None):
        self.fault, self.calls, self.rows = fault or {}, collections.Counter(), None
        with mock.patch("jaxgpt.run.training.Trainer", self.trainer), contextlib.redirect_stderr(io.StringIO()) as log:
            status = main([*words, *(words_of_rank or {}).get(str(self.rank), [])])
        result = {"status": status, "log": log.getvalue(), "steps": self.calls["step"], "rows": self.rows}
        (self.folder / f"{name}.{self.rank}.json").write_text(json.dumps(result))

    def trainer(self, config, strategy, *rest):
        """Runs under one strategy share their compiled programs."""
        if strategy not in self.trainers:
            trainer = self.trainers[strategy] = Trainer(config, strategy, *rest)
            trainer.init_state = copies_of(trainer.init_state)
            for method in ("compile_step", "step", "evaluate"):
                setattr(trainer, method, self.watched(method, getattr(trainer, method)))
        self.rows = self.trainers[strategy].host_rows.tolist()
        return self.trainers[strategy]

    def watched(self, name, method):
        def call(*arguments):
            self.calls[name] += 1
            fault = self.fault
            if fault and (fault["at"], fault["call"]) == (name, self.calls[name]) and self.rank in fault["ranks"]:
                self.strike(fault["do"])
            return method(*arguments)

        return call

    def strike(self, action):
        if action == "hang":
            hang_like_a_dead_disk()
        elif action != "await":
            os.kill(os.getpid(), signal.Signals[action])
        elif not (self.folder / f"awaiting{self.rank}").exists():
            await_warning(self.folder)


if __name__ == "__main__":
    plan = Path(sys.argv[1])
    driver = Driver(plan.parent)
    if (own_folder := plan.parent / f"host{driver.rank}").is_dir():
        os.chdir(own_folder)
    for run in json.loads(plan.read_text()):
        driver.run(**run)
