"""Makes the Nth change to the file system go wrong, through Python's audit hooks. The product knows nothing of it.

As a script: `saboteur.py N ARGUMENTS...` runs the real tool and kills it at change N; with N = 0 it counts them.
"""

import atexit
import os
import sys
from contextlib import contextmanager

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "subprocess.Popen")
_armed = []


def _hook(event, arguments):
    if _armed and (event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        _armed[0](event)


sys.addaudithook(_hook)


@contextmanager
def sabotage(at, action, only=None):
    """Yields the list of changes so far."""
    seen = []

    def count(event):
        if only in (None, event):
            seen.append(event)
            if len(seen) == at:
                action()

    _armed.append(count)
    try:
        yield seen
    finally:
        _armed.clear()


if __name__ == "__main__":
    from setup_tool.cli.main import main

    with sabotage(int(sys.argv.pop(1)), lambda: os.kill(os.getpid(), 9)) as changes:
        atexit.register(lambda: print(len(changes), file=sys.stderr))
        main()
