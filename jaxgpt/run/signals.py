"""Requests to save and stop: a signal to any one process, a callback, or the wall clock."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequests:
    """While entered, SIGTERM, SIGUSR1, SIGHUP and Ctrl-C end nothing: they make `reason` answer on every process."""

    def __init__(self, exit_after_minutes: float | None = None) -> None:
        self._minutes = exit_after_minutes
        self._started = time.monotonic()
        self._received: str | None = None
        self._agreed: str | None = None
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python gives signals to no other
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            numbers = _SIGNALS if under_nohup else (*_SIGNALS, signal.SIGHUP)
            self._earlier_handlers = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def reason(self, step: int) -> str | None:
        """Why the job should stop after this step, if it should. The hosts meet here; the devices keep working."""
        # Imported late so that the handlers can be in place during the seconds that JAX takes to load.
        from jaxgpt.cluster import processes

        if self._agreed is None and (requests := processes.gather(self._own_request())):
            process, request = next(iter(requests.items()))
            self._agreed = f"{request} on process {process}" if processes.joined() else request
        return self._agreed

    def request(self, reason: str) -> None:
        self._received = self._received or reason

    def _own_request(self) -> str | None:
        if self._received is None and self._minutes and time.monotonic() - self._started >= 60 * self._minutes:
            return f"the time limit of {self._minutes:g} minutes"
        return self._received

    def _receive(self, number: int, frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        note = f"jaxgpt: {name}: stopping after the current step."
        if number == signal.SIGINT:
            # Only Ctrl-C is impatient: schedulers and launchers often deliver the others twice.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            note += " Press Ctrl-C again to quit without saving."
        if self._received is None or number == signal.SIGINT:
            with suppress(OSError):  # `tee` may have died of the same Ctrl-C
                os.write(2, f"{note}\n".encode())  # the interrupted code may hold the lock of sys.stderr
        self.request(name)
