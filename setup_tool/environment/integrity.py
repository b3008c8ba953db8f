"""Finds the installed files that are damaged, or that are whole and do not fit. Neither pip nor uv ever does.

Sizes are compared on every run. A file is hashed when its time is not the one at which its content was last known to
be right, and once after a restart, since a power cut can leave a new file with its size and without its content.

An environment can be made again with another Python around its `.imprint`. And overlays share files through hard
links, so a `chmod` or `chown` in one environment reaches the others.
"""

import os
import stat
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path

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


@dataclass(frozen=True)
class Integrity:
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

    doubtful.sort(key=lambda item: -(item[1].size or 0))
    results = run_all(lambda item: has_hash(item[1].path, item[1].hash), doubtful, workers=8)
    for (package, line), is_right in zip(doubtful, results, strict=True):
        if not is_right:
            faults[package][line.path] = "has the wrong content"
            times[package].pop(line.name, None)

    checked = {}
    for package, right_times in times.items():
        if package in hashed:
            key = key_of(package, root)
            checked[key] = _checked_now(right_times, known.get(key))
    return Integrity(_damage(faults), checked)


def _checked_now(times: dict[str, int], earlier: CheckedPackage | None) -> CheckedPackage:
    """Files that were right in an earlier boot, and still are, have reached the disk."""
    if earlier and earlier.boot != boot_id() and earlier.times == times:
        return CheckedPackage(times=times, boot=None)
    return CheckedPackage(times=times, boot=boot_id())


def as_just_written(packages: Iterable[Distribution], root: Path) -> dict[str, CheckedPackage]:
    """Takes the files of packages that this run has unpacked from verified wheels to be right."""
    checked = {}
    for package in packages:
        times = {line.name: os.stat(line.path).st_mtime_ns for line in checked_lines(package)}
        checked[key_of(package, root)] = CheckedPackage(times=times, boot=boot_id())
    return checked


def key_of(package: Distribution, root: Path) -> str:
    return package.info.removeprefix(f"{root}{os.sep}").replace(os.sep, "/")


def checked_lines(package: Distribution) -> list[RecordLine]:
    lines = [line for line in package.record or () if line.size is not None and not line.name.endswith(".pyc")]
    if package.in_overlay:  # a spare has no scripts
        return [line for line in lines if line.is_in_site]
    return lines


def _damage(faults: dict[Distribution, dict[str, str]]) -> dict[Distribution, str]:
    damaged = {}
    for package, wrong in faults.items():
        paths = list(wrong)
        # Two unrelated wheels can both ship a stray top-level file. Repairing one would only damage the other.
        if paths and not package.name.startswith(("onnxruntime", "nvidia-")):
            right_for_another = _right_files(faults)
            paths = [path for path in paths if path not in right_for_another]
        if package.record is None:
            damaged[package] = "its RECORD is missing or unreadable"
        elif paths:
            damaged[package] = f"{os.path.basename(paths[0])} {wrong[paths[0]]}"
            if len(paths) > 1:
                damaged[package] += f", and {len(paths) - 1} more"
    return damaged


def _right_files(faults: dict[Distribution, dict[str, str]]) -> set[str]:
    paths: set[str] = set()
    for package, wrong in faults.items():
        paths.update(line.path for line in checked_lines(package) if line.path not in wrong)
    return paths


def misfits(packages: Sequence[Distribution], python: Interpreter, home: Path) -> dict[Distribution, str]:
    """Our own packages that must be installed again, and why."""
    ours = [package for package in packages if package.ours]
    found = {}
    for package in ours:
        if package.in_overlay and (fault := _permission_fault(package, home)):
            found[package] = fault
    for build in ours:
        if build.name in RUNTIMES:
            found |= _built_for_another(build, [each for each in ours if each.site == build.site], python)
    return found


def make_fit(staged: Path, overlays: Path, home: Path) -> None:
    """Gives a folder that is to become an overlay fitting owners and modes.

    A file that others link to is never changed, only copied.
    """
    if sys.platform == "win32":
        return
    access, model = _Access(home, overlays, staged), home.stat()
    for parent, _, files in os.walk(staged):
        _open_to_all(parent, model, keep_write=True)
        for name in files:
            path = os.path.join(parent, name)
            status = os.stat(path)
            if status.st_nlink > 1 or os.path.islink(path):
                if access.objection(status) is None:
                    continue
                copy_atomically(os.path.realpath(path), path)
            _open_to_all(path, model, keep_write=False)


def _open_to_all(path: str, home: os.stat_result, *, keep_write: bool) -> None:
    """Makes it readable, whatever our umask and group are. The folders above it decide who gets this far."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    wanted = mode | (0o555 if mode & stat.S_IXUSR else 0o444)
    if not keep_write:
        wanted &= ~_WRITE_BY_OTHERS
    if wanted != mode:
        with suppress(PermissionError):  # a file system without modes
            os.chmod(path, wanted)
    share_like(path, home)


class _Access:
    """An overlay's files may be changed only by those who could replace the overlay, and all its users read them."""

    def __init__(self, home: Path, overlays: Path, overlay: Path) -> None:
        at_home, self._folder = home.stat(), overlays.stat()
        self._owners = {0, at_home.st_uid, self._folder.st_uid}
        if self._folder.st_mode & _WRITE_BY_OTHERS:  # a team's environment, where any member makes overlays
            self._owners.add((overlay / IN_USE).stat().st_uid)
        self._read = at_home.st_mode & self._folder.st_mode & _READ_BY_OTHERS

    def objection(self, file: os.stat_result) -> str | None:
        if file.st_uid not in self._owners:
            return "belongs to another user"
        may_write = self._folder.st_mode & _WRITE_BY_OTHERS
        if file.st_gid != self._folder.st_gid and not may_write & stat.S_IWOTH:
            may_write = 0
        if file.st_mode & _WRITE_BY_OTHERS & ~may_write:
            return "can be changed by other users"
        if not self._can_be_read(file):
            return "cannot be read by all of this environment's users"
        return None

    def _can_be_read(self, file: os.stat_result) -> bool:
        if not file.st_mode & stat.S_IRUSR or self._read & ~file.st_mode:
            return False
        if file.st_mode & stat.S_IROTH:
            return True
        if self._read & stat.S_IRGRP and file.st_gid != self._folder.st_gid:
            return False
        return file.st_uid != 0 or self._folder.st_uid == 0  # root's private file, in a user's environment


def _permission_fault(package: Distribution, home: Path) -> str | None:
    if sys.platform == "win32":
        return None
    overlay = Path(package.site)
    with suppress(OSError):  # a missing file is damage, which is reported as such
        access = _Access(home, overlay.parent, overlay)
        for line in checked_lines(package):
            if objection := access.objection(os.stat(line.path)):
                return f"{os.path.basename(line.path)} {objection}"
    return None


def _built_for_another(
    build: Distribution, installed_with_it: Sequence[Distribution], python: Interpreter
) -> dict[Distribution, str]:
    """The runtime's tags decide whether the others are looked at: some wheels state theirs wrongly."""
    tags = _stated_tags(build)
    if tags and not any(_is_of_platform(tag.platform, python.platform) for tag in tags):
        return dict.fromkeys(installed_with_it, "it was installed for another platform")
    if _suits_python(tags, python):
        return {}
    unfit = [each for each in installed_with_it if not _suits_python(_stated_tags(each), python)]
    return dict.fromkeys(unfit, f"it was built for another Python than {python.version}")


def _stated_tags(package: Distribution) -> set[Tag]:
    tags: set[Tag] = set()
    for line in HeaderParser().parsestr(package.read("WHEEL") or "").get_all("Tag", []):
        with suppress(ValueError):
            tags |= parse_tag(line.strip())
    return tags


def _suits_python(tags: set[Tag], python: Interpreter) -> bool:
    """Whether one of the tags is for this Python. `Interpreter.tags()` would start a process in every run."""
    version = release(python.version)
    interpreter = "cp" + python.version.replace(".", "")
    abi = interpreter + "t" if python.is_free_threaded else interpreter
    accepted = [*cpython_tags(version, [abi], ["any"]), *compatible_tags(version, interpreter, ["any"])]
    return not tags or any(Tag(tag.interpreter, tag.abi, "any") in accepted for tag in tags)


def _is_of_platform(tag: str, platform: str) -> bool:
    system, _, machine = platform.partition("_")
    return tag == "any" or (system in tag and tag.endswith((machine, "universal2")))
