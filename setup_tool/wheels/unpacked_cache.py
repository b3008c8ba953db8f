"""The cache's unpacked GPU wheels, which overlays link to. Damage in an overlay is damage here too."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._plumbing.files import files_under, has_hash
from .._plumbing.system import boot_id
from .._plumbing.threads import run_all
from ..documents import storage
from ..documents.stored import UnpackedFile, UnpackedWheel
from ..errors import SetupError
from .unpack import Unpacked

_MANIFEST = "wheel.json"
_ABANDONED_AFTER = 86400  # seconds


class UnpackedCache:
    def __init__(self, cache: Path) -> None:
        self._folder = cache / "unpacked-v1"

    def new_scratch(self) -> Path:
        folder = self._folder / f"scratch-{os.urandom(4).hex()}"
        folder.mkdir(parents=True)
        return folder

    def wheel_name(self, sha256: str) -> str:
        """Empty if there is no such entry."""
        return self._manifest(sha256).wheel

    def get(self, sha256: str, *, by_hash: bool) -> Unpacked | None:
        """None if the entry is damaged, and then it is evicted."""
        manifest, folder = self._manifest(sha256), self._folder / sha256 / "files"
        wheel = Unpacked(sha256, folder, {p: (f.hash, f.size) for p, f in manifest.files.items()}, "overlays")
        everything = by_hash or manifest.boot not in (None, boot_id())
        doubtful = [path for path, file in manifest.files.items() if everything or not _is_as_left(folder / path, file)]
        if not manifest.files or not all(run_all(lambda p: has_hash(folder / p, manifest.files[p].hash), doubtful, 8)):
            self._evict(folder.parent)
            return None
        if doubtful:
            with suppress(SetupError):  # then they are hashed again next time
                _describe(wheel, manifest.wheel, manifest.boot if manifest.boot == boot_id() else None)
        return wheel

    def keep(self, wheel: Unpacked, name: str) -> Unpacked:
        """`wheel` is in the folder `files`, in a folder of its own in a scratch folder."""
        entry = self._folder / wheel.sha256
        _describe(wheel, name, boot_id())
        try:
            os.rename(wheel.folder.parent, entry)
        except OSError:  # another run was first, or its entry is unusable
            if theirs := self.get(wheel.sha256, by_hash=False):
                return theirs
            os.rename(wheel.folder.parent, entry)
        return replace(wheel, folder=entry / "files", users="overlays")

    def clear(self, *, dry_run: bool, going: list[str]) -> int:
        """Delete the entries that no overlay links to, but for the files in `going`. Returns the bytes freed."""
        released = [os.stat(path).st_ino for path in going]
        freed = 0
        for entry in self._folder.glob("*"):
            if entry.name.startswith("scratch-") and time.time() - entry.stat().st_mtime < _ABANDONED_AFTER:
                continue
            files = [os.lstat(path) for path in files_under(entry)]
            if all(file.st_nlink - released.count(file.st_ino) == 1 for file in files):
                freed += sum(file.st_size for file in files)
                if not dry_run:
                    self._evict(entry)
        return freed

    def _manifest(self, sha256: str) -> UnpackedWheel:
        try:
            return storage.read(self._folder / sha256 / _MANIFEST, UnpackedWheel, megabytes=16).document
        except SetupError:
            return UnpackedWheel()

    def _evict(self, entry: Path) -> None:
        with suppress(OSError):
            shutil.rmtree(entry.rename(self._folder / f"evicted-{os.urandom(4).hex()}"))


def _is_as_left(path: Path, file: UnpackedFile) -> bool:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return False
    return (status.st_size, status.st_mtime_ns) == (file.size, file.modified)


def _describe(wheel: Unpacked, name: str, boot: str | None) -> None:
    files = {
        path: UnpackedFile(hash=hash_, size=size, modified=(wheel.folder / path).stat().st_mtime_ns)
        for path, (hash_, size) in wheel.files.items()
    }
    manifest = storage.StoredFile(wheel.folder.parent / _MANIFEST, UnpackedWheel(), {}, megabytes=16, durable=False)
    manifest.write(UnpackedWheel(wheel=name, files=files, boot=boot))
