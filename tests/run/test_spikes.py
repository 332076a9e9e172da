"""A bad batch between two log lines: the trace that it leaves, and the rule that skips it."""

import math
import re
import shutil
from unittest import mock

import numpy as np
import pytest

from jaxgpt.checkpoint.array_store import array_shapes
from jaxgpt.data.samples import Samples
from jaxgpt.telemetry.between_lines import BetweenLines
from tests.checkpoint.test_format import FORMAT_1
from tests.cluster.plans import SETTINGS, Plan
from tests.run.runs import assert_same_state, column, corpus, from_step, records, rewound, saved, untimed
from tests.run.test_failures import poison

BAD_STEP = 45
GUARDED = {
    "model__num_layers": 1,
    "train__iters": 50,
    "train__log_interval": 10,
    "train__eval_iters": 0,
    "checkpoint__interval": 15,
    "optimizer__lr": 0.02,
    "train__skip_spikes": True,
    "train__spike_window": 16,
    "train__max_skipped_spikes": 2,
    "train__max_skipped_steps": 1,
    "train__precision": "fp16",
    "optimizer__initial_loss_scale": 256,
    "optimizer__hysteresis": 1,
    "log__update_norm_by_layer": True,
    "log__max_logit": True,
}


def bad_steps(first=BAD_STEP, last=BAD_STEP):
    """Their samples are of bytes that the corpus does not have."""
    read = Samples.read

    def planted(self, numbers):
        steps = np.asarray(numbers)[:, None] // 8 + 1
        return read(self, numbers) + 128 * ((first <= steps) & (steps <= last) & (read(self, numbers) < 128))

    return mock.patch.object(Samples, "read", planted)


def line_of(workdir, step):
    return next(line for line in records(workdir) if line["step"] == step)


def test_a_line_sums_up_the_steps_since_the_last_however_the_run_was_cut(train, unbroken, tmp_path):
    whole = train(tmp_path / "whole", train__log_interval=8)
    assert column(whole, "loss_max_step")[0] < column(whole, "step")[0]
    for line, before in zip(records(whole), [0, 8, 16], strict=True):
        steps = records(unbroken.workdir)[before : line["step"]]
        assert line["loss_mean"] == pytest.approx(np.mean([step["loss"] for step in steps]), rel=1e-12)
        for name in ("loss", "grad_norm"):
            assert (line[f"{name}_max"], line[f"{name}_max_step"]) == max((step[name], step["step"]) for step in steps)
    cut = rewound(whole, tmp_path / "cut", 5)
    for step in (7, None):
        train(cut, train__log_interval=8, train__exit_at_iter=step)
    assert untimed(cut) == untimed(whole)


def test_a_step_that_is_not_finite_is_named_even_across_a_stop(train, unbroken, halfway, capsys):
    train(halfway, hook=from_step(3, poison), train__log_interval=8, train__exit_at_iter=14)
    train(halfway, train__log_interval=8, train__exit_at_iter=16)
    line = line_of(halfway, 16)
    assert (line["loss_max"], line["loss_max_step"], line["grad_norm_max_step"]) == (None, 13, 13)
    assert line["loss_mean"] == pytest.approx(np.mean(column(unbroken.workdir, "loss")[10:12]))
    assert "loss not finite at step 13" in capsys.readouterr().err


def test_an_overflow_leaves_the_losses_as_they_are():
    between = BetweenLines()
    for step, (loss, norm) in enumerate([(2, 1), (5, math.inf), (2, 9)], start=1):
        between.add(step, {"loss": loss, "grad_norm": norm})
    expected = {"loss_mean": 3, "loss_max": 5, "loss_max_step": 2, "grad_norm_max": math.nan, "grad_norm_max_step": 2}
    assert between.record() == pytest.approx(expected, nan_ok=True)


@pytest.fixture(scope="module")
def guarded(train, tmp_path_factory):
    with bad_steps():
        return train(tmp_path_factory.mktemp("guarded"), **GUARDED)


def test_the_bad_step_alone_is_skipped_and_has_a_line_and_its_checkpoint(guarded):
    assert [line["step"] for line in records(guarded)] == [10, 20, 30, 40, BAD_STEP, 50]
    bad, last = records(guarded)[-2:]
    assert bad["spike"] and bad["skipped"] and bad["loss"] == bad["loss_max"] > bad["loss_limit"]
    assert not any(bad[f"update_norm/{part}"] for part in ("embedding", "layer_0", "head"))
    assert (last["skipped_steps"], last["spike"], last["loss_scale"]) == (1, False, 256)
    assert last["update_norm/layer_0"] > 0
    assert saved(guarded) == ["15", "30", "45", "50"]


def test_a_resume_has_the_same_bits_and_says_why_it_skips(train, guarded, tmp_path, capsys):
    workdir = rewound(guarded, tmp_path / "run", 30)
    with bad_steps():
        for step in (BAD_STEP - 1, None):
            train(workdir, train__exit_at_iter=step, **GUARDED)
    assert untimed(workdir) == untimed(guarded)
    assert_same_state(workdir, guarded)
    err = capsys.readouterr().err
    assert (
        f"Step {BAD_STEP} is skipped as a spike: its loss of {line_of(guarded, BAD_STEP)['loss']:.4g} is above" in err
    )
    assert "max logit" in err and "update_norm/" not in err


@pytest.mark.long
def test_bad_data_that_lasts_is_trained_on(train, guarded, tmp_path, capsys):
    with bad_steps(last=50):
        workdir = train(rewound(guarded, tmp_path / "run", 30), **GUARDED)
    assert [line["step"] for line in records(workdir) if line["spike"]] == [45, 46]
    assert column(workdir, "skipped_steps")[-1] == 2
    assert "Step 47 is taken as the new level" in capsys.readouterr().err


def test_a_new_phase_starts_the_window_again(train, guarded, tmp_path):
    phase = {"data__path": corpus(tmp_path / "other.txt", seed=1), "data__allow_new_order": True}
    workdir = train(rewound(guarded, tmp_path / "run", 30), **GUARDED | phase | {"train__log_interval": 1})
    assert [line_of(workdir, step)["loss_limit"] is None for step in (30, 31, 40)] == [False, True, False]


def test_the_rule_can_be_turned_off_and_on_again(train, guarded, tmp_path, capsys):
    workdir = rewound(guarded, tmp_path / "run", 30)
    with bad_steps():
        train(workdir, **GUARDED | {"train__skip_spikes": False})
    last = line_of(workdir, 50)
    assert last["loss_max"] == pytest.approx(line_of(guarded, BAD_STEP)["loss"], rel=1e-3)  # another program, in fp16
    assert last["loss_max_step"] == BAD_STEP
    assert last["skipped_steps"] == 0 and "spike" not in last
    assert re.findall(r"max loss [\d.]+ at step (\d+)", capsys.readouterr().err) == [str(BAD_STEP)]
    assert not any("spike" in name for name in array_shapes(workdir / "checkpoints/50/optimizer"))

    train(workdir, **GUARDED | {"train__iters": 60, "train__log_interval": 1})
    assert [limit is None for limit in column(workdir, "loss_limit")[-10:]] == [True] * 8 + [False] * 2


@pytest.mark.long
@pytest.mark.parametrize("change", [{"parallel__tensor": 2, "parallel__zero": 1}, {"train__spike_window": 12}])
def test_another_layout_keeps_the_window_and_another_length_drops_it(train, guarded, tmp_path, change):
    with bad_steps():
        workdir = train(rewound(guarded, tmp_path / "run", 30), **GUARDED | change | {"train__log_interval": 1})
    assert (line_of(workdir, 31)["loss_limit"] is None) == ("train__spike_window" in change)
    assert [line["step"] for line in records(workdir) if line["spike"]] == [BAD_STEP]


@pytest.mark.long
def test_the_releases_checkpoint_resumes_with_the_rule_on(train, tmp_path, monkeypatch):
    monkeypatch.chdir(workdir := shutil.copytree(FORMAT_1, tmp_path / "run"))
    train.again(".", "--config=config.json", "--config.train.skip_spikes")
    assert column(workdir, "loss") == pytest.approx(column(FORMAT_1, "loss"), rel=1e-5)
    assert column(workdir, "loss_limit") == [None] * 3


@pytest.mark.long
def test_two_processes_that_stop_and_go_on_skip_the_steps_that_one_does(train, tmp_path):
    touchy = {"train__skip_spikes": True, "train__spike_window": 8, "train__spike_deviations": 1, "train__iters": 24}
    touchy |= {"log__grad_norm_by_layer": True, "log__activation_rms_by_layer": True, "train__log_interval": 8}
    touchy |= {"optimizer__lr": 1e-5}  # the loss all but stands still, and its noise passes so low a limit
    plan = Plan(tmp_path, train)
    plan.add("first", "two", train__exit_at_iter=11, parallel__pipeline=2, **touchy)
    plan.add("second", "two", parallel__tensor=2, parallel__zero=3, **touchy)
    plan.launch(2, devices=2).succeeded("second")
    one = train(tmp_path / "one", **SETTINGS | touchy)
    assert any(line["spike"] for line in records(one) if line["step"] > 11)
    for ours, theirs in zip(untimed(tmp_path / "two"), untimed(one), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
