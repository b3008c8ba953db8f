"""Keeps `clean` out of the cache while runs use it. Any number of runs can, so each has a file lock of its own."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .._plumbing.files import make_folder, share_like

_FOLDER = "claims-v1"
_GATE = "gate.lock"  # `clean` holds it throughout, and a run while it makes its claim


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
