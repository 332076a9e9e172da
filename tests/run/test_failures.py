"""Second jobs, diverging runs, dead pipes and bad data."""

import re
import subprocess
import sys
from unittest import mock

import jax
import numpy as np

from jaxgpt.cli import main
from jaxgpt.data.samples import Samples
from jaxgpt.errors import UserError
from tests.run.runs import assert_same_state, column, from_step, records, saved


def poison(state):
    return state._replace(params=jax.tree.map(lambda weight: weight * np.nan, state.params))


def test_a_second_job_is_refused_and_a_killed_one_is_no_obstacle(train, halfway, capsys):
    def second_job(state):
        assert main(["train", f"--workdir={halfway}", *train.flags()]) == 1

    train(halfway, hook=from_step(1, second_job), train__exit_at_iter=11)
    assert re.search(r"Another job \(process \d+ on .*\) is training in", capsys.readouterr().err)

    hold = "import fcntl, sys; f = open(sys.argv[1]); fcntl.flock(f, fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, halfway / "lock"], **pipes) as holder:
        holder.stdout.readline()
        train(halfway, status=1)
        holder.kill()
    assert saved(train(halfway, train__exit_at_iter=12))[-1] == "12"


def test_lasting_nan_stops_the_run_and_keeps_the_last_good_checkpoint(train, unbroken, tmp_path, capsys):
    settings = {"checkpoint__interval": 2, "checkpoint__keep": 1, "train__max_skipped_steps": 6}
    train(tmp_path, hook=from_step(8, poison), status=1, **settings)
    err = capsys.readouterr().err
    assert "stops at step 13. The checkpoint of step 6 is kept" in err
    assert "--config.train.skip_samples=56-104" in err
    assert saved(tmp_path) == ["6"]
    last = records(tmp_path)[-1]
    assert (last["step"], last["loss"], last["skipped"], last["skipped_steps"]) == (13, None, True, 6)
    assert_same_state(train(tmp_path, **settings), unbroken.workdir)


def test_a_run_that_ends_in_nan_fails_and_deletes_no_good_checkpoint(train, halfway, capsys):
    train(halfway, hook=from_step(1, poison), checkpoint__keep=1, status=1)
    assert "not been finite for 10 steps" in capsys.readouterr().err
    assert saved(halfway) == ["5", "10"]
    train(halfway, hook=from_step(1, poison), checkpoint__keep=1, train__exit_at_iter=12)
    assert saved(halfway) == ["5", "10", "12"]


def test_a_dead_log_pipe_does_not_cost_the_save(train, halfway):
    with mock.patch("jaxgpt.telemetry.display.print", side_effect=BrokenPipeError, create=True):
        train(halfway, log__format="megatron", train__exit_at_iter=12)
    assert saved(halfway)[-1] == "12"


def test_bad_data_does_not_cost_the_steps_before_it(train, halfway, capsys):
    read = Samples.read

    def read_until_step_13(self, numbers):
        if numbers[0] >= 96:
            raise UserError("a bad id")
        return read(self, numbers)

    with mock.patch.object(Samples, "read", read_until_step_13):
        train(halfway, status=1)
    assert "a bad id" in capsys.readouterr().err
    assert saved(halfway)[-1] == "12"


def test_the_first_descent_of_the_fp16_scale_is_no_divergence(train, halfway):
    settings = {"train__precision": "fp16", "train__max_skipped_steps": 2, "train__iters": 40, "train__eval_iters": 0}
    train(halfway, checkpoint__interval=0, train__exit_at_iter=16, **settings)
    train(halfway, checkpoint__interval=0, **settings)
    skipped = column(halfway, "skipped")[10:]
    assert all(skipped[:8]) and not any(skipped[-3:])
    assert column(halfway, "loss_scale")[10:18] == [2.0**power for power in (32, 32, 31, 30, 29, 28, 27, 26)]
