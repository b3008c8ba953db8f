"""From a verified wheel to a package: unpacks it, and lays its files out in a folder that Python can import from."""

import base64
import csv
import hashlib
import os
import shutil
import stat
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, Literal, cast
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry, parse_record_file
from installer.scripts import Script
from installer.sources import WheelFile
from installer.utils import copyfileobj_with_hashing, fix_shebang, parse_entrypoints, parse_metadata_file

from .._plumbing.files import link_or_copy, move
from .._plumbing.threads import Stop, run_all
from ..environment.interpreter import Interpreter
from ..errors import SetupError, file_errors
from ..packages import INSTALLER, WHEEL_HASH_FILE, canonical
from ..user_python.imprint_runtime.folders import is_binary

try:
    from isal import isal_zlib as fast_zlib  # inflates two to three times as fast
except ImportError:
    import zlib as fast_zlib  # type: ignore[no-redef]

Transfer = Callable[[str, str], object]

_LARGE = 2 << 20
_BLOCK = 1 << 19
_MALFORMED: Any = (
    *(InstallerError, InvalidRecordEntry, BadZipFile, zlib.error, fast_zlib.error, struct.error),
    *(ValueError, KeyError, EOFError, AssertionError, NotImplementedError),
)
_LAUNCHERS: dict[str, Any] = {"win_amd64": "win-amd64", "win_arm64": "win-arm64", "win32": "win-ia32"}
_IMPORTABLE = ("purelib", "platlib")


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


def own_pip() -> Unpacked:
    """For a new environment. To copy ours is far quicker than ensurepip, which some Pythons lack."""
    pip, files = own_distribution("pip"), {}
    for file in pip.files or ():
        is_from_its_wheel = file.suffix != ".pyc" and file.name not in ("INSTALLER", "REQUESTED", "direct_url.json")
        if file.hash and is_from_its_wheel and file.parts[0].startswith("pip"):
            files[file.as_posix()] = f"{file.hash.mode}={file.hash.value}", file.size or 0
    return Unpacked("", Path(str(pip.locate_file(""))), files, "site")


def own_distribution(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        message = f"{name} is not installed in the environment that imprint-setup runs from."
        fix = "Install imprint-setup with pip, pipx or uv, together with its dependencies."
        raise SetupError("tool_incomplete", message, fix) from None


def place(wheel: Unpacked, python: Interpreter, folder: Path, link: Transfer | None = None) -> dict[str, str]:
    """Returns the file in `folder` for each path that it would have in the environment.

    Give a `link` for an overlay, which shares files with the cache and has only what can be imported. Other
    installers write in site-packages, so no file that comes from there or goes there is a link.
    """
    transfers: dict[str, Transfer] = {"none": move, "overlays": link or shutil.copy, "site": shutil.copy}
    stem = wheel.dist_info.removesuffix(".dist-info")
    with refusing_malformed(stem):
        package = _Package(wheel, python, folder)
        if not link and f"{wheel.dist_info}/entry_points.txt" in wheel.files:
            for entry_point in parse_entrypoints(wheel.read("entry_points.txt")):
                name, code = Script(*entry_point).generate(python.executable, _LAUNCHERS.get(python.platform, "posix"))
                package.write("scripts", name, code)
        for member, (hash_, size) in wheel.files.items():
            scheme, path = package.root, member
            if member.startswith(f"{stem}.data/"):
                _, scheme, path = member.split("/", 2)
            if link and scheme not in _IMPORTABLE:
                continue
            if scheme == "scripts":
                with (wheel.folder / member).open("rb") as file, fix_shebang(file, python.executable) as script:
                    package.write(scheme, path, script.read())
            else:
                transfers[wheel.users](str(wheel.folder / member), package.add(scheme, path, hash_, size))
        package.write(package.root, f"{wheel.dist_info}/INSTALLER", f"{INSTALLER}\n".encode())
        package.write(package.root, f"{wheel.dist_info}/{WHEEL_HASH_FILE}", wheel.sha256.encode())
        with open(package.add(package.root, f"{wheel.dist_info}/RECORD"), "w", encoding="utf-8", newline="") as record:
            csv.writer(record, lineterminator="\n").writerows(sorted(package.record.values()))
    return package.files


class _Package:
    """The files that have been laid out so far, and their lines of RECORD."""

    def __init__(self, wheel: Unpacked, python: Interpreter, folder: Path) -> None:
        fields = parse_metadata_file(wheel.read("WHEEL"))
        if not fields.get("Wheel-Version", "").startswith("1."):
            raise ValueError("its Wheel-Version is not 1")
        self.root = "purelib" if fields["Root-Is-Purelib"] == "true" else "platlib"
        self.files: dict[str, str] = {}
        self.record: dict[str, tuple[str, str, int | None]] = {}
        headers = os.path.join(python.headers, canonical(wheel.dist_info.partition("-")[0]))
        self._schemes, self._folder = {**python.scheme, "headers": headers}, folder

    def add(self, scheme: str, path: str, hash_: str = "", size: int | None = None) -> str:
        """Lists a file, and returns the place to put it."""
        final = os.path.normpath(os.path.join(self._schemes[scheme], inside(path)))
        name = path if scheme == self.root else Path(os.path.relpath(final, self._schemes[self.root])).as_posix()
        staged = os.path.normpath(os.path.join(self._folder, "" if scheme in _IMPORTABLE else f".{scheme}", path))
        self.files[final], self.record[final] = staged, (name, hash_, size)
        if not os.path.isdir(os.path.dirname(staged)):
            os.makedirs(os.path.dirname(staged))
        if os.path.lexists(staged):  # two wheels can ship one file, and it may be a link into the cache
            os.unlink(staged)
        return staged

    def write(self, scheme: str, path: str, data: bytes) -> None:
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        staged = Path(self.add(scheme, path, f"sha256={digest}", len(data)))
        staged.write_bytes(data)
        if scheme == "scripts":
            staged.chmod(staged.stat().st_mode | 0o111)


def link_across_disks(source: str, destination: str) -> None:
    """Where no hard link can be made, a library gets a symbolic one. They are nearly all of the bytes."""
    if is_binary(source) and os.stat(source).st_dev != os.stat(os.path.dirname(destination)).st_dev:
        with suppress(OSError):  # Windows allows them only in developer mode
            return os.symlink(source, destination)
    return link_or_copy(source, destination)
