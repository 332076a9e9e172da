"""Check one GPU's numbers against the CPU's, and time it against PyTorch, in under eight minutes.

    python benchmarks/gpu_check.py
    python benchmarks/gpu_check.py --rehearse     the same code on a CPU, at tiny sizes

It needs an 80 GB GPU, JAX and PyTorch with CUDA, and transformers. It needs no data, network or Grain. The exit status
is 1 if a number is wrong, or a part fails or runs out of time. A speed target that is missed is only reported.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parent
sys.path.append(str(FOLDER.parent))  # a bare checkout will do

from against_pytorch import as_text  # noqa: E402

RATIO_TARGET = 1.1


class Model(NamedTuple):
    batch: int
    micro_batch: int
    mfu_target: float
    peers: list[str]


# A step takes a second or two, and both sides fit on one GPU. There is time for one torch.compile of each model, and
# for the deeper one only block by block. against_pytorch.py tries every variant.
MODELS = {
    "gpt2_124m": Model(512, 32, 0.45, ["transformers-eager-bf16", "lean-compiled-bf16"]),
    "gpt3_1_3b": Model(64, 4, 0.55, ["lean-regional-bf16"]),
}
REHEARSAL = [
    *("--config.model.num_layers=1", "--config.model.hidden_size=32", "--config.model.num_attention_heads=2"),
    *("--config.model.seq_length=16", "--config.model.vocab_size=100"),
    *("--config.train.global_batch_size=4", "--config.train.micro_batch_size=2"),
    *("--matmul-size=128", "--seconds=0.05"),
]
NO_GPU = 2


def run(words: list[str], deadline: float, capture: bool, rehearse: bool) -> tuple[int, str]:
    """A process of its own for each part, so that each has the GPU's memory to itself."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER.parent), os.getenv("PYTHONPATH")]))
    }
    environment["JAX_PLATFORMS"] = "cpu" if rehearse else "cuda,cpu"
    if rehearse:
        environment.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # compiles take a third as long
    output = subprocess.PIPE if capture else None
    with subprocess.Popen(words, env=environment, stdout=output, text=True, process_group=0) as process:
        try:
            text, _ = process.communicate(timeout=max(deadline - time.monotonic(), 0))
            return process.returncode, text
        except subprocess.TimeoutExpired:
            print("FAILED: out of time. A second run finds the compiles cached; or raise --minutes.", flush=True)
            return 1, ""
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too


def time_model(preset: str, args: argparse.Namespace, deadline: float) -> bool:
    batch, micro_batch, mfu_target, peers = MODELS[preset]
    words = [sys.executable, str(FOLDER / "against_pytorch.py"), f"--config={preset}"]
    words += ["--variants", "jaxgpt-scanned-bf16", *peers]
    words += [f"--config.train.global_batch_size={batch}", f"--config.train.micro_batch_size={micro_batch}"]
    words += [f"--torch-python={args.torch_python}", "--rounds=3", "--one-state", "--json"]
    print(f"\n{preset}", flush=True)
    status, output = run(words + REHEARSAL * args.rehearse, deadline, True, args.rehearse)
    if not output:
        return False
    result = json.loads(output)
    print(as_text(result))
    if best := result["best"]:
        mfu = result["variants"][best["ours"]]["mfu"]
        targets = {f"{RATIO_TARGET}x": (best["ratio"], RATIO_TARGET), f"{mfu_target:.0%} MFU": (mfu, mfu_target)}
        for name, (found, target) in targets.items():
            verdict = "not judged" if args.rehearse or found is None else "met" if found >= target else "MISSED"
            print(f"target of {name}: {verdict}", flush=True)
    return status == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of numerics, {', '.join(MODELS)} (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at tiny sizes; the speeds mean nothing")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PYTHON", help="PyTorch's interpreter")
    parser.add_argument("--minutes", type=float, default=7.9, help="stop after this long (default: 7.9)")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"numerics", *MODELS}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    start, failed = time.monotonic(), []
    deadline = start + 60 * args.minutes
    for part in args.parts or ["numerics", *MODELS]:
        if part == "numerics":
            words = [sys.executable, str(FOLDER / "gpu_numerics.py"), *["--rehearse"] * args.rehearse]
            status, _ = run(words, deadline, False, args.rehearse)
            if status == NO_GPU:
                sys.exit(1)
            failed += [part] * bool(status)
        elif not time_model(part, args, deadline):
            failed.append(part)
    verdict = f"FAILED: {', '.join(failed)}" if failed else "Rehearsed, with no GPU" if args.rehearse else "Passed"
    print(f"\n{verdict} ({time.monotonic() - start:.0f} s)")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
