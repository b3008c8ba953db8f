"""Has a program record the sessions that lack an entry, for the one tuner that its environment's programs share.

The first to need it makes the recording's folder, and starts the tuner, which inherits that folder's lock. So a folder
whose lock is free was abandoned. Each program that records holds `OPEN`, and the tuner waits until none does.
"""

from __future__ import annotations

import _thread
import os
import sys
import time
from typing import Any

from .. import folders, records
from ..decision import Decision
from ..interruptions import ignoring
from ..sessions import Policy, Request
from ..tuned import store

if sys.platform != "win32":
    import fcntl

FOLDER = "recordings-v1"  # in the cache
OPEN = "open"  # a file with a random token, which the tuner empties once it takes no more calls
DUE = "due"  # a file with which `watch` says not to wait for the programs' end
_TO_MAKE_THE_FOLDER = 0.02  # seconds

_tuners: list[Any] = []  # on Windows. Python warns of a running child that nothing refers to


def folder_for(home: str, cache: str) -> str:
    return os.path.join(cache, FOLDER, records.name_of(home))


def delete(folder: str) -> None:
    """Its programs stop recording, and its tuner ends. Windows cannot delete a file that they hold."""
    import shutil

    with ignoring(OSError):
        os.truncate(os.path.join(folder, OPEN), 0)
    shutil.rmtree(folder, ignore_errors=True)


def is_being_recorded(folder: str) -> bool:
    path = os.path.join(folder, OPEN)
    try:
        if sys.platform == "win32":  # where a file cannot be renamed while it is open
            os.rename(path, path)
        else:
            with open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def hurry(folder: str) -> bool:
    """Returns whether there is a recording of a running program that had not been hurried yet."""
    with ignoring(OSError):
        if is_being_recorded(folder):
            open(os.path.join(folder, DUE), "x").close()
            return True
    return False


def _claim(folder: str) -> int:
    """Takes the folder's lock, or raises OSError. Then deletes what a kill has left."""
    path = f"{folder}.lock"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if sys.platform == "win32":  # where a file cannot be deleted while it is open
        with ignoring(FileNotFoundError):
            os.unlink(path)
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    else:
        with open(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock = os.dup(file.fileno())
    if os.path.isdir(folder):
        delete(folder)
    return lock


class RecordUnasked(Policy):
    """Whatever goes wrong here, the program does not notice."""

    def __init__(self, onnxruntime: Any, decision: Decision, tuner: dict[str, Any]) -> None:
        super().__init__(onnxruntime, decision)
        self._tuner, self._has_tried = tuner, False
        self._locks: dict[int, Any] = {}  # by process, since a fork can copy a lock that another thread holds
        self._cache = os.path.abspath(os.environ.get("IMPRINT_CACHE_DIR") or records.as_text(tuner.get("cache")))
        self._folder = folder_for(records.HOME, self._cache)
        self._recorder: Policy | None = None
        for name in folders.entries(os.path.dirname(self._folder)):  # an application may have been uninstalled since
            if len(name) == len(os.path.basename(self._folder)) and not name.strip("0123456789abcdef"):
                with ignoring(OSError):
                    os.close(_claim(os.path.join(self._cache, FOLDER, name)))

    def after(self, request: Request, session: Any) -> None:
        if not request.is_worth_recording or store.why_switched_off(self._decision.provider):
            return
        with ignoring(Exception), self._locks.setdefault(os.getpid(), _thread.RLock()):
            if not self._has_tried:
                self._has_tried = True
                self._recorder = self._join()
        if self._recorder:
            self._recorder.after(request, session)

    def _join(self) -> Policy | None:
        try:
            lock = _claim(self._folder)
        except OSError:  # another program has come first
            if not os.path.isfile(os.path.join(self._folder, OPEN)):
                time.sleep(_TO_MAKE_THE_FOLDER)
            token = self._hold()
        else:
            try:
                os.mkdir(self._folder, 0o700)
                draft = os.path.join(self._folder, "draft")
                with open(draft, "xb") as file:
                    file.write(os.urandom(8))
                os.rename(draft, os.path.join(self._folder, OPEN))
                token = self._hold()
                self._start_the_tuner(lock)
            finally:
                os.close(lock)
        if not token:
            return None
        from .recorder import FrugalRecord

        return FrugalRecord(self._onnxruntime, self._decision, os.path.join(self._folder, OPEN), token)

    def _hold(self) -> bytes:
        """Until this process and its forked children have ended. Returns the token."""
        descriptor = os.open(os.path.join(self._folder, OPEN), os.O_RDONLY | getattr(os, "O_BINARY", 0))
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return os.read(descriptor, 8)

    def _start_the_tuner(self, lock: int) -> None:
        """It has none of the program's streams, and is no child for which the program could wait."""
        import subprocess

        data_folder = os.path.abspath(records.data_folder(records.HOME))
        command = [*self._tuner["command"], self._cache, records.HOME, data_folder]
        os.stat(command[0])  # the tool may have been uninstalled
        apart: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": lock, "stderr": subprocess.DEVNULL}
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.IDLE_PRIORITY_CLASS
            _tuners.append(subprocess.Popen(command, cwd=self._cache, creationflags=flags, **apart))
        else:
            in_the_background = ["/bin/sh", "-c", '"$@" &', "sh", *command]
            subprocess.run(in_the_background, cwd=self._cache, start_new_session=True, **apart)
