"""The memory that a run has used, and what its hosts need and have."""

import logging
import os
import resource
import sys
from typing import Any

import jax

from jaxgpt.cluster import processes
from jaxgpt.cluster.host_memory import host_memory_bytes
from jaxgpt.cluster.launch import host_name

logger = logging.getLogger(__name__)


def peak_memory_bytes() -> int:
    """The most that any of this host's devices has held. On a CPU, the most that the process has."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    return max(peaks) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def announce_saves(exported: Any) -> None:
    """Say how much host memory a save of these arrays takes. Every process calls this."""
    hosts = dict(processes.gather([host_name(os.environ), host_memory_bytes()]).values())
    needed, least = sum(array.nbytes for array in jax.tree.leaves(exported)) / len(hosts), min(hosts.values())
    logger.info("A save holds about %.1f GiB of each host's memory until it is written.", needed / 2**30)
    if needed > least:
        logger.warning(
            "A host allows this job only %.1f GiB, so the first save may get it killed. Ask for more memory (in "
            "Slurm, --mem=0 is all of it), or for more hosts.",
            least / 2**30,
        )
