"""Cheap signs that the locks, the saved profile, the driver or the environment have changed."""

import os
import time
from contextlib import suppress
from pathlib import Path

from ..environment.locate import locate
from ..errors import SetupError, file_errors
from ..host.driver import Driver, detect
from ..lockfile.read import lock_path
from ..options import Options
from ..packages import RUNTIME
from ..settings import resolve

_IDLE_PER_PROBE = 200  # asking the driver starts processes, so it gets half a percent of the time at most
_LONGEST_BETWEEN_PROBES = 60.0


class Signs:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.root = Path(os.devnull)
        self.lock_files: list[Path] = []
        self._profile_file: list[Path] = []
        self._sites: list[str] = []
        self._driver: Driver | None = None
        self._next_probe = 0.0
        self._wants_gpu = True
        self._locate()

    def read(self, *, probe: bool = False, relocate: bool = False) -> dict[str, object]:
        if relocate:
            self._locate()
        if self._wants_gpu and (probe or time.monotonic() >= self._next_probe):
            start = time.monotonic()
            self._driver = detect()
            self._next_probe = start + min(_LONGEST_BETWEEN_PROBES, (time.monotonic() - start) * _IDLE_PER_PROBE)
        return {
            "locks": [_stamp(path) for path in self.lock_files],
            "profile": [_stamp(path) for path in self._profile_file],
            "driver": self._driver,
            "environment": [_installed(site) for site in self._sites],
        }

    def _locate(self) -> None:
        with suppress(SetupError), file_errors():  # the update that follows reports it
            environment = locate(self._options)
            self.root = environment.root
            self._sites = environment.python.own_sites if environment.exists else []
            settings = resolve(self._options, environment)
            self.lock_files = [lock_path(settings.locks, build) for build in RUNTIME]
            self._profile_file = [settings.saved.path]
            self._wants_gpu = settings.profile != "cpu"


def _stamp(path: str | Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _installed(site: str) -> object:
    """Which packages there are, and the runtime's own files."""
    folders = ["onnxruntime", "onnxruntime/capi"]
    folders += [f"nvidia/{name}/{kind}" for name in _names(f"{site}/nvidia") for kind in ("lib", "bin", "bin/x86_64")]
    files = [f"{site}/{folder}/{name}" for folder in folders for name in _names(f"{site}/{folder}") if "." in name]
    return hash(frozenset(name for name in _names(site) if name != "__pycache__")), {
        path: _stamp(path) for path in files
    }


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
