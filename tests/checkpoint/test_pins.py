"""A pinned checkpoint outlasts pruning, whenever the pin comes."""

import collections
import json
import shutil
from unittest import mock

import pytest

from jaxgpt.checkpoint.format import DeletedCheckpoint, SavedCheckpoint, rename_unless_open
from jaxgpt.checkpoint.pins import pin
from tests.run.runs import assert_same_state, saved


def test_pinned_checkpoints_are_kept_beside_the_newest(train, unbroken, halfway, command):
    five, ten = (halfway / "checkpoints" / step for step in ("5", "10"))
    assert command("pin", halfway) == f"pinned      {ten}\n"
    assert command("pin", "--list", halfway) == f"not pinned  {five}\npinned      {ten}\n"
    assert saved(train(halfway, checkpoint__keep=2, train__exit_at_iter=16)) == ["10", "15", "16"]
    SavedCheckpoint(ten).verify()
    assert f"Name one that is: {ten}." in command("pin", "--remove", halfway, fails=True)
    assert json.loads(command("pin", "--remove", ten, "--json")) == {"pinned": {str(ten): False}}
    assert saved(train(halfway, checkpoint__keep=2)) == ["16", "20"]
    assert_same_state(halfway, unbroken.workdir)


def test_a_pin_that_comes_after_the_pruner_has_looked_holds(train, halfway):
    def pin_first(folder, target):
        if folder.name == "5":
            pin(SavedCheckpoint(folder))
        return rename_unless_open(folder, target)

    with mock.patch("jaxgpt.checkpoint.writer.rename_unless_open", pin_first):
        assert saved(train(halfway, checkpoint__keep=1, train__exit_at_iter=11)) == ["5", "11"]
    (halfway / "checkpoints" / "5").rename(halfway / "checkpoints" / "5.deleting")  # as a kill in between leaves it
    assert saved(train(halfway, checkpoint__keep=1, train__exit_at_iter=12)) == ["5", "12"]


def test_a_pin_that_comes_too_late_says_so(halfway):
    opened = SavedCheckpoint(halfway / "checkpoints" / "5")
    shutil.rmtree(opened.path)  # where the filesystem has no locks
    with pytest.raises(DeletedCheckpoint):
        pin(opened)
    assert saved(halfway) == ["10"]


def test_a_pinned_checkpoint_frees_no_room(train, halfway, command, capsys):
    size = sum(file.stat().st_size for file in (halfway / "checkpoints" / "10").rglob("*"))
    disk = collections.namedtuple("Disk", "total free")(10**9, 1.5 * size)
    with mock.patch("shutil.disk_usage", return_value=disk):
        train(halfway, checkpoint__keep=2, train__exit_at_iter=11)
        assert "too little" not in capsys.readouterr().err
        command("pin", halfway)
        train(halfway, checkpoint__keep=2, train__exit_at_iter=12)
        assert "too little for checkpoint.keep=2" in capsys.readouterr().err


def test_one_wrong_path_pins_nothing(halfway, command):
    for wrong in (halfway / "checkpoints" / "7", ""):
        assert "is neither a workdir nor a checkpoint" in command("pin", halfway, wrong, fails=True)
        assert "is neither a workdir nor a checkpoint" in command("pin", "--list", wrong, fails=True)
    assert not any(json.loads(command("pin", "--list", halfway, "--json"))["pinned"].values())
