"""Check one GPU's numbers against the CPU's, and time it against PyTorch, in under eight minutes.

    python benchmarks/gpu_check.py
    python benchmarks/gpu_check.py --rehearse     the same code on a CPU, at tiny sizes, with stand-ins for kernels

It needs an 80 GB GPU, with JAX and PyTorch for CUDA, and no data or network. Only the part `training` needs the
libraries for data, checkpoints and logs. The exit status is 1 if a number is wrong, a kernel has fallen back, or a part
fails or runs out of time. A speed target that is missed is only reported.

The parts `kernels`, `numerics` and `training` check numbers, and `pytest -m gpu` runs them as tests. `gpt2_124m`,
`dropout` and `gpt3_1_3b` race compiled PyTorch in bf16. Name parts to run only those.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parent
sys.path.append(str(FOLDER.parent))  # a bare checkout will do

from against_pytorch import as_text  # noqa: E402

RATIO_TARGET = 1.1


class Race(NamedTuple):
    preset: str
    batch: int
    micro_batch: int
    mfu_target: float | None
    variants: list[str]
    """Beside our default step in bf16."""
    flags: tuple[str, ...] = ()


CHECKS = ("kernels", "numerics", "training")
# A step takes a second or two, and both sides fit on one GPU. There is time for one torch.compile of each model, and
# for the deeper one only block by block. against_pytorch.py tries every variant.
_DROPOUT = ("--config.model.attention_dropout=0.1", "--config.model.hidden_dropout=0.1")
RACES = {
    "gpt2_124m": Race("gpt2_124m", 512, 32, 0.45, ["lean-compiled-bf16"]),
    "dropout": Race("gpt2_124m", 512, 32, None, ["lean-regional-bf16"], _DROPOUT),
    "gpt3_1_3b": Race("gpt3_1_3b", 64, 4, 0.55, ["lean-regional-bf16", "jaxgpt-fp8-bf16"]),
}
REHEARSAL = [
    *("--config.model.num_layers=1", "--config.model.hidden_size=32", "--config.model.num_attention_heads=2"),
    *("--config.model.seq_length=16", "--config.model.vocab_size=100"),
    *("--config.train.global_batch_size=4", "--config.train.micro_batch_size=2"),
    *("--matmul-size=128", "--seconds=0.05"),
]
NO_GPU = 2


def run(words: list[str], deadline: float, rehearse: bool, **variables: str) -> tuple[int, str]:
    """A process of its own for each part, so that a kernel that crashes takes no other part with it."""
    environment = (
        variables
        | dict(os.environ)
        | {"PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER.parent), os.getenv("PYTHONPATH")]))}
    )
    environment["JAX_PLATFORMS"] = "cpu" if rehearse else "cuda,cpu"
    if rehearse:
        environment.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # compiles take a third as long
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            text, _ = process.communicate(timeout=max(deadline - time.monotonic(), 0))
            return process.returncode, text
        except subprocess.TimeoutExpired as late:
            print((late.output or b"").decode(errors="replace"), end="")
            print("FAILED: out of time. A second run finds the compiles cached; or raise --minutes.", flush=True)
            return 1, ""
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too


def run_checks(names: list[str], args: argparse.Namespace, deadline: float) -> list[str]:
    """Those that fail. They are not timed, so they share the GPU, and each takes only the memory that it needs."""

    def check(name: str) -> tuple[int, str]:
        words = [sys.executable, str(FOLDER / f"gpu_{name}.py"), *["--rehearse"] * args.rehearse]
        return run(words, deadline, args.rehearse, XLA_PYTHON_CLIENT_PREALLOCATE="false")

    failed = []
    with ThreadPoolExecutor(len(CHECKS)) as pool:
        for name, (status, output) in zip(names, pool.map(check, names), strict=True):
            if status == NO_GPU:
                sys.exit(1)
            print(output, flush=True)
            failed += [name] * bool(status)
    return failed


def run_race(name: str, args: argparse.Namespace, deadline: float) -> bool:
    preset, batch, micro_batch, mfu_target, variants, flags = RACES[name]
    words = [sys.executable, str(FOLDER / "against_pytorch.py"), f"--config={preset}", *flags]
    if args.rehearse and flags:  # the other races have shown that PyTorch compiles
        variants = ["lean-eager-bf16"]
    words += ["--variants", "jaxgpt-default-bf16", *variants]
    words += [f"--config.train.global_batch_size={batch}", f"--config.train.micro_batch_size={micro_batch}"]
    words += [f"--torch-python={args.torch_python}", "--rounds=3", "--one-state", "--json"]
    print(f"\n{name}", flush=True)
    status, output = run(words + REHEARSAL * args.rehearse, deadline, args.rehearse)
    if not output:
        return False
    result = json.loads(output)
    print(as_text(result))
    if best := result["best"]:
        mfu = result["variants"][best["ours"]]["mfu"]
        targets = {f"{RATIO_TARGET}x": (best["ratio"], RATIO_TARGET)}
        if mfu_target:
            targets[f"{mfu_target:.0%} MFU"] = (mfu, mfu_target)
        for title, (found, target) in targets.items():
            verdict = "not judged" if args.rehearse or found is None else "met" if found >= target else "MISSED"
            print(f"target of {title}: {verdict}", flush=True)
    return status == 0


def main() -> None:
    parts = [*CHECKS, *RACES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at tiny sizes; the speeds mean nothing")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PYTHON", help="PyTorch's interpreter")
    parser.add_argument("--minutes", type=float, default=7.9, help="stop after this long (default: 7.9)")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    start, parts = time.monotonic(), args.parts or parts
    deadline = start + 60 * args.minutes
    failed = run_checks([part for part in parts if part in CHECKS], args, deadline)
    failed += [part for part in parts if part in RACES and not run_race(part, args, deadline)]
    verdict = f"FAILED: {', '.join(failed)}" if failed else "Rehearsed, with no GPU" if args.rehearse else "Passed"
    print(f"\n{verdict} ({time.monotonic() - start:.0f} s)")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
