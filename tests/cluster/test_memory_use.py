"""Host memory for saves."""

import logging
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgpt.checkpoint.array_store import ArrayWriter
from jaxgpt.cluster import host_memory, memory_use


def test_a_save_keeps_out_of_the_pinned_pool(tmp_path):
    """Orbax picks that pool by the backend's name."""
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        writer = ArrayWriter()
    with mock.patch.object(jax, "device_put", wraps=jax.device_put) as put:
        writer.start(tmp_path / "saved", {"params": {"x": jnp.ones(8)}})
        writer.wait()
    assert "pinned_host" not in str(put.call_args_list)


@pytest.mark.parametrize(("allowed", "warns"), [(7, False), (5, True)])
def test_the_memory_for_a_save_is_stated_for_each_host(allowed, warns, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "jaxgpt")
    hosts = [["a", 100 * 2**30], ["a", 100 * 2**30], ["b", allowed * 2**30], ["b", allowed * 2**30]]
    monkeypatch.setattr(memory_use.processes, "gather", lambda value: dict(enumerate(hosts)))
    memory_use.announce_saves([np.broadcast_to(np.float32(0), 2**30)] * 3)
    assert "about 6.0 GiB" in caplog.text
    assert ("only 5.0 GiB" in caplog.text) == warns


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/slurm/job/task", {"slurm/job/memory.max": 1000, "slurm/job/task/memory.max": "max"}),
        ("3:cpu:/x\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": 1000}),
    ],
    ids=["a container", "Slurm", "cgroups version 1"],
)
def test_a_cgroups_limit_counts(line, files, tmp_path, monkeypatch):
    for name, text in {"own": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    assert host_memory.host_memory_bytes() == 1000
