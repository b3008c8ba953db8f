"""Tells cheaply, for `watch`, when the driver or something that a survey reads has changed."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._plumbing.reads import Reads
from .._plumbing.stamps import stamp
from ..environment.locate import locate
from ..errors import SetupError, file_errors
from ..host.adapters import detect_graphics
from ..host.driver import Probe, detect
from ..options import Options
from .settings import Settings, resolve
from .survey import survey_unchecked

State = dict[str, dict[str, Any]]  # for each topic, a value for each thing that can change

_IDLE_PER_PROBE = 200  # asking the driver starts processes, so it gets half a percent of the time at most
_LONGEST_BETWEEN_PROBES = 60.0


class ChangeDetector:
    def __init__(self, options: Options) -> None:
        self.root = Path(os.devnull)
        self._options = options
        self._settings: Settings | None = None
        self._reads: Reads = {}
        self._hardware: dict[str, Any] = {}
        self._next_probe = 0.0
        self.survey()

    @property
    def lock_files(self) -> list[Path]:
        return [Path(path) for path, topic in self._reads.items() if topic == "locks"]

    def survey(self) -> None:
        """Learns which files to look at. After an update they can be others."""
        reads: Reads = {}
        try:
            with file_errors(), Probe() as probe:
                environment = locate(self._options)
                self.root = environment.root
                self._settings = resolve(self._options, environment)  # first, in case a lock cannot be read
                survey_unchecked(self._options, environment, probe, reads)
        except SetupError:  # the update that follows reports it
            self._reads |= reads
        else:
            self._reads = reads

    def read(self, *, probe: bool = False) -> State:
        """The state now. With `probe` the driver is asked, and not only when that is due."""
        if probe or time.monotonic() >= self._next_probe:
            self._ask_hardware()
        state: State = {"locks": {}, "profile": {}, "driver": self._hardware, "environment": {}}
        for path, topic in self._reads.items():
            if topic == "environment":
                state[topic][path] = _as_installers_left_it(path)
            elif topic in state:
                state[topic][path] = stamp(path)
        return state

    def _ask_hardware(self) -> None:
        if self._settings and self._settings.profile == "cpu":
            return
        start = time.monotonic()
        self._hardware = {"nvidia": detect(), "graphics": None}
        if self._settings and self._settings.needs_graphics:
            self._hardware["graphics"] = detect_graphics()
        self._next_probe = start + min(_LONGEST_BETWEEN_PROBES, (time.monotonic() - start) * _IDLE_PER_PROBE)


def _as_installers_left_it(path: str) -> object:
    """Leaves out what others change in passing: programs write bytecode, and other overlays link to the same files."""
    try:
        return frozenset(os.listdir(path)) - {"__pycache__"}
    except (OSError, ValueError):  # it is a file, or missing
        return stamp(path, with_change_time=False)


def as_an_update_saw_it(before: Mapping[str, Mapping[str, Any]], after: State) -> State:
    """What the update did itself is no news. But a lock or a driver that changed while it ran is."""
    locks = {path: before["locks"].get(path, now) for path, now in after["locks"].items()}
    return after | {"locks": locks, "driver": dict(before["driver"])}
