"""No start destroys what earlier ones recorded, and each says how it ended."""

import json
import os
import shutil
import signal
from unittest import mock

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.run.runs import column, from_step, status, untimed


def superseded(workdir, name="metrics"):
    return (workdir / f"{name}.superseded.jsonl").read_text()


def test_going_on_from_an_archived_checkpoint_keeps_the_runs_lines(train, unbroken, halfway, tmp_path):
    before = (halfway / "metrics.jsonl").read_text()
    archive = (halfway / "checkpoints").rename(tmp_path / "archive")
    train(halfway, checkpoint__resume_from=archive / "10")
    assert untimed(halfway) == untimed(unbroken.workdir)
    kept = before.removesuffix(superseded(halfway))
    assert json.loads(kept.splitlines()[-1])["step"] == 10
    assert (halfway / "metrics.jsonl").read_text().startswith(kept)


def test_a_run_that_starts_again_keeps_the_earlier_lines_and_settings(train, halfway, capsys):
    lines, settings = ((halfway / name).read_text() for name in ("metrics.jsonl", "config.json"))
    shutil.rmtree(halfway / "checkpoints")
    train(halfway, train__exit_at_iter=1)
    assert column(halfway, "step") == [1]
    assert superseded(halfway) == lines
    assert json.loads(superseded(halfway, "config")) == json.loads(settings)
    err = capsys.readouterr().err
    assert "kept in metrics.superseded.jsonl" in err and "set log.tensorboard_dir" in err


def test_a_branch_goes_on_with_its_parents_curve(train, tmp_path):
    parent = train(tmp_path / "a", log__tensorboard_dir=tmp_path / "tb", train__exit_at_iter=3)
    train(tmp_path / "b", log__tensorboard_dir=tmp_path / "tb", train__exit_at_iter=5, checkpoint__resume_from=parent)
    events = EventAccumulator(str(tmp_path / "tb"), size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("loss")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("tear", [lambda file: file.write_text(file.read_text()[:500]), os.unlink], ids=["cut", "gone"])
def test_without_its_config_the_workdir_alone_still_resumes(train, unbroken, halfway, capsys, tear):
    tear(halfway / "config.json")
    shutil.rmtree(halfway / "tokenizer")
    assert untimed(train.again(halfway)) == untimed(unbroken.workdir)
    assert "its copy in the checkpoint" in capsys.readouterr().err
    assert (halfway / "config.json").read_text() == (unbroken.workdir / "config.json").read_text()


def test_the_status_says_how_each_start_ended(train, halfway):
    seen, own_status = [], {"train__early_exit_status": 75}
    train(halfway, hook=from_step(3, lambda state: seen.append(status(halfway))), train__exit_at_iter=13)
    assert seen == [("running", 11, None)]
    assert status(halfway) == ("stopped_early", 13, "train.exit_at_iter=13")
    train(halfway, status=75, train__exit_interval=7, **own_status)
    assert status(halfway) == ("stopped_early", 14, "train.exit_interval=7")
    train(halfway, hook=from_step(1, lambda state: os.kill(os.getpid(), signal.SIGTERM)), status=75, **own_status)
    assert status(halfway) == ("stopped_early", 15, "SIGTERM")
    with pytest.raises(ZeroDivisionError):
        train(halfway, hook=from_step(3, lambda state: 1 / 0))
    assert status(halfway) == ("failed", 16, "ZeroDivisionError: division by zero")
    train(halfway, status=1, model__num_layers=3, **own_status)
    assert status(halfway) == ("failed", 15, mock.ANY) and "of another model" in status(halfway)[2]
    train(halfway, **own_status)
    assert status(halfway) == ("finished", 20, None)
