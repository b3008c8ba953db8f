"""Our side of the locks that programs take when they import the runtime (`imprint_runtime/process.py`)."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..target.imprint_runtime.decision import IN_USE

_LONGEST_WAIT = 3.0  # seconds; enough for a program to import the runtime and start a session


def withdraw(overlay: Path) -> bool:
    """Deletes an overlay's marker, after which no program takes it. False while a program has imported it."""
    marker = overlay / IN_USE
    if sys.platform == "win32":
        try:
            marker.unlink(missing_ok=True)
        except PermissionError:  # a program has it open
            return False
        return True
    with suppress(FileNotFoundError), marker.open("rb+") as file:
        try:
            _lock(file)
        except OSError:  # or the file system has no locks, and then no one can tell
            return False
        marker.unlink()  # under the lock: a program that was waiting for it then finds no marker, and looks again
    return True


@contextmanager
def held(overlay: str | None) -> Iterator[None]:
    """Keeps other runs from deleting the overlay, as a program that has imported it does."""
    with ExitStack() as stack:
        with suppress(OSError):
            if overlay:
                marker = stack.enter_context(Path(overlay, IN_USE).open("rb"))
                if sys.platform != "win32":
                    import fcntl

                    fcntl.flock(marker, fcntl.LOCK_SH)
        yield


@contextmanager
def then_waiting_for_readers(pointer: Path) -> Iterator[None]:
    """The block replaces `runtime.json`. Programs that went by the old one then get a moment to finish.

    They may be halfway through importing from site-packages. One that runs for longer is told to restart.
    """
    with ExitStack() as stack:
        old = None
        if sys.platform != "win32" and os.path.isfile(pointer):  # Windows cannot replace a file that is open
            with suppress(OSError):
                old = stack.enter_context(pointer.open("rb+"))
        yield
        deadline = time.monotonic() + _LONGEST_WAIT
        while old and _is_locked_by_another(old) and time.monotonic() < deadline:
            time.sleep(0.02)


def _is_locked_by_another(file: BinaryIO) -> bool:
    try:
        _lock(file)
    except OSError as error:  # some network file systems have no locks
        return isinstance(error, BlockingIOError)
    return False


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
