"""What this host says of its NVIDIA driver and GPUs, without loading CUDA or JAX."""

import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path

from jaxgpt.errors import UserError

_CHOOSERS = ("JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES")


def has_driver() -> bool:
    on_wsl = Path("/dev/dxg").exists() and Path("/usr/lib/wsl/lib/libcuda.so.1").exists()  # any GPU has the first
    return on_wsl or Path("/dev/nvidiactl").exists()


def driver_version() -> str | None:
    """Such as "580.65.06". WSL and some sandboxes don't say."""
    try:
        found = re.search(r"\b\d{3,}(\.\d+)+", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        return None
    return found[0] if found else None


def cuda_plugins() -> list[int]:
    """The versions of CUDA for which JAX's plugin is installed."""
    return [version for version in (12, 13) if importlib.util.find_spec(f"jax_cuda{version}_plugin")]


def hides_gpus(environ: Mapping[str, str]) -> bool:
    return "CUDA_VISIBLE_DEVICES" in environ and not visible_gpus(environ)


def visible_gpus(environ: Mapping[str, str]) -> int:
    if (listed := environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(name.strip() not in ("", "-1", "NoDevFiles") for name in listed.split(","))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def chosen_gpus(environ: Mapping[str, str]) -> list[int]:
    """Those of the visible GPUs that JAX's two variables name; empty if they are unset.

    JAX itself reads the first only in a job of several processes, and the second never.
    """
    choices = []
    for name in _CHOOSERS:
        if (text := environ.get(name, "").strip()) in ("", "all"):
            continue
        words = [word.strip() for word in text.split(",")]
        if not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
            raise UserError(f"{name} must list GPUs by number, each once, such as 0,1, but is {text!r}.")
        choices.append([int(word) for word in words])
        if 0 < (visible := visible_gpus(environ)) <= max(choices[-1]):
            raise UserError(
                f"{name} is {text}, but the last visible GPU is {visible - 1}. They count from 0, within "
                "CUDA_VISIBLE_DEVICES if that is set."
            )
    if choices and set(choices[0]) != set(choices[-1]):
        raise UserError(f"{' and '.join(_CHOOSERS)} name different GPUs. Unset one.")
    return choices[0] if choices else []
