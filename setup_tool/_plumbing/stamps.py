"""Tells from a file's status whether it has changed. The quickest runs need this, so it imports next to nothing."""

import os

from .system import boot_id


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
