"""Finds the installed files that are damaged, or that are whole and do not fit. Neither pip nor uv ever does.

Sizes are compared on every run. A file is hashed when its time is not the one at which its content was last known to
be right, and once after a restart, since a power cut can leave a new file with its size and without its content.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path
from typing import NamedTuple

from packaging.tags import Tag, compatible_tags, cpython_tags, parse_tag

from .._plumbing.files import has_hash
from .._plumbing.system import boot_id, is_as_hashed
from .._plumbing.threads import run_all
from ..documents.stored import CheckedPackage
from ..packages import RUNTIMES
from ..versions import release
from . import permissions
from .interpreter import Interpreter
from .inventory import Distribution, RecordLine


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
    """Its name in `files.json`."""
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
            if len(paths) > 1:
                damaged[package] += f", and {len(paths) - 1} more"
    return damaged


def misfits(packages: Sequence[Distribution], python: Interpreter, home: Path) -> dict[Distribution, str]:
    """Our own packages that must be installed again, and why.

    An environment can be made again with another Python around its `.imprint`. The runtime's tags show that; only then
    do those of the packages beside it count, since some wheels state theirs wrongly.
    """
    ours = [package for package in packages if package.ours]
    build_tags = {package.site: _stated_tags(package) for package in ours if package.name in RUNTIMES}
    found = {}
    for package in ours:
        tags = build_tags.get(package.site, set())
        if not _suits_platform(tags, python.platform):
            found[package] = "it was installed for another platform"
        elif not (_suits_python(tags, python) or _suits_python(_stated_tags(package), python)):
            found[package] = f"it was built for another Python than {python.version}"
        elif package.in_overlay:
            paths = [line.path for line in checked_lines(package)]
            if fault := permissions.first_fault(paths, Path(package.site), home):
                found[package] = fault
    return found


def _stated_tags(package: Distribution) -> set[Tag]:
    tags: set[Tag] = set()
    for line in HeaderParser().parsestr(package.read("WHEEL")).get_all("Tag", []):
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


def _suits_platform(tags: set[Tag], platform: str) -> bool:
    system, _, machine = platform.partition("_")
    for tag in tags:
        if tag.platform == "any" or (system in tag.platform and tag.platform.endswith((machine, "universal2"))):
            return True
    return not tags
