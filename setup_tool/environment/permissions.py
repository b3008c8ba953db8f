"""Who may read and change an overlay's files. They are hard links, so a `chmod` in one environment reaches others.

All of the environment's users must read them, and only those who could replace the overlay may change them.
"""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .._plumbing.files import copy_atomically, share_like
from ..user_python.imprint_runtime.decision import IN_USE

_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH
_WRITE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


class Rule:
    """For one overlay, which lies in `overlays` or is about to."""

    def __init__(self, overlay: Path, overlays: Path, home: Path) -> None:
        at_home, self._folder = home.stat(), overlays.stat()
        self._owners = {0, at_home.st_uid, self._folder.st_uid}
        if self._folder.st_mode & _WRITE_BY_OTHERS:  # a team's environment, where any member makes overlays
            self._owners.add((overlay / IN_USE).stat().st_uid)
        self._read = stat.S_IRUSR | (at_home.st_mode & self._folder.st_mode & _READ_BY_OTHERS)

    def objection(self, file: os.stat_result) -> str | None:
        if file.st_uid not in self._owners:
            return "belongs to another user"
        is_of_another_group = file.st_gid != self._folder.st_gid
        may_write = self._folder.st_mode & _WRITE_BY_OTHERS
        if is_of_another_group and not may_write & stat.S_IWOTH:
            may_write = 0
        if file.st_mode & _WRITE_BY_OTHERS & ~may_write:
            return "can be changed by other users"
        is_roots = file.st_uid == 0 and self._folder.st_uid != 0  # in a user's environment
        needs_read_by_all = is_roots or (is_of_another_group and self._read & stat.S_IRGRP)
        if self._read & ~file.st_mode or (needs_read_by_all and not file.st_mode & stat.S_IROTH):
            return "cannot be read by all of this environment's users"
        return None


def first_fault(paths: Iterable[str], overlay: Path, home: Path) -> str | None:
    if sys.platform != "win32":
        with suppress(OSError):  # a missing file is damage, which is reported as such
            rule = Rule(overlay, overlay.parent, home)
            for path in paths:
                if objection := rule.objection(os.stat(path)):
                    return f"{os.path.basename(path)} {objection}"
    return None


def make_fit(staged: Path, overlays: Path, home: Path) -> None:
    """Gives a new overlay fitting owners and modes. A file that others link to is never changed, only copied."""
    if sys.platform == "win32":
        return
    rule, model = Rule(staged, overlays, home), home.stat()
    for parent, _, files in os.walk(staged):
        _open_to_all(parent, model)
        for name in files:
            path = os.path.join(parent, name)
            status = os.stat(path)
            if status.st_nlink > 1 or os.path.islink(path):
                if rule.objection(status) is None:
                    continue
                copy_atomically(os.path.realpath(path), path)
            _open_to_all(path, model, without=_WRITE_BY_OTHERS)


def _open_to_all(path: str, home: os.stat_result, without: int = 0) -> None:
    """Makes it readable, whatever our umask and group are. The folders above it decide who gets this far."""
    mode = stat.S_IMODE(os.stat(path).st_mode) & ~without
    with suppress(PermissionError):  # a file system without modes
        os.chmod(path, mode | (0o555 if mode & stat.S_IXUSR else 0o444))
    share_like(path, home)
