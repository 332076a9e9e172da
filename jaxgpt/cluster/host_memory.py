"""How much of the host's memory this process may use."""

import os
import resource
from contextlib import suppress
from pathlib import Path

_OWN_CGROUPS, _CGROUPS, _OWN_PAGES = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"), Path("/proc/self/statm")


def host_memory_bytes() -> int:
    """The host's memory, or the less that a container or a Slurm job is allowed."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines() if _OWN_CGROUPS.is_file() else []:
        _, controller, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)  # versions 2 and 1
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents) if name else ():
            with suppress(OSError, ValueError):  # "max" is no limit
                limits.append(int((_CGROUPS / controller / folder / str(name)).read_text()))
    return min(limits)


def spare_memory_bytes() -> int:
    """What the process can still allocate, within that and within `ulimit -v` and `ulimit -d`."""
    pages = _OWN_PAGES.read_text().split() if _OWN_PAGES.is_file() else ["0"] * 6
    mapped, resident, of_files, _, _, data = (int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages[:6])
    spare = [host_memory_bytes() - (resident - of_files)]
    for kind, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            spare.append(limit - used)
    return max(min(spare), 0)
