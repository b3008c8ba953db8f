"""The private folder of a recording. It holds the user's data, so it lasts only as long as its `tune`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from ..._plumbing.files import files_under, make_folder, size_of
from ..._plumbing.system import uninterrupted
from ...errors import file_errors

FOLDER = "recordings-v1"  # in the cache
_NAMES = "[0-9a-f]" * 16  # of recordings. Beside each lies a lock, which is held while its `tune` lives


@contextmanager
def recording_folder(cache: Path) -> Iterator[Path]:
    folder = (cache / FOLDER / os.urandom(8).hex()).absolute()
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        with file_errors(folder):
            make_folder(folder.parent)
            lock.acquire()
            folder.mkdir(mode=0o700)
        yield folder
    finally:
        uninterrupted(lambda: _delete(folder, lock))


def delete_abandoned(cache: Path, *, dry_run: bool = False) -> int:
    """Deletes the recordings that a kill has left. Returns their bytes."""
    freed = 0
    # Either can be left without the other: on Windows a lock's file goes when it is released.
    found = [*(cache / FOLDER).glob(_NAMES), *(cache / FOLDER).glob(f"{_NAMES}.lock")]
    for folder in {path.with_suffix("") for path in found}:
        with suppress(OSError), FileLock(folder.with_suffix(".lock"), timeout=0) as lock:  # its Timeout is an OSError
            freed += size_of(files_under(folder))
            if not dry_run:
                _delete(folder, lock)
    return freed


def _delete(folder: Path, lock: BaseFileLock) -> None:
    for _ in range(3):  # a worker that has outlived the command may still be writing
        shutil.rmtree(folder, ignore_errors=True)
    lock.release(force=True)
    with suppress(OSError):
        if not folder.exists():
            os.unlink(lock.lock_file)
