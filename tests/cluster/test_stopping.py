"""Stop requests and the watchdog, in a process that is alone."""

import signal
import sys
import time

import pytest

from jaxgpt.cluster.watchdog import Watchdog
from jaxgpt.run.signals import StopRequests
from tests.cluster.support import run


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_becomes_a_request(number):
    before = signal.getsignal(number)
    with StopRequests(None) as stop:
        assert stop.reason(1) is None
        signal.raise_signal(number)
        signal.raise_signal(signal.SIGTERM)
        assert stop.reason(2) == stop.reason(3) == number.name
    assert signal.getsignal(number) == before


@pytest.mark.parametrize(("inherited", "reason"), [(signal.SIG_DFL, "SIGHUP"), (signal.SIG_IGN, None)])
def test_a_closed_terminal_is_a_request_except_under_nohup(inherited, reason, request):
    before = signal.signal(signal.SIGHUP, inherited)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    with StopRequests(None) as stop:
        signal.raise_signal(signal.SIGHUP)
        assert stop.reason(1) == reason


def test_a_second_ctrl_c_interrupts():
    with StopRequests(None):
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_the_wall_clock(monkeypatch):
    with StopRequests(90) as stop:
        start = time.monotonic()
        monkeypatch.setattr(time, "monotonic", lambda: start + 80 * 60)
        assert stop.reason(1) is None
        monkeypatch.setattr(time, "monotonic", lambda: start + 90 * 60)
        assert stop.reason(2) == "the time limit of 90 minutes"


def test_an_exception_passes_through_the_watchdog():
    with pytest.raises(ZeroDivisionError), Watchdog(1000):
        raise ZeroDivisionError


STALLS = """
import time
from jaxgpt.util.progress import show_progress
from jaxgpt.cluster.watchdog import Watchdog

def read_from_a_dead_disk():
    time.sleep(1000)

with Watchdog(2) as watchdog:
    for step in range(150):  # longer than the time-out in all
        watchdog.progress(f"step {step}")
        time.sleep(0.02)
    with show_progress(None, "MB") as advance:  # and so is this
        for _ in range(150):
            advance(1)
            time.sleep(0.02)
    watchdog.progress("reading")
    read_from_a_dead_disk()
"""


def test_a_stall_ends_the_run_and_progress_does_not():
    done = run(sys.executable, "-c", STALLS)
    assert done.returncode == 1
    assert "no progress for 2 seconds in 'reading'" in done.stderr
    assert "in read_from_a_dead_disk" in done.stderr
