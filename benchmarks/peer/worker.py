"""A long-lived process that answers calls, a JSON line each way. Both ends use the standard library alone."""

import contextlib
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

BENCHMARKS = Path(__file__).resolve().parents[1]


class WorkerError(Exception):
    """A call failed. The worker's traceback is on standard error."""


class Worker:
    def __init__(self, python: str, module: str, environment: dict[str, str]) -> None:
        path = os.pathsep.join(filter(None, [str(BENCHMARKS), str(BENCHMARKS.parent), os.environ.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            [python, "-m", f"peer.{module}"],
            env=environment | dict(os.environ) | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, method: str, *arguments: Any) -> Any:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            sys.exit(f"`{' '.join(self._process.args)}` ended with status {self._process.wait()}. See above.")
        answer = json.loads(line)
        if "error" in answer:
            raise WorkerError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def serve(side: object) -> None:
    # Compilers print too, so the answers get the real standard output to themselves.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(side, method)(*arguments)}
        except Exception as error:  # one variant's failure, such as running out of memory, must not end the others
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:160]}
        print(json.dumps(answer), file=answers, flush=True)


def best_matmul_rate(multiply: Callable[[int], object], size: int, on_gpu: bool) -> float:
    """FLOP/s in the best of a few tries. `multiply(n)` does n products of square matrices, and waits for them."""
    count, tries, start = 20 if on_gpu else 1, [], time.perf_counter()
    while len(tries) < 2 or (len(tries) < 20 and time.perf_counter() - start < 0.5):
        before = time.perf_counter()
        multiply(count)
        tries.append(time.perf_counter() - before)
    return count * 2 * size**3 / min(tries)
