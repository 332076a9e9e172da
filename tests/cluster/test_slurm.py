"""The sbatch script and start-up under a real Slurm."""

import json
import sys

import pytest

from tests.cluster.plans import assert_same_course, fault
from tests.cluster.support import AWKWARD, PRINT_ARGUMENTS, SCRIPTS, wait_until
from tests.run.runs import assert_same_state, saved, untimed

pytestmark = pytest.mark.cluster

# Reports which of the GPUs that Slurm handed out JAX would open. It starts no backend, since they are dummies.
REPORTS_GPUS = """
import os, jax
from jaxgpt.cluster import processes
jax.config.update("jax_platforms", "cuda")
taken = []
processes.start_devices, processes._drop_cache_if_gpus_differ = taken.append, lambda: None
processes.join(600)
visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
own = visible if taken == [None] else [visible[taken[0]]]
print(processes.rank(), os.environ["SLURMD_NODENAME"], len(visible), *own)
"""


def submit(slurm, folder, options, *command):
    job = slurm("sbatch", "--parsable", *options.split(), SCRIPTS / "train.sbatch", *command, cwd=folder)
    return job, folder / f"jaxgpt-{job}.log"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--nodes=2 --gpus-per-node=2", ["0 node1 2 0 1", "1 node2 2 0 1"]),
        ("--nodes=2 --ntasks=4 --gpus-per-node=2", ["0 node1 2 0", "1 node1 2 1", "2 node2 2 0", "3 node2 2 1"]),
        ("--nodes=1 --nodelist=node1 --ntasks=2 --gpus-per-task=1", ["0 node1 1 0", "1 node1 1 1"]),
    ],
    ids=["a task per node", "a task per GPU, all visible", "a task per GPU, one visible"],
)
def test_tasks_take_the_right_gpus(slurm, options, expected):
    assert sorted(slurm("srun", *options.split(), sys.executable, "-c", REPORTS_GPUS).splitlines()) == expected


def test_arguments_arrive_unharmed_on_one_node(slurm, tmp_path):
    job, log = submit(slurm, tmp_path, "", sys.executable, "-c", PRINT_ARGUMENTS, *AWKWARD)
    assert wait_until(lambda: slurm.ended(job))["JobState"] == "COMPLETED"
    assert f"0: {json.dumps(AWKWARD)}" in log.read_text().splitlines()


def test_one_failed_task_ends_the_job_for_good(slurm, tmp_path):
    job, _ = submit(slurm, tmp_path, "--nodes=2", "sh", "-c", "[ $SLURM_PROCID = 0 ] && exec sleep 3000; exit 7")
    ended = wait_until(lambda: slurm.ended(job))
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", "0")


def test_slurm_itself_gives_the_warning_and_requeueing_has_a_limit(slurm, tmp_path):
    program = "trap 'echo saved; exit 0' USR1; touch ready; sleep 3000 >/dev/null 2>&1 & wait"
    job, log = submit(slurm, tmp_path, "--time=60", "--max-requeues=0", "bash", "-c", program)
    wait_until((tmp_path / "ready").exists, unless=lambda: slurm.ended(job))
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    assert wait_until(lambda: slurm.ended(job))["JobState"] == "FAILED"
    assert "0: saved" in log.read_text()
    assert "already requeued 0 times" in log.read_text()


def test_a_two_node_job_is_signalled_requeues_and_finishes_as_an_unbroken_run(slurm, new_plan, one_process):
    plan = new_plan()
    plan.add("broken", fault=fault("await", "step", 3, [0, 1]))
    job, log = submit(slurm, plan.folder, "--nodes=2", *plan.command())
    wait_until(lambda: len(list(plan.folder.glob("awaiting?"))) == 2, unless=lambda: slurm.ended(job))
    plan.add("unbroken")  # for the job's second start, so that both runs have the same devices
    plan.command()
    slurm("scancel", "--batch", "--signal=USR1", job)

    wait_until(lambda: slurm.job(job)["Restarts"] == "1", unless=lambda: slurm.ended(job))
    ended = wait_until(lambda: slurm.ended(job))
    assert (ended["JobState"], ended["Restarts"], ended["NodeList"]) == ("COMPLETED", "1", "node[1-2]"), log.read_text()
    assert "(status 0). Requeueing" in log.read_text()
    broken, unbroken = plan.succeeded("broken"), plan.succeeded("unbroken")
    assert saved(broken) == ["3", "8"]
    assert untimed(broken) == untimed(unbroken)
    assert_same_state(broken, unbroken)
    assert_same_course(broken, one_process)
