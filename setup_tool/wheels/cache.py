"""The download cache, which all environments share: wheels by hash, partial ones, and the runs' claims on it."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from filelock import FileLock
from packaging.utils import parse_wheel_filename

from .._plumbing.files import delete_listed, has_hash, is_link, make_folder, move, share_like
from .._plumbing.system import default_cache_folder
from .._plumbing.threads import Stop, run_all
from ..lockfile import Pin
from ..versions import same_version

if TYPE_CHECKING:
    from .index import Offer

W = TypeVar("W", Path, "Offer")

_CLAIMS = "claims-v1"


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
