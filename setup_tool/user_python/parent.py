"""Ends a long-running child when its parent dies, by `kill -9` too, so that it never keeps the GPU."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1
_SYNCHRONIZE = 0x100000


def exit_with(parent: int) -> None:
    if sys.platform == "linux":  # the kernel does it, even while a stuck call holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _exit_after(parent: int) -> None:
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        handle = kernel.OpenProcess(_SYNCHRONIZE, False, parent)
        if not handle:
            return
        kernel.WaitForSingleObject(handle, -1)
    else:
        try:
            while True:
                os.kill(parent, 0)
                time.sleep(0.5)
        except PermissionError:
            return
        except ProcessLookupError:
            pass
    os._exit(1)
