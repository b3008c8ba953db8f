"""Tells cheaply, for `watch`, when the locks, the saved profile, the driver or the environment have changed."""

import os
import time
from contextlib import suppress
from pathlib import Path

from .._plumbing.system import stamp
from ..environment import overlays
from ..environment.locate import config_stamp, locate
from ..errors import SetupError, file_errors
from ..host.adapters import detect_graphics
from ..host.driver import detect
from ..lockfile.lock import BUILD_OF_LOCK
from ..lockfile.read import lock_path
from ..options import Options
from ..providers import needs_graphics
from .settings import Settings, resolve

_IDLE_PER_PROBE = 200  # asking the driver starts processes, so it gets half a percent of the time at most
_LONGEST_BETWEEN_PROBES = 60.0


class ChangeDetector:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.root = self._home = Path(os.devnull)
        self._settings: Settings | None = None
        self._sites: list[str] = []
        self._hardware: object = None
        self._next_probe = 0.0
        self._locate()

    @property
    def lock_files(self) -> list[Path]:
        return [lock_path(self._settings.named_locks, name) for name in BUILD_OF_LOCK] if self._settings else []

    def read(self, *, probe: bool = False, relocate: bool = False) -> dict[str, object]:
        """A value for each thing that can change, to compare with an earlier one."""
        if relocate:
            self._locate()
        settings = self._settings
        wants_gpu = not settings or settings.profile != "cpu"
        if wants_gpu and (probe or time.monotonic() >= self._next_probe):
            start = time.monotonic()
            self._hardware = detect(), detect_graphics() if settings and needs_graphics(settings.fallback) else None
            self._next_probe = start + min(_LONGEST_BETWEEN_PROBES, (time.monotonic() - start) * _IDLE_PER_PROBE)
        folders = [*self._sites, *map(str, sorted((self._home / overlays.FOLDER).glob("*")))]
        return {
            "locks": [stamp(path) for path in self.lock_files],
            "profile": stamp(settings.saved.path) if settings else None,
            "driver": self._hardware,
            "environment": [config_stamp(self.root), *map(_installed, folders)],
        }

    def _locate(self) -> None:
        with suppress(SetupError), file_errors():  # the update that follows reports it
            environment = locate(self._options)
            self.root, self._home = environment.root, environment.home
            self._sites = environment.python.own_sites if environment.exists else []
            self._settings = resolve(self._options, environment)


def _installed(site: str) -> object:
    """Which packages there are, and the state of the runtime's own files."""
    folders = ["onnxruntime", "onnxruntime/capi", "imprint_runtime"]
    folders += [f"nvidia/{name}/{kind}" for name in _names(f"{site}/nvidia") for kind in ("lib", "bin", "bin/x86_64")]
    files = [f"{site}/{folder}/{name}" for folder in folders for name in _names(f"{site}/{folder}") if "." in name]
    packages = frozenset(name for name in _names(site) if name != "__pycache__")
    return hash(packages), {path: _state_of(path) for path in files}


def _state_of(path: str) -> tuple[int, ...] | None:
    """Not the whole stamp, which also changes when another overlay links to the file."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_mode, status.st_uid
    return None


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
