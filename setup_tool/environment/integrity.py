"""Compares installed files with their RECORD. Neither pip nor uv ever does.

Sizes are compared on every run. A file is hashed when its time is not the one at which its content was last known to
be right, and once after a restart, since a power cut can leave a new file with its size and without its content.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._plumbing.files import has_hash
from .._plumbing.stamps import is_as_hashed
from .._plumbing.system import boot_id
from .._plumbing.threads import run_all
from ..documents.stored import CheckedPackage
from .inventory import Distribution, RecordLine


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
