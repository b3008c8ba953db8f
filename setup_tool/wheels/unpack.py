"""Unpacks a verified wheel into a staging folder, as numbered files that a swap will rename into place."""

import copy
import io
import os
import stat
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import IO, Any, BinaryIO, cast

import installer
import msgspec
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.records import Hash, InvalidRecordEntry, RecordEntry, parse_record_file
from installer.scripts import Script
from installer.sources import WheelContentElement, WheelFile
from installer.utils import Scheme, copyfileobj_with_hashing, make_file_executable

from ..errors import SetupError, file_errors
from ..packages import INSTALLER, WHEEL_HASH_FILE, canonical

try:
    from isal import isal_zlib as zlib  # inflates two to three times as fast
except ImportError:
    import zlib  # type: ignore[no-redef]

_BLOCK = 1 << 18
_MALFORMED: tuple[Any, ...] = (
    *(InstallerError, InvalidRecordEntry, zipfile.BadZipFile, zlib.error),
    *(ValueError, KeyError, EOFError, AssertionError, NotImplementedError),
)
_LAUNCHERS = {"win_amd64": "win-amd64", "win_arm64": "win-arm64", "win32": "win-ia32"}


class Layout(msgspec.Struct, frozen=True):
    """Where an environment keeps things, and how its scripts start."""

    scheme: Mapping[str, str]
    headers: str
    python: str
    platform: str


class Unpacked(msgspec.Struct, frozen=True):
    name: str
    files: dict[str, str]  # the staged file for each final path
    metadata: str


def unpack(wheel: Path, sha256: str, layout: Layout, staging: Path, check: Callable[[], None]) -> Unpacked:
    name = canonical(wheel.name.partition("-")[0])
    destination = _Staging(
        scheme_dict={**layout.scheme, "headers": os.path.join(layout.headers, name)},
        interpreter=layout.python,
        script_kind=cast(Any, _LAUNCHERS.get(layout.platform, "posix")),
        folder=staging / name,
        check=check,
    )
    try:
        with file_errors(staging), zipfile.ZipFile(wheel) as archive:
            destination.folder.mkdir()
            source = _Wheel(archive)
            extra = {"INSTALLER": f"{INSTALLER}\n".encode(), WHEEL_HASH_FILE: sha256.encode()}
            installer.install(source, destination, extra)
            return Unpacked(name, destination.files, source.read_dist_info("METADATA"))
    except _MALFORMED as error:
        raise SetupError(
            "wheel_invalid", f"{wheel.name} was refused: {error}.", "Pin another release of it, and tell its publisher."
        ) from error


def _inside(path: str) -> str:
    windows = PureWindowsPath(path)  # knows both separators, and drives
    if windows.anchor or ".." in windows.parts:
        raise ValueError(f"{path} points outside the environment")
    return path


class _Member(io.BytesIO):
    """A large member that inflates straight into a file. Its RECORD hash is trusted, as its wheel's was checked."""

    def __init__(self, compressed: IO[bytes], info: zipfile.ZipInfo, hash_: str) -> None:
        self.compressed, self.info, self.hash = compressed, info, Hash.parse(hash_)

    def copy_to(self, file: IO[bytes], check: Callable[[], None]) -> None:
        inflater, crc = zlib.decompressobj(-15), 0
        while not inflater.eof:
            check()
            data = inflater.unconsumed_tail or self.compressed.read(_BLOCK // 2)
            block = inflater.decompress(data, _BLOCK)
            if not (data or block):
                break
            crc = zlib.crc32(block, crc)
            file.write(block)
        if crc != self.info.CRC or file.tell() != self.info.file_size:
            raise zipfile.BadZipFile(f"{self.info.filename} is corrupt")


class _Wheel(WheelFile):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        super().__init__(archive)
        self._archive = archive
        for name in archive.namelist():
            _inside(name)

    def get_contents(self) -> Iterator[WheelContentElement]:
        lines = filter(None, self.read_dist_info("RECORD").splitlines())
        records = {_inside(row[0]): row for row in parse_record_file(lines)}
        for info in self._archive.infolist():
            path = info.filename
            if info.is_dir() or "__pycache__/" in path:
                continue
            record, mode = records.get(path, (path, "", "")), info.external_attr >> 16
            executable = bool(stat.S_ISREG(mode) and mode & 0o111)
            recorded = record[1] and record[2] == str(info.file_size) and ".data/scripts/" not in path
            if recorded and info.file_size > _BLOCK and info.compress_type == zipfile.ZIP_DEFLATED:
                with self._archive.open(_as_stored(info)) as compressed:
                    yield record, _Member(compressed, info, record[1]), executable
            else:
                with self._archive.open(info) as stream:
                    yield record, cast(BinaryIO, stream), executable


def _as_stored(info: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """An entry through which zipfile hands over the member's compressed bytes."""
    raw = copy.copy(info)
    raw.compress_type, raw.file_size = zipfile.ZIP_STORED, info.compress_size
    del raw.CRC
    return raw


@dataclass(kw_only=True)
class _Staging(SchemeDictionaryDestination):
    folder: Path
    check: Callable[[], None]
    files: dict[str, str] = field(default_factory=dict)

    def write_to_fs(self, scheme: Scheme, path: str, stream: BinaryIO, is_executable: bool) -> RecordEntry:
        self.check()
        final = os.path.normpath(os.path.join(self.scheme_dict[scheme], _inside(path)))
        staged = self.files.setdefault(final, os.path.join(self.folder, str(len(self.files))))
        with open(staged, "wb") as file:
            if isinstance(stream, _Member):
                stream.copy_to(file, self.check)
                hash_ = stream.hash
            else:
                hash_ = Hash("sha256", copyfileobj_with_hashing(stream, file, "sha256")[0])
            size = file.tell()
        if is_executable:
            make_file_executable(Path(staged))
        return RecordEntry(path, hash_, size)

    def write_script(self, name: str, module: str, attr: str, section: Any) -> RecordEntry:
        filename, data = Script(name, module, attr, section).generate(self.interpreter, self.script_kind)
        return self.write_to_fs(Scheme("scripts"), filename, io.BytesIO(data), is_executable=True)
