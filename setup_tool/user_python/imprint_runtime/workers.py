"""How many workers this process is one of, as under gunicorn, `multiprocessing` or a shell's `&`.

Workers have one parent, one process group and one executable. Only Linux tells; elsewhere each process seems alone.
"""

from __future__ import annotations

import os
import sys
import time

from .folders import entries, text_of
from .interruptions import ignoring

BETWEEN_STARTS = 0.15  # seconds. gunicorn waits for up to 0.1 before it starts the next
_MOST_WAITS = 20
_ONE_GENERATION = 2.0  # seconds


def wait_for_the_others() -> None:
    """The first worker can get here before its parent has started the last."""
    for _ in range(_MOST_WAITS):
        youngest = min(_ages(), default=BETWEEN_STARTS)
        if not 0 <= youngest < BETWEEN_STARTS:
            break
        time.sleep(BETWEEN_STARTS - youngest)


def possible_counts() -> range:
    """From their number downwards. While a server reloads, up to half of them are old ones that are about to end."""
    ages = _ages() or [0.0]
    young = sum(age < min(ages) + _ONE_GENERATION for age in ages)
    return range(len(ages), max(young, (len(ages) + 1) // 2) - 1, -1)


def _ages() -> list[float]:
    """In seconds, of each worker."""
    if sys.platform != "linux":
        return []
    ages, executable = [], text_of("/proc/self/cmdline").replace("\0", " ").split()[:1]
    for process in filter(str.isdecimal, entries("/proc")):
        with ignoring(OSError, IndexError):  # it has ended
            if os.getpgid(int(process)) != os.getpgrp():
                continue
            status = text_of("/proc", process, "stat").rpartition(")")[2].split()
            command = text_of("/proc", process, "cmdline").replace("\0", " ")
            is_a_helper = "resource_tracker" in command  # of multiprocessing
            if int(status[1]) == os.getppid() and command.split()[:1] == executable and not is_a_helper:
                ages.append(time.clock_gettime(time.CLOCK_BOOTTIME) - int(status[19]) / os.sysconf("SC_CLK_TCK"))
    return ages
