"""The child's side of the protocol: a request in its arguments, replies as marked lines of JSON on stdout.

A child may reply several times. The last reply counts, so the parent knows how far a crashed child came.
"""

from __future__ import annotations

import errno
import gc
import json
import os
import sys
import time

MARK = "@imprint-reply "
_PR_SET_PDEATHSIG, _SIGKILL = 1, 9
_SYNCHRONIZE = 0x100000


def reply(document: object) -> None:
    data = f"\n{MARK}{json.dumps(document)}\n".encode()
    while data:
        data = data[os.write(1, data) :]


def failure_of(error: Exception) -> dict[str, object]:
    """The fields of a reply that tell of an error."""
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return {"error": str(error) or type(error).__name__, "is_disk_full": is_disk_full}


def serve(function: str, request: str, parent: str = "") -> None:
    if parent:
        _exit_with(int(parent))
    gc.set_threshold(50_000)  # importing makes many objects, and no garbage
    module, _, name = f"{__package__}.{function}".rpartition(".")
    __import__(module)
    reply(getattr(sys.modules[module], name)(**json.loads(request)))
    os._exit(0)  # unloading CUDA takes time, and can crash after a good answer


def _exit_with(parent: int) -> None:
    """Ends this child when its parent dies, by `kill -9` too, so that it never keeps the GPU."""
    import ctypes
    import threading

    def watch() -> None:
        if sys.platform == "win32":
            kernel = ctypes.WinDLL("kernel32")
            if kernel.WaitForSingleObject(kernel.OpenProcess(_SYNCHRONIZE, False, parent), -1) == 0:
                os._exit(1)
        else:
            try:
                while True:
                    os.kill(parent, 0)
                    time.sleep(0.5)
            except ProcessLookupError:  # any other error only ends the watching
                os._exit(1)

    if sys.platform == "linux":  # the kernel does it, even while a stuck call holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    threading.Thread(target=watch, daemon=True).start()
