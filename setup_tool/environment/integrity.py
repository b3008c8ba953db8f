"""Compares installed files with their RECORD. Neither pip nor uv ever does.

Sizes are compared on every run. A file is hashed when its time is not the one at which its content was last known to
be right, and once after a restart, since a power cut can leave a new file with its size and without its content.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._plumbing.files import has_hash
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
    """Of the packages that are not `hashed`, only the sizes are compared."""
    packages = [each for each in packages if not each.owner]  # conda and distributions patch their files
    boot = boot_id()
    faults: dict[Distribution, dict[str, str]] = {package: {} for package in packages}
    times: dict[Distribution, dict[str, int]] = {package: {} for package in packages}
    doubtful: list[tuple[Distribution, RecordLine]] = []
    for package in packages:
        earlier = known.get(key_of(package, root))
        trusted = earlier.times if earlier and earlier.boot in (None, boot) else {}
        for line in checked_lines(package):
            try:
                status = os.stat(line.path)
            except OSError:
                faults[package][line.path] = "is missing"
                continue
            times[package][line.name] = status.st_mtime_ns
            if status.st_size != line.size:
                faults[package][line.path] = "has the wrong size"
            elif package in hashed and line.size and trusted.get(line.name) != status.st_mtime_ns:
                doubtful.append((package, line))

    doubtful.sort(key=lambda item: -(item[1].size or 0))
    results = run_all(lambda item: has_hash(item[1].path, item[1].hash), doubtful, workers=8)
    for (package, line), is_right in zip(doubtful, results, strict=True):
        if not is_right:
            faults[package][line.path] = "has the wrong content"

    checked = {}
    for package in filter(hashed.__contains__, packages):
        key = key_of(package, root)
        right = {line.name for line in checked_lines(package) if line.path not in faults[package]}
        right_times = {name: time for name, time in times[package].items() if name in right}
        is_on_disk = key in known and known[key].boot != boot and known[key].times == right_times
        checked[key] = CheckedPackage(times=right_times, boot=None if is_on_disk else boot)
    return Integrity(_damage(faults), checked)


def as_just_written(packages: Iterable[Distribution], root: Path) -> dict[str, CheckedPackage]:
    """For packages that this run has unpacked from verified wheels."""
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
    intact: set[str] = set()
    if any(faults.values()):
        intact = {line.path for each, bad in faults.items() for line in checked_lines(each) if line.path not in bad}
    damaged = {}
    for package, bad in faults.items():
        # Two unrelated wheels can both ship a stray top-level file. Repairing one would only damage the other.
        may_share = not package.name.startswith(("onnxruntime", "nvidia-"))
        paths = [path for path in bad if not (may_share and path in intact)]
        if package.record is None:
            damaged[package] = "its RECORD is missing or unreadable"
        elif paths:
            more = f", and {len(paths) - 1} more" if len(paths) > 1 else ""
            damaged[package] = f"{os.path.basename(paths[0])} {bad[paths[0]]}{more}"
    return damaged
