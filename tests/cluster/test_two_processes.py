"""One launch of two real processes with two devices each. test_many_processes.py has the long version."""

import sys

import pytest

from tests.cluster.plans import SETTINGS, assert_same_course, fault
from tests.cluster.support import SCRIPTS, run
from tests.run.runs import corpus, saved


@pytest.fixture(scope="module")
def job(new_plan):
    plan = new_plan()
    plan.add("seeds", words_of_rank={1: ["--config.train.seed=7"]})
    plan.add("stopped", parallel__tensor=2, parallel__zero=3, fault=fault("SIGTERM", "step", 3, [1]))
    # One path, and other bytes on each host: here, each process works in a folder of its own.
    for rank in (0, 1):
        (plan.folder / f"host{rank}").mkdir()
        corpus(plan.folder / f"host{rank}" / "local.txt", seed=rank)
    plan.add("texts", data__path="local.txt")
    return plan.launch(2, devices=2)


def test_a_signal_to_one_process_saves_all_and_one_process_goes_on(job, runner, one_process):
    assert job.done.returncode == 0, job.done.stderr
    workdir = job.succeeded("stopped")
    assert job.results("stopped", "steps") == [3, 3]
    assert "SIGTERM on process 1" in job.results("stopped", "log")[0]
    assert saved(workdir) == ["3"]
    writers = {path.name for path in (workdir / "checkpoints/3/params").glob("ocdbt.process_*")}
    assert writers == {"ocdbt.process_0", "ocdbt.process_1"}
    assert_same_course(runner(workdir, **SETTINGS), one_process)


def test_each_process_reads_its_own_rows_and_one_logs(job):
    first, second = job.results("stopped", "rows")
    assert len(first) == len(second)
    assert sorted(first + second) == list(range(8))
    assert job.results("stopped", "log")[1] == ""


@pytest.mark.parametrize(
    ("name", "difference"), [("seeds", "train.seed: 1234 on process 0, 7 on process 1"), ("texts", "data_order")]
)
def test_processes_that_disagree_all_stop_and_name_the_difference(job, name, difference):
    assert job.results(name, "status") == [1, 1]
    assert all(difference in log for log in job.results(name, "log"))
    assert not (job.folder / name / "checkpoints").exists()


def test_standard_output_holds_results_only(job):
    assert job.done.stdout.splitlines() == []


# With drivers named, each process passes its CPU off as a GPU.
JOIN_WITH_CACHE = """
import os, sys, types, jax
from jax._src.xla_bridge import backends_are_initialized
from jaxgpt.cluster import nvidia
from jaxgpt.cluster import shared_files
from jaxgpt.cluster import processes
rank, folder, drivers = int(os.environ["RANK"]), sys.argv[1], sys.argv[2:]
shared_files._LOCAL_SECONDS = 0
if drivers:
    jax.local_devices = lambda: [types.SimpleNamespace(platform="gpu", device_kind="H100")]
    nvidia.driver_version = lambda: drivers[rank]
jax.config.update("jax_compilation_cache_dir", folder.format(rank=rank))
processes.join(60)
print("cache", jax.config.values["jax_enable_compilation_cache"], "started", backends_are_initialized())
"""


@pytest.mark.parametrize(
    ("folder", "drivers", "warning"),
    [("all", ["580.1", "580.1"], None), ("host{rank}", [], "not shared"), ("all", ["580.1", "590.2"], "driver 590.2")],
)
def test_the_compilation_cache_is_used_only_if_all_processes_find_the_same(folder, drivers, warning, tmp_path):
    done = run(SCRIPTS / "launch_local.sh", "-n", 2, sys.executable, "-c", JOIN_WITH_CACHE, tmp_path / folder, *drivers)
    assert done.stdout.count(f"cache {warning is None}") == 2, done.stderr
    assert warning in done.stderr if warning else "cache is off" not in done.stderr
    assert not list(tmp_path.glob("*/*"))
    assert drivers or done.stdout.count("started True") == 2  # or XLA's two minutes would have to cover the downloads
