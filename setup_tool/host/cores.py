"""How many cores this process can keep busy. In a container, that can be far fewer than the machine has."""

import os
import sys
from contextlib import suppress
from pathlib import Path

_QUOTA_AND_PERIOD = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # of cgroups v2 and v1


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """A container has its own group at the top of `cgroups`."""
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    for files in _QUOTA_AND_PERIOD:
        with suppress(OSError, ValueError):  # with no quota, v2 says "max"
            quota, period = map(int, b" ".join((cgroups / file).read_bytes() for file in files).split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores
