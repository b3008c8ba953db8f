"""Lays an unpacked wheel out as an installed package, in a folder that Python can import from."""

import base64
import csv
import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from installer.scripts import Script
from installer.utils import fix_shebang, parse_entrypoints, parse_metadata_file

from .._plumbing.files import link_or_copy, move
from ..environment.interpreter import Interpreter
from ..packages import INSTALLER, WHEEL_HASH_FILE, canonical
from ..user_python.imprint_runtime.folders import is_binary
from .unpack import Unpacked, inside, refusing_malformed

Transfer = Callable[[str, str], object]

_LAUNCHERS: dict[str, Any] = {"win_amd64": "win-amd64", "win_arm64": "win-arm64", "win32": "win-ia32"}
_IMPORTABLE = ("purelib", "platlib")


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
        metadata = parse_metadata_file(wheel.read("WHEEL"))
        if not metadata.get("Wheel-Version", "").startswith("1."):
            raise ValueError("its Wheel-Version is not 1")
        self.root = "purelib" if metadata["Root-Is-Purelib"] == "true" else "platlib"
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
