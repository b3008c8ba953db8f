"""`watch`: runs `update` at the start, and again whenever something that it rests on has changed."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from .._plumbing.reads import Reads
from .._plumbing.system import stamp
from ..documents.runs import Result, WatchEvent
from ..environment import processes
from ..environment.access import prepared
from ..environment.contents import manager_of
from ..environment.inventory import Inventory
from ..environment.locate import Environment, locate, locate_unchecked
from ..errors import SetupError, file_errors
from ..host.adapters import detect_graphics
from ..host.driver import Probe, detect
from ..install.choose.plan_in_place import why_the_cpu_build_returns
from ..install.set_up import set_up
from ..messages import Event, Reason, now
from ..options import Options
from ..packages import CPU_RUNTIME
from ..state.settings import Settings, resolve
from ..state.survey import survey, survey_unchecked

_SETTLE = 1.0  # seconds without a change, before a lock or an environment counts as finished
_LONGEST_PAUSE = 3600.0
_UNDONE_LIMIT, _UNDONE_WINDOW = 3, 3600.0  # this many repairs within this many seconds is a tug of war
State = dict[str, dict[str, Any]]  # for each topic, a value for each thing that can change

_IDLE_PER_PROBE = 200  # asking the driver starts processes, so it gets half a percent of the time at most
_LONGEST_BETWEEN_PROBES = 60.0


class Watcher:
    def __init__(
        self,
        options: Options,
        interval: float,
        log: Callable[[WatchEvent], None],
    ) -> None:
        self._options, self._interval, self._log = options, interval, log
        self._detector = ChangeDetector(options)
        self._after_update: State = {}
        self._has_seen_environment = False
        self._failures = 0
        self._repairs: deque[float] = deque(maxlen=16)

    def run(self) -> NoReturn:
        self._say("started", f"Watching, every {self._interval:g} s (pid {os.getpid()})")
        changes: list[str] = []
        while True:
            self._wait_for_quiet()
            before = self._detector.read(probe=True)
            retry, hold = self._attempt(changes)
            changes = self._wait_for_change(as_an_update_saw_it(before, self._after_update), retry, hold)

    def _attempt(self, changes: list[str]) -> tuple[float | None, float]:
        """Returns in how many seconds to try again unasked, and for how many to ignore the environment."""
        culprit = self._culprit() if changes == ["environment"] else ""
        try:
            result = self._update()
        except SetupError as error:
            pause = self._back_off()
            details = Reason(error.code, error.message, error.fix)
            self._say("failed", f"{error} Trying again in {pause:g} s, or after a change.", error=details)
            return pause, 0
        if result is None:
            self._say("waiting", f"Waiting for {self._detector.root} to be made. `imprint-setup` would make it.")
            return None, 0
        self._options = replace(self._options, retry_gpu=False)
        words = [f"ONNX Runtime {result.onnxruntime} runs on {result.device}.", result.reason.message, *result.warnings]
        self._say("updated" if result.changed else "unchanged", " ".join(words), result=result)
        if result.reason.code == "smoke_inconclusive":
            return self._back_off(), 0
        self._failures = 0
        if result.changed and changes == ["environment"]:
            self._repairs.append(time.monotonic())
            recent = sum(time.monotonic() - then < _UNDONE_WINDOW for then in self._repairs)
            if recent >= _UNDONE_LIMIT:
                hold = self._pause(recent)
                self._say(
                    "backing_off",
                    f"Something has undone the runtime {recent} times, so the next repair waits {hold:g} s. " + culprit,
                )
                return None, hold
        return None, 0

    def _update(self) -> Result | None:
        """None if there is no environment, and it is not for us to make one."""
        before = self._detector.read()
        try:
            if self._is_anothers_to_make(locate_unchecked(self._options)):
                self._after_update = before  # it may appear at this very moment
                return None
            with prepared(self._options, self._step) as (environment, probe):
                self._has_seen_environment |= environment.exists
                result = set_up(self._options, environment, probe, self._step)
                self._has_seen_environment = True
        except SetupError:
            self._look_again()
            raise
        self._look_again()  # before it is logged: whoever acts on the log must not be taken for us
        return result

    def _look_again(self) -> None:
        self._detector.survey()
        self._after_update = self._detector.read()

    def _is_anothers_to_make(self, environment: Environment) -> bool:
        """Whoever deletes an environment is about to make it again, with the Python that the project needs."""
        if environment.exists:
            return False
        return self._has_seen_environment or manager_of(environment, Inventory(environment)) is not None

    def _back_off(self) -> float:
        self._failures += 1
        return self._pause(self._failures)

    def _pause(self, times: int) -> float:
        return float(min(_LONGEST_PAUSE, max(1, self._interval) * 2 ** min(times, 20)))

    def _wait_for_change(self, seen: State, retry: float | None, hold: float) -> list[str]:
        start = time.monotonic()
        while retry is None or time.monotonic() - start < retry:
            time.sleep(self._interval)
            changes = [name for name, state in self._detector.read().items() if seen.get(name) != state]
            if changes and (changes != ["environment"] or time.monotonic() - start >= hold):
                self._say("changed", f"Changed: {', '.join(changes)}")
                return changes
        return []

    def _wait_for_quiet(self) -> None:
        """Half a lock can be a valid lock, and half an install looks like damage."""
        announced: list[str] = []
        while True:
            state = self._detector.read()
            time.sleep(max(_SETTLE, self._interval) if announced else _SETTLE)
            busy = processes.writing(self._detector.lock_files) + processes.installing_into(self._detector.root)
            if not busy and state == self._detector.read():
                return
            if busy and busy != announced:
                self._say("waiting", f"Waiting for {', '.join(busy)} to finish")
                announced = busy

    def _culprit(self) -> str:
        with suppress(SetupError), file_errors():
            contents = survey(replace(self._options, profile="cpu"), locate(self._options), Probe()).contents
            for package in (*contents.inventory.builds, *contents.inventory.nvidia):
                if not package.ours:
                    advice = why_the_cpu_build_returns(contents) if package.name == CPU_RUNTIME else ""
                    return f"{package.installed_by} installed {package}. {advice}".strip()
        return "Its files keep being changed or removed."

    def _step(self, event: Event) -> None:
        if event.kind == "step":
            self._say("step", event.message)

    def _say(self, event: str, message: str, **details: Any) -> None:
        self._log(WatchEvent(time=now(), event=event, message=message, **details))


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
