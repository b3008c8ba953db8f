"""The cache that all environments share: wheels by hash, partial ones, and the unpacked files that overlays link to."""

import hashlib
import os
import re
import shutil
import stat
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import compress, filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from filelock import FileLock
from packaging.utils import parse_wheel_filename

from .._plumbing.files import (
    MARKER,
    delete_listed,
    draft_of,
    files_under,
    has_hash,
    is_link,
    listed_files,
    make_folder,
    move,
    remove_emptied,
    share_like,
)
from .._plumbing.system import boot_id, default_cache_folder, is_as_hashed
from .._plumbing.threads import Stop, run_all
from ..documents import storage
from ..documents.stored import UnpackedFile, UnpackedWheel
from ..errors import SetupError
from ..lockfile import Pin
from ..versions import same_version
from .unpack import Unpacked

if TYPE_CHECKING:
    from .index import Offer

W = TypeVar("W", Path, "Offer")

_CLAIMS = "claims-v1"
_MANIFEST = "wheel.json"
_ENTRY = re.compile("[0-9a-f]{64}|evicted-[0-9a-f]{8}")


class Cache:
    def __init__(self, folder: Path | None) -> None:
        self.folder = Path(os.path.abspath(folder or default_cache_folder()))
        self._wheels = self.folder / "wheels-v1"

    def wheels(self, pin: Pin, tags: Sequence[str]) -> list[Path]:
        """Those that were stored under the pin's hashes, and suit the tags. They may have been damaged since."""
        stored = [path for sha256 in sorted(pin.hashes) for path in (self._wheels / sha256).glob("*.whl")]
        return best_first(stored, pin, tags)

    def partial(self, pin: Pin, offer: "Offer") -> Path:
        key = f"{offer.name} {offer.link.sha256 or sorted(pin.hashes)}"
        return self._wheels / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.part"

    def exclusive(self, partial: Path) -> FileLock:
        """One download of a wheel at a time, across processes."""
        self._wheels.mkdir(parents=True, exist_ok=True)  # filelock would make it behind a link whose disk is missing
        return FileLock(partial.with_suffix(".lock"))

    def keep(self, partial: Path, sha256: str, filename: str) -> Path:
        path = self._wheels / sha256 / filename
        path.parent.mkdir(exist_ok=True)
        move(partial, path)
        return path

    def stored_files(self) -> list[str]:
        """Partial downloads, and the wheels that have the hash that their folder is named for."""
        found = [*self._wheels.glob(f"{'[0-9a-f]' * 32}.part"), *self._wheels.glob(f"{'[0-9a-f]' * 64}/*.whl")]
        return list(map(str, compress(found, run_all(_is_ours, found, 8))))

    def delete(self, files: list[str]) -> None:
        """No run may be using the cache."""
        for path in files:
            delete_listed(Path(path).parent, [path])


def _is_ours(path: Path) -> bool:
    if not os.path.isfile(path) or is_link(path):
        return False
    if path.suffix == ".whl":
        return not is_link(path.parent) and has_hash(path, f"sha256={path.parent.name}")
    with path.open("rb") as file:
        return b"PK\x03\x04".startswith(file.read(4))


def best_first(wheels: Iterable[W], pin: Pin, tags: Sequence[str]) -> list[W]:
    """Those whose names are of this pin and have one of the tags, in the order of the tags."""
    ranks = {}
    for wheel in wheels:
        with suppress(ValueError):  # it is no wheel, or none of its tags is there
            name, version, _, its_tags = parse_wheel_filename(wheel.name)
            if name == pin.name and same_version(str(version), pin.version):
                ranks[wheel] = min(tags.index(tag) for tag in map(str, its_tags) if tag in tags)
    return sorted(ranks, key=lambda wheel: ranks[wheel])


def sha256_of(path: Path, stop: Stop) -> "hashlib._Hash":
    stop.check()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256")


@contextmanager
def claimed(cache: Path) -> Iterator[None]:
    """Keeps `clean` from emptying the cache until the block ends."""
    path = cache / _CLAIMS / f"run-{os.urandom(8).hex()}.lock"
    claim = FileLock(path)
    try:
        with suppress(OSError), _gate(path.parent):  # a run can read from a cache that it may not write
            claim.acquire()
            share_like(path, path.parent.stat())
        yield
    finally:
        claim.release()
        with suppress(OSError):
            path.unlink()


@contextmanager
def alone(cache: Path, *, dry_run: bool) -> Iterator[bool]:
    """Yields whether no run uses the cache. Unless it is a dry run, none starts to before the block ends."""
    with nullcontext() if dry_run or not cache.is_dir() else _gate(cache / _CLAIMS):
        is_alone = True
        for path in (cache / _CLAIMS).glob(f"run-{'[0-9a-f]' * 16}.lock"):
            try:
                with FileLock(path, timeout=0):
                    pass
                if not dry_run:  # its run was killed
                    path.unlink(missing_ok=True)
            except OSError:  # filelock's Timeout is one; and another user's claim cannot be tried
                is_alone = False
        yield is_alone


@contextmanager
def _gate(claims: Path) -> Iterator[None]:
    """`clean` holds it throughout, and a run while it makes its claim."""
    make_folder(claims)
    with FileLock(claims / "gate.lock"):
        with suppress(OSError):
            share_like(claims / "gate.lock", claims.stat())
        yield


class UnpackedCache:
    def __init__(self, cache: Path) -> None:
        self._folder = cache / "unpacked-v1"

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = self._folder / f"scratch-{os.urandom(4).hex()}"
        folder.mkdir(parents=True)
        try:
            (folder / MARKER).touch()
            yield folder
        finally:
            _remove_scratch(folder)

    def find(self, pin: Pin, tags: Sequence[str]) -> str | None:
        """The hash of an entry for that pin, whose wheel suits the tags."""
        for sha256 in sorted(pin.hashes):
            if best_first([Path(_manifest(self._folder / sha256).wheel)], pin, tags):
                return sha256
        return None

    def get(self, sha256: str, *, by_hash: bool) -> Unpacked | None:
        """None if the entry is damaged. It is then evicted."""
        entry = self._folder / sha256
        manifest, folder = _manifest(entry), entry / "files"
        if not manifest.files:
            return None
        wheel = Unpacked(sha256, folder, {}, "overlays")
        is_fit = len(_files_of(entry, manifest.files)) == len(manifest.files)  # none is outside the entry
        doubtful = []
        for name, file in manifest.files.items():
            wheel.files[name] = file.hash, file.size
            try:
                status = (folder / name).stat()
                if is_fit and not _may_be_shared(status):
                    status = _replace_with_a_copy(folder / name)
                if by_hash or not is_as_hashed(status, file.size, file.modified, manifest.boot):
                    doubtful.append((folder / name, file.hash))
            except (OSError, ValueError):
                is_fit = False
        if not (is_fit and all(run_all(lambda file: has_hash(*file), doubtful, 8))):
            self._evict(entry, manifest.files)
            return None
        if doubtful:
            with suppress(SetupError):  # then they are hashed again next time
                _describe(wheel, manifest.wheel, manifest.boot if manifest.boot == boot_id() else None)
        return wheel

    def keep(self, wheel: Unpacked, name: str) -> Unpacked:
        """`wheel` is in the folder `files`, in a folder of its own in a scratch folder."""
        entry = self._folder / wheel.sha256
        for path in map(wheel.folder.joinpath, wheel.files):
            _set_usual_mode(path)
        _describe(wheel, name, boot_id())
        if os.path.exists(entry) and _is_trusted(entry.stat()) and not _manifest(entry).files:
            self._evict(entry, wheel.files)  # its manifest is unreadable, but this wheel has the same files
        try:
            os.rename(wheel.folder.parent, entry)
        except OSError:  # another run was first, or the entry is another user's
            return self.get(wheel.sha256, by_hash=False) or wheel
        return replace(wheel, folder=entry / "files", users="overlays")

    def clear(self, *, dry_run: bool, going: list[str]) -> int:
        """Delete the entries that no overlay links to, but for the files in `going`. Returns the bytes freed.

        No run may be using the cache.
        """
        released = Counter(os.stat(path).st_ino for path in going)
        freed = 0
        for entry in filterfalse(is_link, self._folder.glob("*")):
            if entry.name.startswith("scratch-") and os.path.isfile(entry / MARKER):
                freed += sum(os.lstat(path).st_size for path in files_under(entry))
                if not dry_run:
                    _remove_scratch(entry)
            elif _ENTRY.fullmatch(entry.name) and (names := _manifest(entry).files):
                files = _files_of(entry, names)
                found = list(map(os.lstat, filter(os.path.lexists, [*files, str(entry / _MANIFEST)])))
                if all(file.st_nlink - released[file.st_ino] == 1 for file in found):
                    freed += sum(file.st_size for file in found)
                    if not dry_run:
                        with suppress(OSError):  # on Windows, a program has loaded one
                            delete_listed(entry, files, [str(entry / _MANIFEST)])
        return freed

    def _evict(self, entry: Path, names: Iterable[str]) -> None:
        """Renamed first, so that no run finds half an entry."""
        with suppress(OSError):
            evicted = entry.rename(self._folder / f"evicted-{os.urandom(4).hex()}")
            if not is_link(evicted):
                delete_listed(evicted, _files_of(evicted, names), [str(evicted / _MANIFEST)])


def _files_of(entry: Path, names: Iterable[str]) -> list[str]:
    return listed_files(entry, [f"files/{name}" for name in names])


def _remove_scratch(folder: Path) -> None:
    with suppress(OSError):
        for each in folder.iterdir():
            shutil.rmtree(each, ignore_errors=True)
        remove_emptied(folder)


def _manifest(entry: Path) -> UnpackedWheel:
    """Empty if another user could have written it: the files' hashes are checked against nothing else."""
    with suppress(SetupError, OSError):
        if _is_trusted((entry / _MANIFEST).stat()):
            return storage.read(entry / _MANIFEST, UnpackedWheel, megabytes=16).document
    return UnpackedWheel()


def _is_trusted(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid in (0, os.geteuid())


def _may_be_shared(status: os.stat_result) -> bool:
    """Whether any environment may link to it: it is ours or root's, all may read it, and no one else may change it."""
    return sys.platform == "win32" or (_is_trusted(status) and status.st_mode & 0o466 == 0o444)


def _replace_with_a_copy(path: Path) -> os.stat_result:
    """The overlay that has changed its owner or mode keeps it alone. The copy has a new time, so it will be hashed."""
    draft = Path(shutil.copy(path, draft_of(path)))
    _set_usual_mode(draft)
    move(draft, path)
    return path.stat()


def _set_usual_mode(path: Path) -> None:
    with suppress(PermissionError):  # a file system without modes
        path.chmod(0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644)


def _describe(wheel: Unpacked, name: str, boot: str | None) -> None:
    files = {}
    for path, (hash_, size) in wheel.files.items():
        files[path] = UnpackedFile(hash=hash_, size=size, modified=(wheel.folder / path).stat().st_mtime_ns)
    manifest = storage.StoredFile(wheel.folder.parent / _MANIFEST, UnpackedWheel(), {}, megabytes=16, durable=False)
    manifest.write(UnpackedWheel(wheel=name, files=files, boot=boot))
