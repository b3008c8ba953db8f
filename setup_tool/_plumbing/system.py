"""What the quickest runs need of the operating system, such as a file's stamp. It imports next to nothing."""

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


def stamp(path: str | os.PathLike[str], *, with_change_time: bool = True) -> list[int] | None:
    """Changes whenever the file, its owner or its mode does. Its two times come first. None if it is missing.

    Only the change time shows a write that put the old time back. But each new hard link moves it too.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    changed = status.st_ctime_ns if with_change_time else 0
    return [status.st_mtime_ns, changed, status.st_size, status.st_ino, status.st_mode, status.st_uid, status.st_gid]


def is_as_hashed(status: os.stat_result, size: int | None, modified: int | None, boot: str | None) -> bool:
    """Whether a file that was right at this size and time can be trusted without hashing it again.

    `boot` is the one in which it may not have reached the disk yet: a power cut can leave a new file with its size
    and without its content.
    """
    return (status.st_size, status.st_mtime_ns) == (size, modified) and boot in (None, boot_id())


def is_frozen() -> bool:
    """In an application that PyInstaller or Nuitka has packed, `sys.executable` starts the application again."""
    return bool(getattr(sys, "frozen", False)) or "__compiled__" in globals()
