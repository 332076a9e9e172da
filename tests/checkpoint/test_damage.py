"""What is kept, and what kills, full disks and damaged files leave."""

import errno
import json
import os
import re
import resource
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from jaxgpt.checkpoint.format import DamagedCheckpoint, find_checkpoint, read_weights
from jaxgpt.errors import UserError
from tests.run.runs import assert_same_state, flip, from_step, largest, saved, snapshot, untimed


@pytest.fixture
def failing_sync(monkeypatch):
    return lambda fail: lambda state: monkeypatch.setattr("jaxgpt.checkpoint.writer.sync", fail)


def test_the_newest_the_initial_and_every_kth_are_kept(train, tmp_path):
    train(tmp_path, checkpoint__interval=3, checkpoint__keep=2, checkpoint__keep_every=6, checkpoint__save_initial=True)
    assert saved(tmp_path) == ["0", "6", "12", "18", "20"]


def test_a_save_holds_its_own_step_while_training_goes_on(train, unbroken, tmp_path):
    train(tmp_path, train__exit_at_iter=5)
    assert_same_state(tmp_path, unbroken.workdir / "checkpoints" / "5")


def test_what_a_kill_leaves_of_a_save_is_not_in_the_way(train, unbroken, halfway):
    for name in (
        "15.partial",
        "15.partial.orbax-checkpoint-tmp",
        "3.deleting",
        "jaxgpt-trial-save",
        "jaxgpt-trial-save.partial",
    ):
        (halfway / "checkpoints" / name / "params").mkdir(parents=True)
    assert find_checkpoint(halfway).step == 10
    train(halfway, checkpoint__keep=1)
    assert saved(halfway) == ["20"]
    assert_same_state(halfway, unbroken.workdir)


@pytest.mark.parametrize("interval", [12, 0], ids=["mid-run", "last save"])
def test_a_full_disk_fails_the_run_and_keeps_the_earlier_checkpoint(train, unbroken, halfway, capsys, interval):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    hook = from_step(1, lambda state: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        train(halfway, hook=hook, status=1, checkpoint__interval=interval, checkpoint__keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    err = capsys.readouterr().err
    assert re.search(rf"step {interval or 20} could not be saved in .*: File too large\. .* step 10 is whole", err)
    assert "Traceback" not in err
    assert saved(halfway) == ["5", "10"]
    train(halfway)
    assert_same_state(halfway, unbroken.workdir)


def test_a_full_disk_is_the_last_thing_that_the_process_reports(train, tmp_path):
    limited = ["bash", "-c", 'ulimit -f 100 && exec "$0" -m jaxgpt "$@"', sys.executable]
    words = ["train", "--config=tiny", f"--workdir={tmp_path}", f"--config.data.path={train.text}"]
    words += ["--config.train.iters=1", "--config.data.split=1", "--config.model.seq_length=8"]
    one_device = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run([*limited, *words], env=one_device, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("jaxgpt: error: A trial checkpoint could not be saved")
    assert "Compiling" not in done.stderr
    assert "Traceback" not in done.stderr


def test_what_a_failed_save_writes_late_is_removed_too(train, halfway, failing_sync):
    late = halfway / "checkpoints" / "20.partial.orbax-checkpoint-tmp" / "params"
    straggler = threading.Timer(0.2, late.mkdir, kwargs={"parents": True})

    def fail(path):
        straggler.start()
        raise OSError(errno.ENOSPC, "No space left on device")

    train(halfway, hook=from_step(1, failing_sync(fail)), status=1, checkpoint__interval=0)
    straggler.join()
    assert saved(halfway) == ["5", "10"]


def test_nothing_is_deleted_until_the_newer_checkpoint_is_on_the_disk(train, halfway, capsys, failing_sync):
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    train(halfway, hook=from_step(1, failing_sync(full)), status=1, checkpoint__keep=1)
    assert "step 15 could not be saved" in capsys.readouterr().err
    assert saved(halfway) == ["5", "10"]


def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(train, unbroken, halfway, capsys):
    flip(largest(halfway / "checkpoints" / "10" / "optimizer"))
    train(halfway)
    assert re.search(
        r"10 is damaged: optimizer/.* is not what was written. Going back to step 5", capsys.readouterr().err
    )
    assert saved(halfway) == ["5", "10", "15", "20", "10.damaged"]
    assert untimed(halfway) == untimed(unbroken.workdir)
    assert_same_state(halfway, unbroken.workdir)


def test_damage_to_any_file_is_found(halfway):
    files = [path for path in (halfway / "checkpoints" / "10").rglob("*") if path.is_file()]
    assert len(files) > 10
    for file in files:
        whole = file.read_bytes()
        for damage in (flip, Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-1])):
            damage(file)
            with pytest.raises(DamagedCheckpoint):
                find_checkpoint(halfway).verify()
            file.write_bytes(whole)
    find_checkpoint(halfway).verify()


def test_damaged_weights_are_never_read(halfway):
    flip(largest(halfway / "checkpoints" / "10" / "params"))
    with pytest.raises(UserError, match="is damaged"):
        read_weights(find_checkpoint(halfway))


def test_with_no_whole_checkpoint_the_run_does_not_start_afresh(train, halfway, capsys):
    for step in ("5", "10"):
        flip(largest(halfway / "checkpoints" / step))
    before = snapshot(halfway)
    train(halfway, status=1)
    assert "No whole one is left" in capsys.readouterr().err
    assert snapshot(halfway) == before


@pytest.mark.parametrize("name", ["checkpoints/10/checkpoint.json", "config.json"])
def test_a_newer_format_is_refused(train, halfway, capsys, name):
    (halfway / name).write_text(json.dumps(json.loads((halfway / name).read_text()) | {"format": 2}))
    before = snapshot(halfway)
    train(halfway, status=1)
    assert "has format 2" in capsys.readouterr().err
    assert snapshot(halfway) == before


def test_paths_that_hold_no_checkpoint(tmp_path):
    assert find_checkpoint(tmp_path) is None
    assert find_checkpoint("openai-community/gpt2") is None
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(UserError, match="has not saved a checkpoint"):
        find_checkpoint(tmp_path)
