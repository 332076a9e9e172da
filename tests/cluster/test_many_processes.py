"""Training, stopping and resuming in two and four real processes, over gloo on loopback."""

import pytest

from tests.cluster.plans import SETTINGS, STEPS, assert_same_course, fault
from tests.cluster.support import run
from tests.run.runs import assert_same_state, saved, status, untimed

pytestmark = pytest.mark.cluster

# name: (fault, the step that all must save)
STOPS = {
    "one-in-compile": (fault("SIGTERM", "compile_step", 1, [1]), 1),
    "all-in-compile": (fault("SIGTERM", "compile_step", 1, [0, 1]), 1),
    "one-in-training": (fault("SIGTERM", "step", 3, [0]), 3),
    "all-in-training": (fault("SIGTERM", "step", 6, [0, 1]), 6),
    "one-in-evaluation": (fault("SIGTERM", "evaluate", 1, [1]), 4),
    "all-in-evaluation": (fault("SIGTERM", "evaluate", 2, [0, 1]), 4),
    "ctrl-c": (fault("SIGINT", "step", 5, [1]), 5),
    "wall-clock": (None, 1),
}


def layouts(processes):
    return {
        "data": {},
        "tensor": {"parallel__tensor": processes},
        "pipeline": {"parallel__pipeline": processes, "train__micro_batch_size": 2},
        "zero3": {"parallel__zero": 3},
    }


@pytest.fixture(scope="module")
def two(new_plan):
    plan = new_plan()
    for name, layout in layouts(2).items():
        plan.add(name, **layout)
    for name, (stop, _) in STOPS.items():
        plan.add(name, fault=stop, **({} if stop else {"train__exit_after_minutes": 1e-6}))
        plan.add(f"{name}-resumed", workdir=name)
    # Last, because it ends the job. All is compiled by now, so the time-out can be short.
    plan.add("stuck", fault=fault("hang", "step", 6, [1]), checkpoint__interval=2, train__stall_timeout_seconds=30)
    return plan.launch(2)


@pytest.fixture(scope="module")
def four(new_plan, runner):
    """Under Open MPI."""
    plan = new_plan()
    for name, layout in layouts(4).items():
        plan.add(name, **layout)
    runner(plan.folder / "elastic", train__exit_at_iter=2, **SETTINGS)
    plan.add("elastic", train__exit_at_iter=4, **layouts(4)["tensor"])
    plan.add("elastic-again", workdir="elastic", train__exit_at_iter=6, **layouts(4)["pipeline"])
    here = ["--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated"]
    plan.done = run("mpirun", "--allow-run-as-root", *here, "-n", 4, *plan.command())
    return plan


@pytest.mark.parametrize("layout", layouts(2))
@pytest.mark.parametrize("processes", ["two", pytest.param("four", marks=pytest.mark.long)])
def test_many_processes_give_the_losses_of_one(processes, layout, one_process, request):
    job = request.getfixturevalue(processes)
    assert_same_course(job.succeeded(layout), one_process)
    rows = job.results(layout, "rows")
    assert {len(own) for own in rows} == {8 if layout in ("tensor", "pipeline") else 8 // len(rows)}


@pytest.mark.parametrize("name", STOPS)
def test_all_save_one_step_and_the_resume_is_exact(two, name):
    workdir, step = two.succeeded(name), STOPS[name][1]
    two.succeeded(f"{name}-resumed")
    assert two.results(name, "steps") == [step] * 2
    assert saved(workdir) == [str(step), str(STEPS)]
    assert untimed(workdir) == untimed(two.folder / "data")
    assert_same_state(workdir, two.folder / "data")


def test_a_stuck_rank_is_diagnosed_and_ends_the_job(two):
    assert two.done.returncode == 1
    lines = two.done.stderr.splitlines()
    assert any("no progress for 30 seconds" in line for line in lines)
    assert any(line.startswith("[0]") and "Its threads" in line for line in lines), two.done.stderr
    assert any(line.startswith("[1]") and "hang_like_a_dead_disk" in line for line in lines), two.done.stderr


def test_a_job_that_was_stuck_goes_on_from_its_last_checkpoint(two, runner, one_process):
    assert saved(two.folder / "stuck") == ["2", "4"]
    ended, _, cause = status(two.folder / "stuck")
    assert ended == "failed" and "no progress for 30 seconds" in cause
    assert_same_course(runner(two.folder / "stuck", **SETTINGS), one_process)


@pytest.mark.long
def test_a_run_goes_from_one_process_to_four_and_back_under_other_layouts(four, runner, one_process):
    assert four.done.returncode == 0, four.done.stderr
    assert four.results("elastic", "steps") == four.results("elastic-again", "steps") == [2] * 4
    assert_same_course(runner(four.succeeded("elastic"), **SETTINGS), one_process)
    assert len(runner.rows) == 2 * 8
