"""What gpu_check.py's checks share: their command line, their device and their verdict."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from jaxgpt.cluster.backend import start_devices
from jaxgpt.cluster.hardware import compute_capability
from jaxgpt.cluster.runtime import configure
from jaxgpt.config import CompilerConfig
from jaxgpt.errors import UserError

NO_GPU = 2
"""The exit status."""


class Bench(NamedTuple):
    device: jax.Device
    capability: float | None
    rehearsal: bool


class Row(NamedTuple):
    passed: bool
    text: str


def run_cases(
    description: str, cases: Iterable[str], check: Callable[[str, Bench], list[Row]], threads: int = 5
) -> None:
    parser, cases = argparse.ArgumentParser(description=description), list(cases)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)} (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with the tests' stand-ins for kernels")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    bench = _start(args.rehearse)

    def guarded(name: str) -> list[Row]:
        try:
            return check(name, bench)
        except Exception as error:  # the GPU's libraries first see these shapes here, and the other cases still matter
            return [Row(False, f"{name}: {type(error).__name__}: {error}")]

    print(f"{description.splitlines()[0]} On {bench.device.device_kind}, with JAX {jax.__version__}.", flush=True)
    verdicts = []
    # Nearly all the time goes to compiles, which run side by side.
    with ThreadPoolExecutor(max(min((os.cpu_count() or 1) // 3, threads), 1)) as pool:
        for rows in pool.map(guarded, args.cases or cases):
            for row in rows:
                verdicts.append(row.passed)
                print(f"{row.text}  {'ok' if row.passed else 'FAILED'}", flush=True)
    sys.exit(0 if all(verdicts) else 1)


def _start(rehearse: bool) -> Bench:
    jax.config.update("jax_platforms", "cpu" if rehearse else "cuda,cpu")
    configure(CompilerConfig())
    if rehearse:
        from tests.kernels.stand_ins import HOPPER, stand_in_for_gpu

        stand_in_for_gpu(setattr)
        return Bench(jax.devices()[0], HOPPER, True)
    try:
        start_devices()
    except UserError as error:
        print(f"{error}\nWith no GPU, try --rehearse.", file=sys.stderr)
        sys.exit(NO_GPU)
    return Bench(jax.devices()[0], compute_capability(jax.devices()[0]), False)
