"""The child's side of the protocol: a request in its arguments, replies as marked lines of JSON on stdout.

A child may reply several times. The last reply counts, so the parent knows how far a crashed child came.
"""

from __future__ import annotations

import errno
import gc
import json
import os
import sys

MARK = "@imprint-reply "


def reply(document: object) -> None:
    data = f"\n{MARK}{json.dumps(document)}\n".encode()
    while data:
        data = data[os.write(1, data) :]


def failure_of(error: Exception) -> dict[str, object]:
    """The fields of a reply that tell of an error."""
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return {"error": str(error) or type(error).__name__, "is_disk_full": is_disk_full}


def serve(function: str, request: str) -> None:
    gc.set_threshold(50_000)  # importing makes many objects, and no garbage
    module, _, name = f"{__package__}.{function}".rpartition(".")
    __import__(module)
    reply(getattr(sys.modules[module], name)(**json.loads(request)))
    os._exit(0)  # unloading CUDA takes time, and can crash after a good answer
