"""Unpacks a verified wheel into a folder, laid out as in the archive."""

import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, Literal, cast

from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry, parse_record_file
from installer.sources import WheelFile
from installer.utils import copyfileobj_with_hashing, make_file_executable

from .._plumbing.threads import Stop
from ..errors import SetupError, file_errors
from .inflate import EarlyInflation

_MALFORMED = (
    *(InstallerError, InvalidRecordEntry, zipfile.BadZipFile, zlib.error),
    *(ValueError, KeyError, EOFError, AssertionError, NotImplementedError),
)


@dataclass(frozen=True)
class Unpacked:
    """A wheel's files on disk, each known to be right."""

    sha256: str  # of the wheel
    folder: Path
    files: dict[str, tuple[str, int]]  # each one's hash and size as RECORD has them, by its path in the folder
    # Who else uses these files: nobody, only overlays and the cache, or an environment's site-packages.
    users: Literal["none", "overlays", "site"] = "none"

    @property
    def dist_info(self) -> str:
        return next(top for path in self.files if (top := path.partition("/")[0]).endswith(".dist-info"))

    def read(self, name: str) -> str:
        return (self.folder / self.dist_info / name).read_text(encoding="utf-8", errors="replace")


@contextmanager
def refusing_malformed(wheel: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise SetupError(
            "wheel_invalid", f"{wheel} was refused: {error}.", "Pin another release of it, and tell its publisher."
        ) from error


def unpack(wheel: Path, sha256: str, folder: Path, early: EarlyInflation, stop: Stop) -> Unpacked:
    files = {}
    with refusing_malformed(wheel.name), file_errors(folder), zipfile.ZipFile(wheel) as archive:
        members = [each for each in archive.infolist() if not each.is_dir() and "__pycache__/" not in each.filename]
        parents = {os.path.dirname(inside(member.filename)) for member in members}
        lines = filter(None, WheelFile(archive).read_dist_info("RECORD").splitlines())
        recorded = {inside(path): (hash_, size) for path, hash_, size in parse_record_file(lines)}
        for parent in parents:
            os.makedirs(folder / parent, exist_ok=True)
        for member in members:
            stop.check()
            path = folder / member.filename
            hash_, size = recorded.get(member.filename, ("", ""))
            # The wheel's hash covers its RECORD, so a large file need not be hashed again.
            inflated = early.take(member) if hash_ and size == str(member.file_size) else None
            if inflated:
                os.replace(inflated, path)
            else:
                with archive.open(member) as source, path.open("wb") as file:
                    hash_ = "sha256=" + copyfileobj_with_hashing(cast(BinaryIO, source), file, "sha256")[0]
            mode = member.external_attr >> 16
            if stat.S_ISREG(mode) and mode & 0o111:
                make_file_executable(path)
            files[member.filename] = hash_, member.file_size
    return Unpacked(sha256, folder, files)


def inside(path: str) -> str:
    windows = PureWindowsPath(path)  # knows both separators, and drives
    if windows.anchor or ".." in windows.parts:
        raise ValueError(f"{path} points outside the environment")
    return path
