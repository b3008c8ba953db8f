"""The process that a program starts to be tuned. It may wait for weeks, so it imports the rest only afterwards.

Its stdout is the recording's lock (`imprint_runtime/record/unasked.py`), and nobody reads its stderr.
"""

import os
import sys
import time
from contextlib import suppress

from .._plumbing import signals
from .._plumbing.system import uninterrupted
from ..user_python.imprint_runtime.record.unasked import DUE, delete, folder_for, is_being_recorded

_LONGEST_SLEEP = 2.0


def main(python: str, wheelhouse: str, cache: str, home: str, data_dir: str) -> None:
    folder = folder_for(home, cache)
    with suppress(signals.Interrupted):
        try:
            signals.install()
            with suppress(OSError), open("/proc/self/oom_score_adj", "r+") as file:
                file.write("1000")  # where memory runs out, Linux is to kill this and not the program
            if sys.platform == "win32":  # where `tune` and `clean` go by another kind of lock
                from filelock import FileLock

                lock = FileLock(f"{folder}.lock")
                lock.acquire()
            started = time.monotonic()
            while is_being_recorded(folder) and not os.path.exists(os.path.join(folder, DUE)):
                time.sleep(min(_LONGEST_SLEEP, 0.1 + (time.monotonic() - started) / 20))
            from .background import tune_when_quiet

            tune_when_quiet(folder, python, wheelhouse, cache, data_dir)
        finally:
            uninterrupted(lambda: delete(folder))
