"""`files.json`: the files whose content is known to be right, so that they are not hashed again."""

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._plumbing.files import writable
from .._plumbing.system import boot_id
from ..documents import storage
from ..documents.storage import StoredFile
from ..documents.stored import CheckedFiles, CheckedPackage
from ..environment.contents import Contents
from ..environment.integrity import checked_lines, key_of
from ..environment.inventory import Inventory
from ..environment.locate import Environment
from ..environment.overlays import read_overlays
from ..errors import SetupError

CHECKED_FILE = "files.json"


def read_checked_files(environment: Environment, data_dir: Path) -> StoredFile[CheckedFiles]:
    """Reads the environment's. A read-only environment's is in the data folder, which others may share."""
    at_home = _read(environment.home / CHECKED_FILE)
    if writable(environment.home):
        return at_home
    name = hashlib.sha256(os.fsencode(environment.root)).hexdigest()[:12]
    elsewhere = _read(data_dir / f"files-{name}.json")
    if elsewhere.content:
        return elsewhere
    return replace(at_home, path=elsewhere.path)


def has_news_for(file: StoredFile[CheckedFiles], checked: Mapping[str, CheckedPackage]) -> bool:
    return file.document.packages | dict(checked) != file.document.packages and writable(file.path.parent)


def write_checked_files(
    file: StoredFile[CheckedFiles], checked: Mapping[str, CheckedPackage], before: Contents, installed: Collection[str]
) -> None:
    """Stores what the survey `checked` and what the run has unpacked since, and drops packages that are gone.

    The file only saves hashing, so the run does not fail if it cannot be written.
    """
    environment, inventory = before.environment, Inventory(before.environment)
    unpacked = []
    for name in installed:
        unpacked += inventory.inside(name)
    old_overlays = {overlay.folder for overlay in before.overlays}
    for overlay in read_overlays(environment):
        if overlay.folder not in old_overlays:
            unpacked += overlay.packages
    known = {**file.document.packages, **checked}
    packages = {key: package for key, package in known.items() if os.path.exists(environment.root / key)}
    with suppress(OSError, SetupError):
        for package in unpacked:  # from verified wheels, so their files are right
            times = {line.name: os.stat(line.path).st_mtime_ns for line in checked_lines(package)}
            packages[key_of(package, environment.root)] = CheckedPackage(times=times, boot=boot_id())
        if packages != file.document.packages:
            file.write(CheckedFiles(packages=packages))


def _read(path: Path) -> StoredFile[CheckedFiles]:
    try:
        file = storage.read(path, CheckedFiles, megabytes=64)
    except SetupError as error:
        return StoredFile(path, CheckedFiles(), {}, error.message, megabytes=64, durable=False)
    if file.unreadable and path.stat().st_size == 0:  # as a power cut leaves it, and not worth setting aside
        file = replace(file, unreadable=None)
    return replace(file, durable=False)
