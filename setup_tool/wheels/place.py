"""Lays an unpacked wheel out as an installed package, in a folder that Python can import from."""

import io
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.records import Hash, RecordEntry
from installer.scripts import Script
from installer.sources import WheelContentElement, WheelSource
from installer.utils import Scheme, copyfileobj_with_hashing, make_file_executable

from .._plumbing.files import link_or_copy, move
from ..packages import INSTALLER, WHEEL_HASH_FILE, canonical
from ..user_python.imprint_runtime.folders import is_binary
from .unpack import Unpacked, inside, refusing_malformed

Links = Literal["none", "hard", "any"]  # which an overlay may have to the files in the cache

_LAUNCHERS = {"win_amd64": "win-amd64", "win_arm64": "win-arm64", "win32": "win-ia32"}
_IMPORTABLE = ("purelib", "platlib")


@dataclass(frozen=True)
class Layout:
    """Where an environment keeps things, and how its scripts start."""

    scheme: Mapping[str, str]
    headers: str
    python: str
    platform: str


def stage_for_site(wheel: Unpacked, layout: Layout, folder: Path) -> dict[str, str]:
    """The staged file for each final path. Other installers write in site-packages, so nothing there is a link."""
    return _install(wheel, layout, folder, move if wheel.users == "none" else shutil.copy, with_scripts=True)


def put_in_overlay(wheel: Unpacked, layout: Layout, folder: Path, links: Links) -> None:
    transfer: Callable[[str, str], object] = shutil.copy
    if wheel.users == "none":
        transfer = move
    elif wheel.users == "overlays" and links == "hard":
        transfer = link_or_copy
    elif wheel.users == "overlays" and links == "any":
        transfer = _link_across_disks
    _install(wheel, layout, folder, transfer, with_scripts=False)


def _link_across_disks(source: str, destination: str) -> None:
    """Where no hard link can be made, a library gets a symbolic one. They are nearly all of the bytes."""
    is_another_disk = os.stat(source).st_dev != os.stat(os.path.dirname(destination)).st_dev
    if is_another_disk and is_binary(source):
        with suppress(OSError):  # Windows allows them only in developer mode
            return os.symlink(source, destination)
    return link_or_copy(source, destination)


def _install(
    wheel: Unpacked, layout: Layout, folder: Path, transfer: Callable[[str, str], object], *, with_scripts: bool
) -> dict[str, str]:
    with refusing_malformed(wheel.dist_info.removesuffix(".dist-info")):
        source = _Source(wheel, with_scripts)
        destination = _Destination(
            scheme_dict={**layout.scheme, "headers": os.path.join(layout.headers, canonical(source.distribution))},
            interpreter=layout.python,
            script_kind=cast(Any, _LAUNCHERS.get(layout.platform, "posix")),
            folder=folder,
            transfer=transfer,
        )
        extra = {"INSTALLER": f"{INSTALLER}\n".encode(), WHEEL_HASH_FILE: wheel.sha256.encode()}
        installer.install(source, destination, extra)
    return destination.files


class _File(io.FileIO):
    """A file that is on disk already, so that it can be moved or linked and need not be read."""

    def __init__(self, path: Path, hash_: str, size: int) -> None:
        super().__init__(str(path))
        self.hash, self.size = Hash.parse(hash_), size


class _Source(WheelSource):
    def __init__(self, wheel: Unpacked, with_scripts: bool) -> None:
        name, _, version = wheel.dist_info.removesuffix(".dist-info").partition("-")
        super().__init__(name, version)
        self._wheel, self._with_scripts = wheel, with_scripts

    @property
    def dist_info_filenames(self) -> list[str]:
        names = [path.partition("/")[2] for path in self._wheel.files if path.startswith(self.dist_info_dir)]
        return [name for name in names if self._with_scripts or name != "entry_points.txt"]

    def read_dist_info(self, filename: str) -> str:
        if filename not in self.dist_info_filenames:
            raise KeyError(filename)
        return self._wheel.read(filename)

    def get_contents(self) -> Iterator[WheelContentElement]:
        for path, (hash_, size) in self._wheel.files.items():
            top, _, rest = path.partition("/")
            if self._with_scripts or top != self.data_dir or rest.startswith(_IMPORTABLE):
                with _File(self._wheel.folder / path, hash_, size) as file:
                    is_executable = bool(os.fstat(file.fileno()).st_mode & 0o100)
                    yield (path, hash_, str(size)), cast(BinaryIO, file), is_executable


@dataclass(kw_only=True)
class _Destination(SchemeDictionaryDestination):
    folder: Path
    transfer: Callable[[str, str], object]
    files: dict[str, str] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)

    def write_to_fs(self, scheme: Scheme, path: str, stream: BinaryIO, is_executable: bool) -> RecordEntry:
        root = self.folder if scheme in _IMPORTABLE else self.folder / f".{scheme}"
        staged = os.path.normpath(os.path.join(root, inside(path)))
        self.files[os.path.normpath(os.path.join(self.scheme_dict[scheme], path))] = staged
        if os.path.dirname(staged) not in self.folders:
            os.makedirs(os.path.dirname(staged), exist_ok=True)
            self.folders.add(os.path.dirname(staged))
        if os.path.lexists(staged):  # two wheels can ship one file, and it may be a link into the cache
            os.unlink(staged)
        if isinstance(stream, _File):
            stream.close()  # Windows cannot move an open file
            self.transfer(str(stream.name), staged)
            return RecordEntry(path, stream.hash, stream.size)
        with open(staged, "wb") as file:
            hash_, size = copyfileobj_with_hashing(stream, file, "sha256")
        if is_executable:
            make_file_executable(Path(staged))
        return RecordEntry(path, Hash("sha256", hash_), size)

    def write_script(self, name: str, module: str, attr: str, section: Any) -> RecordEntry:
        filename, data = Script(name, module, attr, section).generate(self.interpreter, self.script_kind)
        return self.write_to_fs(Scheme("scripts"), filename, io.BytesIO(data), is_executable=True)
