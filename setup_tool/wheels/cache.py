"""The download cache, which all environments share: finished wheels by hash, and partial ones."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename

from .._plumbing.files import move
from .._plumbing.system import default_cache_folder
from .._plumbing.threads import Stop
from ..lockfile.lock import Pin, same_version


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

    def clear(self, *, dry_run: bool) -> int:
        """Delete what we stored, except downloads that are under way. Returns the bytes freed."""
        freed = 0
        for path in self._wheels.glob("*.part"):
            with suppress(Timeout, FileNotFoundError), FileLock(path.with_suffix(".lock"), timeout=0):
                freed += path.stat().st_size
                if not dry_run:
                    path.unlink()
        for path in list(self._wheels.glob("*/*.whl")):
            freed += path.stat().st_size
            if not dry_run:
                shutil.rmtree(path.parent)
        return freed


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
