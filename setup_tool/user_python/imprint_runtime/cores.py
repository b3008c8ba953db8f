"""How many cores this process may keep busy. ONNX Runtime counts the machine's, also in a container that has two.

Only Linux's limits are read. One that cannot be read is no limit.
"""

from __future__ import annotations

import os
import sys

from .folders import text_of

CGROUP, CGROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"
SIBLINGS = "/sys/devices/system/cpu/cpu0/topology/thread_siblings"  # a mask of the first core's hyperthreads
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def usable() -> int:
    """Rounded: under a quota of 1.2 cores one thread is faster than two, and under one of 1.5 it is slower."""
    return max(1, int(_limit() + 0.5))


def _limit() -> float:
    """By the affinity mask, which has a cpuset in it, and by the quotas of the process's cgroup and of all above it."""
    if sys.platform != "linux":
        return _online()
    cores: float = len(os.sched_getaffinity(0))
    for line in text_of(CGROUP).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            cores = min([cores, *_quotas(CGROUPS, group, ["cpu.max"])])
        elif "cpu" in controllers.split(","):  # cgroup v1
            cores = min([cores, *_quotas(f"{CGROUPS}/cpu", group, ["cpu.cfs_quota_us", "cpu.cfs_period_us"])])
    return cores


def are_limited() -> bool:
    return _limit() < _online()


def is_bound_by_openmp() -> bool:
    """It can bind the calling thread to one core. ONNX Runtime's default threads leave that core, and no others do."""
    if sys.platform != "linux" or not any(map(os.environ.get, _BINDING)):
        return False
    return len(os.sched_getaffinity(0)) <= _hyperthreads()


def threads_for(cores: int) -> int:
    """Never more than ONNX Runtime would start, which is one for each physical core."""
    return max(1, min(cores, _online() // _hyperthreads()))


def _online() -> int:
    """PYTHON_CPU_COUNT changes what `os.cpu_count` says, and not what ONNX Runtime does."""
    if sys.platform == "linux":
        return os.sysconf("SC_NPROCESSORS_ONLN")
    return os.cpu_count() or 1


def _hyperthreads() -> int:
    try:
        return bin(int(text_of(SIBLINGS).replace(",", ""), 16)).count("1") or 1
    except ValueError:
        return 1


def _quotas(top: str, group: str, files: list[str]) -> list[float]:
    """In cores."""
    parts = [part for part in group.split("/") if part]
    if ".." in parts:  # the process is outside the groups that it can see
        return []
    while parts and not os.path.isdir(os.path.join(top, *parts)):  # a container may have its own group at the top
        del parts[0]
    quotas = []
    for depth in range(len(parts) + 1):
        numbers = " ".join(text_of(top, *parts[:depth], file) for file in files).split()
        if len(numbers) == 2 and all(map(str.isdecimal, numbers)) and int(numbers[1]):  # no quota is `max`, or -1
            quotas.append(int(numbers[0]) / int(numbers[1]))
    return quotas
