"""Waiting for what another host has made. There is no NFS here: a path that shows late stands in for its cache."""

import os
import threading
import time
from pathlib import Path

import pytest

from jaxgpt.checkpoint.reader import newest_whole
from jaxgpt.cluster import processes, shared_files
from jaxgpt.data.cache import Cache
from jaxgpt.errors import UserError
from jaxgpt.run.workdir import claim
from jaxgpt.util.progress import advances
from tests.support import small_config


@pytest.fixture
def mounted(monkeypatch):
    monkeypatch.setattr(shared_files, "_LOCAL_SECONDS", 0)
    monkeypatch.setattr(shared_files, "_POLL_SECONDS", 0.01)
    return lambda kind: monkeypatch.setattr(shared_files, "_filesystem", lambda path: kind)


def test_a_workdir_that_shows_late_is_waited_for_and_is_no_stall(mounted, tmp_path, monkeypatch):
    mounted("nfs4")
    monkeypatch.setattr(processes, "from_first", lambda lock: threading.Timer(0.2, (tmp_path / "lock").touch).start())
    before = advances()
    with claim(tmp_path, small_config()):
        assert advances() > before


def test_a_workdir_on_a_local_disk_is_refused_without_that_wait(mounted, tmp_path, monkeypatch):
    mounted("ext4")
    monkeypatch.setattr(processes, "from_first", lambda lock: None)
    start = time.monotonic()
    with pytest.raises(UserError, match="not the same folder"), claim(tmp_path, small_config()):
        pass
    assert time.monotonic() - start < 30


def test_a_checkpoint_that_shows_late_is_not_called_damaged(mounted, tmp_path):
    mounted("nfs4")
    threading.Timer(0.2, (tmp_path / "3").symlink_to, [Path(__file__).parents[1] / "run/format1/checkpoints/3"]).start()
    assert newest_whole([tmp_path / "3"])[0].step == 3


def test_an_index_that_another_host_has_built_is_not_built_again(tmp_path, monkeypatch):
    cache, opened, open_, exists = Cache(tmp_path), set(), os.open, os.path.exists

    def load(entry):
        if not entry.exists():
            raise FileNotFoundError(entry)

    cache.entry("index", 1, lambda folder: None, load)
    # As on NFS, the entry is missing until its folder is opened.
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.add(path) or open_(path, *rest))
    monkeypatch.setattr(
        os.path, "exists", lambda path: (Path(path).parent != tmp_path or tmp_path in opened) and exists(path)
    )
    cache.entry("index", 1, lambda folder: pytest.fail("built again"), load)


@pytest.mark.skipif(not Path("/proc/self/mounts").exists(), reason="needs Linux")
def test_a_missing_path_is_on_the_filesystem_of_its_nearest_mount():
    assert shared_files._filesystem(Path("/proc/no/such")) == "proc"
