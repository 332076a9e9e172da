"""A save counts only once it reads back, wherever it lies, and whoever else is reading."""

import collections
import gc
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from jaxgpt.checkpoint.array_store import ArrayWriter
from jaxgpt.checkpoint.format import CHECKSUMS, DeletedCheckpoint, SavedCheckpoint, find_checkpoint
from jaxgpt.run.models import open_model
from tests.run.runs import assert_same_state, from_step, largest, saved, status


def test_any_name_holds_a_run(train, unbroken, halfway, tmp_path, capsys):
    (folder := tmp_path / "lr[3e-4] a\\b *?%41#\n\x1b[2Jcaf\udce9").mkdir()
    workdir = halfway.rename(folder / "x.orbax-checkpoint-tmp")
    train(workdir, train__exit_at_iter=12, log__profile_steps=12)
    assert any(workdir.glob("tensorboard/plugins/profile/*"))
    assert_same_state(train.again(workdir), unbroken.workdir)
    assert open_model(workdir).lazy_weights()["embedding"]["tokens"][:2].shape == (2, 32)
    assert list(tmp_path.iterdir()) == [folder]
    assert "\x1b" not in capsys.readouterr().err


def test_what_the_first_version_saved_under_brackets_is_mended(train, unbroken, halfway):
    """Orbax found no process's files there, so it wrote no index over them."""
    folder = halfway / "checkpoints" / "10"
    sums = json.loads((folder / CHECKSUMS).read_text())
    for name in [name for name in sums if name.split("/")[1:2] in (["manifest.ocdbt"], ["d"])]:
        (folder / name).unlink()
        del sums[name]
    (folder / CHECKSUMS).write_text(json.dumps(sums))
    assert_same_state(train(halfway), unbroken.workdir)
    assert len(train.rows) == 80


def cut_short(tree):
    file = largest(tree)
    file.write_bytes(file.read_bytes()[:1000])


@pytest.mark.parametrize("spoil", [cut_short, lambda tree: (tree / "manifest.ocdbt").unlink()], ids=["cut", "no index"])
def test_a_save_that_does_not_read_back_replaces_nothing(train, halfway, capsys, spoil):
    wait = ArrayWriter.wait

    def wait_and_spoil(writer):  # before the checksums are taken, so that they can't tell
        wait(writer)
        for tree in halfway.glob("checkpoints/15.partial/optimizer"):
            spoil(tree)

    with mock.patch.object(ArrayWriter, "wait", wait_and_spoil), mock.patch("jaxgpt.checkpoint.writer.time"):
        train(halfway, status=1, checkpoint__keep=1)
    assert "step 15 could not be saved" in capsys.readouterr().err
    assert saved(halfway) == ["5", "10"]


def test_a_folder_that_can_not_hold_a_checkpoint_is_refused_before_the_first_step(train, halfway, capsys):
    with mock.patch("shutil.disk_usage", return_value=collections.namedtuple("Disk", "total free")(10**9, 400_000)):
        train(halfway, status=1)
    assert "Make room" in capsys.readouterr().err and not train.rows
    # Where a folder has no alias, Orbax still takes brackets for a pattern.
    with (
        mock.patch("jaxgpt.checkpoint.array_store.FolderAlias", lambda folder: mock.Mock(path=folder)),
        mock.patch("jaxgpt.checkpoint.writer.time"),
    ):
        workdir = train(halfway.rename(halfway.with_name("[a]b")), status=1)
    assert "A trial checkpoint could not be saved" in capsys.readouterr().err and not train.rows
    assert saved(workdir) == ["5", "10"]
    assert status(workdir)[:2] == ("failed", 10)


def test_links_block_nothing_and_what_they_lead_to_is_never_deleted(train, unbroken, halfway, tmp_path, capsys):
    for name, link in [("checkpoints/5", "checkpoints/5"), ("tokenizer", "tokenizer")]:
        (halfway / link).symlink_to((halfway / name).rename(tmp_path / Path(name).name))
    (halfway / "checkpoints" / "4.deleting").symlink_to(tmp_path / "5")
    (halfway / "checkpoints" / "15").symlink_to(tmp_path / "unmounted")
    with mock.patch("jaxgpt.checkpoint.writer.wait_for"):
        train(halfway, checkpoint__keep=1)
    assert "unmounted, which is missing" in capsys.readouterr().err
    assert saved(halfway) == ["5", "20", "15.damaged"]
    assert_same_state(tmp_path / "5", unbroken.workdir / "checkpoints" / "5")
    assert any((tmp_path / "tokenizer").iterdir())


def test_a_live_run_leaves_a_checkpoint_that_is_being_read_until_later(train, halfway):
    model = open_model(halfway)
    weights = model.lazy_weights()
    train(halfway, checkpoint__keep=1, train__exit_at_iter=12)
    assert saved(halfway) == ["10", "12"]
    assert weights["embedding"]["tokens"][:].any() and model.tokenizer.vocab_size == 257
    del model, weights
    gc.collect()
    assert saved(train(halfway, checkpoint__keep=1, train__exit_at_iter=13)) == ["13"]


def test_a_checkpoint_that_goes_all_the_same_is_not_called_damaged(halfway):
    model = open_model(halfway)
    weights = model.lazy_weights()
    shutil.rmtree(halfway / "checkpoints" / "10")
    for read in (
        model.weights,
        model.lazy_weights,
        lambda: model.tokenizer,
        lambda: weights["head"]["norm"]["gain"][:],
    ):
        with pytest.raises(DeletedCheckpoint, match="deleted while it was being read"):
            read()


def test_a_checkpoint_that_goes_before_it_is_opened_gives_way_to_the_newer(halfway, tmp_path):
    newer, verify = (halfway / "checkpoints" / "10").rename(tmp_path / "10"), SavedCheckpoint.verify

    def save_and_prune_first(saved, *arguments):
        if saved.path.name == "5":
            newer.rename(saved.path.with_name("10"))
            shutil.rmtree(saved.path)
        verify(saved, *arguments)

    with mock.patch.object(SavedCheckpoint, "verify", save_and_prune_first):
        assert find_checkpoint(halfway).step == 10


def test_the_checkpoints_may_be_moved_away_under_a_live_run(train, halfway, tmp_path):
    def archive(state):
        if not (tmp_path / "archive").exists():
            (halfway / "checkpoints").rename(tmp_path / "archive")

    assert saved(train(halfway, hook=from_step(1, archive), train__exit_at_iter=12)) == ["12"]
