"""One rank fails and no launcher is there to stop the other, which waits where nothing would wake it."""

import sys
from contextlib import ExitStack

import pytest

from tests.cluster.support import environment, finish, free_port, started

pytestmark = pytest.mark.cluster

PROGRAM = """
import os, signal, sys, time
from jaxgpt.cluster import processes
from jaxgpt.cluster.watchdog import Watchdog

def wait_in_a_collective():
    time.sleep(3000)

with Watchdog(3000) as watchdog:
    processes.join(20)
    watchdog.progress("step 5")
    processes.barrier("ready")
    if processes.rank() == int(sys.argv[1]):
        {failure}
    wait_in_a_collective()
"""


def fail(rank, failure):
    """How the rank that failed ended, and how the other did."""
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-c", PROGRAM.format(failure=failure), rank]
    with ExitStack() as stack:
        processes = [stack.enter_context(started(*command, env=environment(RANK=r, **job))) for r in (rank, 1 - rank)]
        return [finish(process) for process in processes]


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.long), 1])
def test_an_exception_in_one_rank_ends_both(rank):
    failed, other = fail(rank, "raise ValueError('bad disk')")
    assert (failed.returncode, other.returncode != 0) == (1, True)
    assert "Traceback" in failed.stderr
    assert f"Process {rank} on" in other.stderr
    assert "failed in 'step 5': ValueError: bad disk" in other.stderr


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_killed_rank_ends_the_other_with_its_stack(rank):
    _, other = fail(rank, "time.sleep(1); os.kill(os.getpid(), signal.SIGKILL)")
    assert other.returncode != 0
    assert "wait_in_a_collective" in other.stderr


LONG_WORK = """
import os, time
from jaxgpt.util.progress import show_progress
from jaxgpt.cluster import processes
from jaxgpt.cluster.watchdog import Watchdog

processes.join(60)
with Watchdog(3) as watchdog:
    watchdog.progress("preparing the data")
    with show_progress(None, "MB") as advance:
        for _ in range(60 * processes.rank()):
            advance(1)
            time.sleep(0.1)
    processes.barrier("prepared")
os.write(1, b"a library's log\\n")
print("a result")
"""


def test_waiting_for_a_rank_that_tokenizes_is_no_stall_and_only_results_are_output():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        command = [sys.executable, "-c", LONG_WORK]
        processes = [stack.enter_context(started(*command, env=environment(RANK=r, **job))) for r in (0, 1)]
        for done in map(finish, processes):
            assert (done.returncode, done.stdout) == (0, "a result\n"), done.stderr
            assert "a library's log" in done.stderr
