"""The download cache, which all environments share: finished wheels by hash, and partial ones."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename

from .._plumbing.files import delete_listed, is_link, make_folder, move, share_like
from .._plumbing.system import default_cache_folder
from .._plumbing.threads import Stop, run_all
from ..lockfile import Pin
from ..versions import same_version

_FOLDER = "claims-v1"
_GATE = "gate.lock"  # `clean` holds it throughout, and a run while it makes its claim


class Cache:
    def __init__(self, folder: Path | None) -> None:
        self.folder = Path(os.path.abspath(folder or default_cache_folder()))
        self._wheels = self.folder / "wheels-v1"

    def wheels(self, hashes: frozenset[str]) -> list[Path]:
        """The wheels that were stored under these hashes. They may have been damaged since."""
        return [path for sha256 in sorted(hashes) for path in (self._wheels / sha256).glob("*.whl")]

    def partial(self, key: str) -> Path:
        return self._wheels / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.part"

    def keep(self, partial: Path, sha256: str, filename: str) -> Path:
        path = self._wheels / sha256 / filename
        path.parent.mkdir(exist_ok=True)
        move(partial, path)
        return path

    @contextmanager
    def exclusive(self, partial: Path, stop: Stop) -> Iterator[None]:
        """One download of a wheel at a time, across processes."""
        self._wheels.mkdir(parents=True, exist_ok=True)
        lock = FileLock(partial.with_suffix(".lock"))
        while not lock.is_locked:
            stop.check()
            with suppress(Timeout):
                lock.acquire(timeout=0.2)
        try:
            yield
        finally:
            lock.release()

    def stored_files(self) -> list[str]:
        """Partial downloads, and the wheels that have the hash that their folder is named for."""
        files = list(filter(_is_the_start_of_a_wheel, self._wheels.glob(f"{'[0-9a-f]' * 32}.part")))
        wheels = list(self._wheels.glob(f"{'[0-9a-f]' * 64}/*.whl"))
        stop = Stop()
        for path, is_ours in zip(wheels, run_all(lambda each: _is_as_stored(each, stop), wheels, 8, stop), strict=True):
            if is_ours:
                files.append(path)
        return [str(path) for path in files if path.is_file() and not path.is_symlink()]

    def delete(self, files: list[str]) -> None:
        for path in map(Path, files):
            if path.suffix == ".whl":
                delete_listed(path.parent, [str(path)])
            else:
                with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):  # a download is under way
                    path.unlink(missing_ok=True)


def _is_the_start_of_a_wheel(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"PK\x03\x04".startswith(file.read(4))


def _is_as_stored(wheel: Path, stop: Stop) -> bool:
    try:
        return wheel.is_file() and not is_link(wheel.parent) and sha256_of(wheel, stop).hexdigest() == wheel.parent.name
    except OSError:
        return False


def tags_of(filename: str, pin: Pin) -> frozenset[Tag]:
    """None, unless this is a wheel of that pin."""
    with suppress(ValueError):
        name, version, _, tags = parse_wheel_filename(filename)
        if name == pin.name and same_version(str(version), pin.version):
            return tags
    return frozenset()


def sha256_of(path: Path, stop: Stop) -> "hashlib._Hash":
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            stop.check()
            digest.update(block)
    return digest


@contextmanager
def claimed(cache: Path) -> Iterator[None]:
    folder = cache / _FOLDER
    path = folder / f"run-{os.urandom(8).hex()}.lock"
    claim = FileLock(path)
    try:
        with suppress(OSError), _gate(folder):  # a run can read from a cache that it may not write
            claim.acquire()
            share_like(path, folder.stat())
        yield
    finally:
        claim.release()
        with suppress(OSError):
            path.unlink()


@contextmanager
def alone(cache: Path, *, dry_run: bool) -> Iterator[bool]:
    """Yields whether no run uses the cache. Unless it is a dry run, none starts to before the block ends."""
    folder = cache / _FOLDER
    with ExitStack() as stack:
        if cache.is_dir() and not dry_run:
            stack.enter_context(_gate(folder))
        is_alone = True
        for path in folder.glob(f"run-{'[0-9a-f]' * 16}.lock"):
            if _is_held(path):
                is_alone = False
            elif not dry_run:  # its run was killed
                path.unlink(missing_ok=True)
        yield is_alone


@contextmanager
def _gate(folder: Path) -> Iterator[None]:
    make_folder(folder)
    with FileLock(folder / _GATE):
        with suppress(OSError):
            share_like(folder / _GATE, folder.stat())
        yield


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except OSError:  # filelock's Timeout is one; and another user's claim cannot be tried
        return True
