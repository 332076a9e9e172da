"""Plans for the driver, and what they are compared with."""

import json
import sys

import numpy as np

from tests.cluster.support import SCRIPTS, environment, free_port, run
from tests.run.runs import column

STEPS = 8
SETTINGS = {"model__num_layers": 4, "train__iters": STEPS, "train__eval_interval": 4, "checkpoint__interval": 0}


class Plan:
    def __init__(self, folder, runner):
        self.folder, self._runner, self._runs = folder, runner, []

    def words(self, workdir, **settings):
        return ["train", f"--workdir={self.folder / workdir}", *self._runner.flags(**SETTINGS | settings)]

    def add(self, name, workdir=None, words_of_rank=None, fault=None, **settings):
        words = self.words(workdir or name, **settings)
        self._runs.append({"name": name, "words": words, "words_of_rank": words_of_rank, "fault": fault})

    def command(self):
        (self.folder / "plan.json").write_text(json.dumps(self._runs))
        return [sys.executable, "-m", "tests.cluster.driver", self.folder / "plan.json"]

    def launch(self, processes, devices=1):
        launcher = [SCRIPTS / "launch_local.sh", "-n", processes, "--port", free_port()]
        self.done = run(*launcher, *self.command(), env=environment(JAX_NUM_CPU_DEVICES=devices))
        return self

    def results(self, name, key):
        """By rank."""
        paths = sorted(self.folder.glob(f"{name}.?.json"))
        assert paths, self.done.stderr
        return [json.loads(path.read_text())[key] for path in paths]

    def succeeded(self, name):
        assert set(self.results(name, "status")) == {0}, self.results(name, "log")
        return self.folder / name


def fault(do, at, call, ranks):
    return {"do": do, "at": at, "call": call, "ranks": ranks}


def assert_same_course(workdir, reference):
    assert column(workdir, "step") == column(reference, "step")
    assert column(workdir, "consumed_samples") == column(reference, "consumed_samples")
    for name in ("loss", "grad_norm", "valid_loss", "test_loss"):
        assert column(reference, name)
        np.testing.assert_allclose(column(workdir, name), column(reference, name), rtol=1e-5, err_msg=name)
