"""Finds the installed files that are damaged, or that are whole and do not fit. Neither pip nor uv ever does.

Sizes are compared on every run. A file is hashed when its time is not the one at which its content was last known to
be right, and once after a restart, since a power cut can leave a new file with its size and without its content.

Overlays share files through hard links, so a `chmod` or `chown` in one environment reaches the others.
"""

import os
import re
import stat
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path
from typing import NamedTuple

from packaging.tags import Tag, compatible_tags, cpython_tags, parse_tag

from .._plumbing.files import copy_atomically, has_hash, share_like
from .._plumbing.system import boot_id, is_as_hashed
from .._plumbing.threads import run_all
from ..documents.stored import CheckedPackage
from ..packages import RUNTIMES
from ..user_python.imprint_runtime.decision import IN_USE
from ..versions import release
from .interpreter import Interpreter
from .inventory import Distribution, RecordLine

_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH
_WRITE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_OTHER_PLATFORM = "it was installed for another platform"


class Integrity(NamedTuple):
    damaged: dict[Distribution, str]  # what is wrong with each
    checked: dict[str, CheckedPackage]  # for the next run


def verify(
    packages: Sequence[Distribution], hashed: Collection[Distribution], known: Mapping[str, CheckedPackage], root: Path
) -> Integrity:
    """Finds the damaged packages. Of those that are not `hashed`, only the sizes are compared."""
    faults: dict[Distribution, dict[str, str]] = {}  # by path
    times: dict[Distribution, dict[str, int]] = {}  # of the files that are right, by name
    doubtful: list[tuple[Distribution, RecordLine]] = []
    for package in packages:
        if package.owner:  # conda and distributions patch their files
            continue
        earlier = known.get(key_of(package, root)) or CheckedPackage(times={})
        faults[package], times[package] = {}, {}
        for line in checked_lines(package):
            try:
                status = os.stat(line.path)
            except OSError:
                faults[package][line.path] = "is missing"
                continue
            if status.st_size != line.size:
                faults[package][line.path] = "has the wrong size"
                continue
            times[package][line.name] = status.st_mtime_ns
            is_trusted = is_as_hashed(status, line.size, earlier.times.get(line.name), earlier.boot)
            if package in hashed and line.size and not is_trusted:
                doubtful.append((package, line))

    results = run_all(lambda item: has_hash(item[1].path, item[1].hash), doubtful, workers=8)
    for (package, line), is_right in zip(doubtful, results, strict=True):
        if not is_right:
            faults[package][line.path] = "has the wrong content"
            times[package].pop(line.name, None)

    checked = {}
    for package, right in times.items():
        if package in hashed:
            key = key_of(package, root)
            # Files that were right in an earlier boot, and still are, have reached the disk.
            is_on_disk = key in known and known[key].boot != boot_id() and known[key].times == right
            checked[key] = CheckedPackage(times=right, boot=None if is_on_disk else boot_id())
    return Integrity(_damage(faults), checked)


def key_of(package: Distribution, root: Path) -> str:
    return package.info.removeprefix(f"{root}{os.sep}").replace(os.sep, "/")


def checked_lines(package: Distribution) -> list[RecordLine]:
    lines = []
    for line in package.record or ():
        is_left_out = package.in_overlay and not line.is_in_site  # a spare has no scripts
        if line.size is not None and not line.name.endswith(".pyc") and not is_left_out:
            lines.append(line)
    return lines


def _damage(faults: dict[Distribution, dict[str, str]]) -> dict[Distribution, str]:
    damaged = {}
    for package, wrong in faults.items():
        paths = set(wrong)
        # Two unrelated wheels can both ship a stray top-level file. Repairing one would only damage the other.
        if paths and not package.name.startswith(("onnxruntime", "nvidia-")):
            for other in faults:
                paths -= {line.path for line in checked_lines(other)}.difference(faults[other])
        if package.record is None:
            damaged[package] = "its RECORD is missing or unreadable"
        elif paths:
            damaged[package] = f"{os.path.basename(min(paths))} {wrong[min(paths)]}"
    return damaged


def misfits(packages: Sequence[Distribution], python: Interpreter, home: Path) -> dict[Distribution, str]:
    """Our own packages that must be installed again, and why.

    An environment can be made again with another Python around its `.imprint`. The runtime's tags show that; only then
    do those of the packages beside it count, since some wheels state theirs wrongly.
    """
    ours = [package for package in packages if package.ours]
    of_builds = {package.site: _wrong_tags(package, python) for package in ours if package.name in RUNTIMES}
    found = {}
    for package in ours:
        fault = of_builds.get(package.site)
        if fault and fault != _OTHER_PLATFORM:
            fault = _wrong_tags(package, python)
        if package.in_overlay and not fault and sys.platform != "win32":
            fault = _wrong_permissions(package, home)
        if fault:
            found[package] = fault
    return found


def _wrong_tags(package: Distribution, python: Interpreter) -> str | None:
    """Why none of the tags that it states is for this Python. `Interpreter.tags()` would start a process every time."""
    tags: set[Tag] = set()
    for line in HeaderParser().parsestr(package.read("WHEEL")).get_all("Tag", []):
        with suppress(ValueError):
            tags |= parse_tag(line.strip())
    system, _, machine = python.platform.partition("_")
    if tags and not any(re.fullmatch(f"any|.*{system}.*({machine}|universal2)", tag.platform) for tag in tags):
        return _OTHER_PLATFORM
    version, interpreter = release(python.version), "cp" + python.version.replace(".", "")
    abi = interpreter + "t" if python.is_free_threaded else interpreter
    accepted = [*cpython_tags(version, [abi], ["any"]), *compatible_tags(version, interpreter, ["any"])]
    if tags and not any(Tag(tag.interpreter, tag.abi, "any") in accepted for tag in tags):
        return f"it was built for another Python than {python.version}"
    return None


class Permissions:
    """All of an environment's users must read an overlay's files, and only who could replace it may change them."""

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


def _wrong_permissions(package: Distribution, home: Path) -> str | None:
    with suppress(OSError):  # a missing file is damage, which is reported as such
        permissions = Permissions(Path(package.site), Path(package.site).parent, home)
        for line in checked_lines(package):
            objection = permissions.objection(os.stat(line.path))
            if objection:
                return f"{os.path.basename(line.path)} {objection}"
    return None


def make_fit(staged: Path, overlays: Path, home: Path) -> None:
    """Gives a new overlay fitting owners and modes. A file that others link to is never changed, only copied."""
    if sys.platform == "win32":
        return
    permissions, model = Permissions(staged, overlays, home), home.stat()
    for parent, _, files in os.walk(staged):
        _open_to_all(parent, model)
        for name in files:
            path = os.path.join(parent, name)
            status = os.stat(path)
            if status.st_nlink > 1 or os.path.islink(path):
                if permissions.objection(status) is None:
                    continue
                copy_atomically(os.path.realpath(path), path)
            _open_to_all(path, model, without=_WRITE_BY_OTHERS)


def _open_to_all(path: str, home: os.stat_result, without: int = 0) -> None:
    """Makes it readable, whatever our umask and group are. The folders above it decide who gets this far."""
    mode = stat.S_IMODE(os.stat(path).st_mode) & ~without
    with suppress(PermissionError):  # a file system without modes
        os.chmod(path, mode | (0o555 if mode & stat.S_IXUSR else 0o444))
    share_like(path, home)
