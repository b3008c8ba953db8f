"""Unpacks a verified wheel into a folder, laid out as in the archive.

What comes out is unverified, and lies under numbers in a scratch folder. It is used only once the wheel's hash is
right, and only where the zip's own directory gives the same place, sizes and CRC.
"""

import os
import stat
import struct
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, Literal, cast
from zlib import error as ZlibError

from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry, parse_record_file
from installer.sources import WheelFile
from installer.utils import copyfileobj_with_hashing

from .._plumbing.threads import Stop
from ..errors import SetupError, file_errors

try:
    from isal import isal_zlib as zlib  # inflates two to three times as fast
except ImportError:
    import zlib  # type: ignore[no-redef]

_INFLATE_ERROR: Any = zlib.error
_HEADER = struct.Struct("<4s2xHH4xIIIHH")  # signature, flags, method, CRC, both sizes, lengths of name and extra
_ENCRYPTED_OR_SIZES_FOLLOW = 0b1001
_IN_ZIP64 = 0xFFFFFFFF
_LARGE = 2 << 20
_BLOCK = 1 << 18
_MOST_THREADS = 32
_HIGHEST_RATIO = 20  # beyond it, an unverified file could fill the disk
_MALFORMED = (
    *(InstallerError, InvalidRecordEntry, zipfile.BadZipFile, ZlibError),
    *(ValueError, KeyError, EOFError, AssertionError, NotImplementedError),
)


class _Member(threading.Thread):
    def __init__(self, wheel: "_Arriving", start: int, facts: tuple[int, int, int], output: Path) -> None:
        super().__init__(daemon=True)
        self._wheel, self._start, self.facts, self.output = wheel, start, facts, output
        self.is_whole = False

    def run(self) -> None:
        try:
            with self._wheel.path.open("rb", buffering=0) as source, self.output.open("wb") as output:
                self.is_whole = self._inflate(source, output)
        except (OSError, EOFError, _INFLATE_ERROR):  # unpacking it the plain way will report that
            self.is_whole = False

    def _inflate(self, source: BinaryIO, output: BinaryIO) -> bool:
        expected_crc, compressed_size, size = self.facts
        position, end = source.seek(self._start), self._start + compressed_size
        inflater, crc = zlib.decompressobj(-15), 0
        while not inflater.eof and output.tell() <= size:
            data = inflater.unconsumed_tail
            if not data and position < end:
                if not self._wheel.wait_for(min(end, position + _BLOCK)):
                    return False
                data = source.read(min(_BLOCK, end - position))
                position += len(data)
            block = inflater.decompress(data, 4 * _BLOCK)
            if not (data or block):
                break
            crc = zlib.crc32(block, crc)
            output.write(block)
        return (crc, output.tell()) == (expected_crc, size)


class _Arriving:
    """A file whose first `size` bytes are there."""

    def __init__(self, path: Path, stop: Stop) -> None:
        self.path, self.size, self.abandoned = path, 0, False
        self._stop, self._ended, self._grown = stop, False, threading.Condition()

    def grow(self, size: int, *, ended: bool = False) -> None:
        with self._grown:
            self.size, self._ended = size, ended
            self._grown.notify_all()

    def wait_for(self, size: int) -> bool:
        with self._grown:
            self._grown.wait_for(lambda: self.size >= size or self._ended)
        return self.size >= size and not (self.abandoned or self._stop.is_set())


class EarlyInflation:
    """With no `folder` it does nothing."""

    def __init__(self, folder: Path | None, stop: Stop) -> None:
        self._folder, self._stop = folder, stop
        self._wheel: _Arriving | None = None
        self._next_header: int | None = None
        self._members: dict[int, _Member] = {}

    def begin(self, path: Path, size: int) -> None:
        """Start over on this file, of which `size` bytes are there."""
        self.abandon()
        self._wheel, self._next_header = _Arriving(path, self._stop), 0
        self.advance(size)

    def advance(self, size: int) -> None:
        if not (self._folder and self._wheel):
            return
        self._wheel.grow(size)
        if self._next_header is not None and self._next_header + _HEADER.size <= size:
            with self._wheel.path.open("rb") as file:
                while self._next_header is not None and self._read_header(file, self._next_header, self._wheel):
                    pass

    def finish(self) -> None:
        """No more bytes will come. Waits for the threads."""
        if self._wheel:
            self._wheel.grow(self._wheel.size, ended=True)
        for member in self._members.values():
            member.join()

    def abandon(self) -> None:
        if self._wheel:
            self._wheel.abandoned = True
        self.finish()
        for member in self._members.values():
            member.output.unlink(missing_ok=True)
        self._members = {}

    def take(self, info: zipfile.ZipInfo) -> Path | None:
        """The inflated file for this entry of the verified wheel's directory, if there is one."""
        member = self._members.get(info.header_offset)
        if member and member.is_whole and member.facts == (info.CRC, info.compress_size, info.file_size):
            return self._members.pop(info.header_offset).output
        return None

    def _read_header(self, file: BinaryIO, offset: int, wheel: _Arriving) -> bool:
        """Says whether it went on to the next."""
        file.seek(offset)
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size:
            return False
        signature, flags, method, crc, compressed_size, size, name_length, extra_length = _HEADER.unpack(header)
        start = offset + _HEADER.size + name_length + extra_length
        if signature != b"PK\3\4" or flags & _ENCRYPTED_OR_SIZES_FOLLOW:
            self._next_header = None
            return False
        if start > wheel.size:
            return False
        if compressed_size == _IN_ZIP64 and extra_length >= 20:
            size, compressed_size = struct.unpack_from("<QQ", file.read(name_length + 20), name_length + 4)
        is_worth_a_thread = method == zipfile.ZIP_DEFLATED and _LARGE < size < compressed_size * _HIGHEST_RATIO
        if self._folder and is_worth_a_thread and len(self._members) < _MOST_THREADS:
            self._members[offset] = _Member(wheel, start, (crc, compressed_size, size), self._folder / str(offset))
            self._members[offset].start()
        self._next_header = start + compressed_size
        return bool(self._next_header < wheel.size)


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
        record, _, _ = map(WheelFile(archive).read_dist_info, ("RECORD", "METADATA", "WHEEL"))  # all must be there
        lines = filter(None, record.splitlines())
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
                path.chmod(path.stat().st_mode | 0o111)
            files[member.filename] = hash_, member.file_size
    return Unpacked(sha256, folder, files)


def inside(path: str) -> str:
    windows = PureWindowsPath(path)  # knows both separators, and drives
    if windows.anchor or ".." in windows.parts:
        raise ValueError(f"{path} points outside the environment")
    return path
