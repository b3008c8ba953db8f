"""Tells whether a command comes from a notebook's cell, and which Python its kernel runs."""

import os
import shutil
import sys
from contextlib import suppress


def is_in_a_cell() -> bool:
    """A Jupyter server sets the first variable for its kernels. A kernel sets the second itself, as in an editor."""
    return "JPY_PARENT_PID" in os.environ or "inline" in os.environ.get("MPLBACKEND", "")


def kernel_python() -> str | None:
    """The interpreter of the kernel that started this process, if one did."""
    if not is_in_a_cell():
        return None
    import psutil

    found = None
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            words = process.cmdline()
            if any("kernel" in word for word in words[1:]) and "python" in os.path.basename(words[0]).lower():
                if sys.platform == "darwin":  # a framework's launcher becomes the base Python, and names itself so
                    words[0] = process.environ().get("__PYVENV_LAUNCHER__", words[0])
                # On Windows, an environment's python.exe starts the base Python with the same arguments.
                found = shutil.which(os.path.join(process.cwd(), words[0])) or shutil.which(words[0])
                if os.name != "nt":
                    break
            elif found:
                break
    return found
