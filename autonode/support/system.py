"""The memory and the cores that this process may use, within its container and its own limits."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def get_memory_limit() -> float:
    """Return the memory limit in bytes, or infinity if the system reports none."""
    limits = [
        math.inf,
        *(float(fields[0]) for name in ("memory.max", "memory.limit_in_bytes") for fields in _read_cgroups(name)),
    ]
    if hasattr(os, "sysconf"):
        import resource

        page_bytes = os.sysconf("SC_PAGE_SIZE")
        limits.append(page_bytes * os.sysconf("SC_PHYS_PAGES"))
        for resource_id, statm_index in [(resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)]:
            if (limit := resource.getrlimit(resource_id)[0]) != resource.RLIM_INFINITY:
                with suppress(OSError):  # the libraries' mappings count against it
                    limit -= page_bytes * int(Path("/proc/self/statm").read_text().split()[statm_index])
                limits.append(max(limit, 0))
    return min(limits)


def count_usable_cores() -> int:
    """Return the core count within the CPU affinity, the container's quota and `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = int(min(cores, get_core_quota()))
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdigit() and int(limit) else cores


@cache
def get_core_quota() -> float:
    """Return the container's CPU quota in cores, rounded up, or infinity if it has none."""
    quotas = [int(quota) / int(period) for quota, period in _read_cgroups("cpu.max")]
    pairs = zip(_read_cgroups("cpu.cfs_quota_us"), _read_cgroups("cpu.cfs_period_us"), strict=False)
    quotas += [int(quota) / int(period) for [quota], [period] in pairs]
    return math.ceil(min(quotas)) if quotas else math.inf


def _read_cgroups(name: str) -> list[list[str]]:
    """Return the fields of each file `name` that sets a limit on this process's cgroups or their ancestors."""
    files = []
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)  # version 2 names no controller
            cgroup_path = Path(path.lstrip("/"))
            files += [_CGROUPS / controllers / directory / name for directory in (cgroup_path, *cgroup_path.parents)]
    contents = (path.read_text().split() for path in files if os.access(path, os.R_OK))
    return [fields for fields in contents if fields and fields[0].isdecimal()]
