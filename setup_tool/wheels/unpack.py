"""Unpacks a verified wheel into a folder, laid out as in the archive."""

import os
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, Literal, cast
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry, parse_record_file
from installer.sources import WheelFile
from installer.utils import copyfileobj_with_hashing

from .._plumbing.threads import Stop, run_all
from ..errors import SetupError, file_errors

try:
    from isal import isal_zlib as fast_zlib  # inflates two to three times as fast
except ImportError:
    import zlib as fast_zlib  # type: ignore[no-redef]

_LARGE = 2 << 20
_BLOCK = 1 << 19
_MALFORMED: Any = (
    *(InstallerError, InvalidRecordEntry, BadZipFile, zlib.error, fast_zlib.error, struct.error),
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
        fix = "Pin another release of it, and tell its publisher."
        raise SetupError("wheel_invalid", f"{wheel} was refused: {error}.", fix) from error


def unpack(wheel: Path, sha256: str, folder: Path, stop: Stop) -> Unpacked:
    """Large files are inflated side by side, and not hashed: the wheel's hash covers what its RECORD says of them."""
    files, large = {}, {}
    with refusing_malformed(wheel.name), file_errors(folder), ZipFile(wheel) as archive:
        record, _, _ = map(WheelFile(archive).read_dist_info, ("RECORD", "METADATA", "WHEEL"))  # all must be there
        lines = filter(None, record.splitlines())
        recorded = {(inside(path), size): hash_ for path, hash_, size in parse_record_file(lines)}
        for member in map(archive.getinfo, archive.namelist()):
            stop.check()
            if member.is_dir() or "__pycache__/" in member.filename:
                continue
            path = folder / inside(member.filename)
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True)
            hash_ = recorded.get((member.filename, str(member.file_size)), "")
            with archive.open(member) as source, path.open("wb") as file:
                if member.file_size > _LARGE and member.compress_type == ZIP_DEFLATED and hash_.startswith("sha256="):
                    large[path] = member
                else:
                    hash_ = "sha256=" + copyfileobj_with_hashing(cast(BinaryIO, source), file, "sha256")[0]
            mode = member.external_attr >> 16
            if stat.S_ISREG(mode) and mode & 0o111:
                path.chmod(path.stat().st_mode | 0o111)
            files[member.filename] = hash_, member.file_size
        run_all(lambda path: _inflate(wheel, large[path], path, stop), list(large), workers=16)
    return Unpacked(sha256, folder, files)


def _inflate(wheel: Path, member: ZipInfo, path: Path, stop: Stop) -> None:
    """Each block is written while the next is inflated, since one library is most of a wheel."""
    from concurrent.futures import ThreadPoolExecutor

    inflater, crc = fast_zlib.decompressobj(-zlib.MAX_WBITS), 0
    with wheel.open("rb") as source, path.open("ab") as file, ThreadPoolExecutor(1) as writer:
        source.seek(member.header_offset + 26)  # to the lengths of the name and the extra field, which the data follows
        source.seek(sum(struct.unpack("<HH", source.read(4))), os.SEEK_CUR)
        writing = writer.submit(file.write, b"")
        while not inflater.eof:
            stop.check()
            data = inflater.unconsumed_tail or source.read(_BLOCK)
            block = inflater.decompress(data, 4 * _BLOCK)
            if not (data or block):
                break
            crc = fast_zlib.crc32(block, crc)
            writing.result()
            writing = writer.submit(file.write, block)
        writing.result()
        if (crc, file.tell()) != (member.CRC, member.file_size):
            raise BadZipFile(f"{member.filename} is damaged")


def inside(path: str) -> str:
    windows = PureWindowsPath(path)  # knows both separators, and drives
    if windows.anchor or ".." in windows.parts:
        raise ValueError(f"{path} points outside the environment")
    return path
