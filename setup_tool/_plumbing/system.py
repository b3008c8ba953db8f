"""What the quickest runs need of the operating system. It imports next to nothing."""

import os
import sys
import time
from collections.abc import Callable
from functools import cache


def uninterrupted(undo: Callable[[], None]) -> None:
    """Once begun, it finishes: a Ctrl-C or SIGTERM takes effect afterwards. `undo` must be safe to repeat."""
    try:
        undo()
    except Exception:
        raise
    except BaseException:
        uninterrupted(undo)
        raise


@cache
def boot_id() -> str:
    """Differs after a restart, which a power cut always is."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            return file.read().strip()
    except OSError:
        return str(round((time.time() - time.monotonic()) / 100))


def default_cache_folder() -> str:
    if sys.platform == "win32":
        local = os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local")
        return os.path.join(local, "imprint-setup", "Cache")
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.path.join(os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser(usual), "imprint-setup")
