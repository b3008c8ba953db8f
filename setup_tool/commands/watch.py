"""`watch`: runs `update` at the start, and again whenever something that it rests on has changed.

While idle it holds no file lock and no GPU memory, so it blocks no other run and no program.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from .._plumbing.reads import Reads
from .._plumbing.system import stamp
from .._plumbing.words import sentences
from ..documents.runs import Result, WatchEvent
from ..environment import processes
from ..environment.access import prepared
from ..environment.contents import manager_of
from ..environment.inventory import Inventory
from ..environment.locate import locate_for_run, locate_unchecked
from ..errors import SetupError, file_errors
from ..host.driver import detect, detect_graphics
from ..install.choose.plan_in_place import why_the_cpu_build_returns
from ..install.set_up import set_up
from ..messages import Event, Reason, now
from ..options import Options
from ..packages import CPU_RUNTIME
from ..state.settings import Settings, resolve
from ..state.survey import survey, survey_unchecked
from ..user_python.imprint_runtime.record.unasked import folder_for, hurry

_SETTLE = 1.0  # seconds without a change, before a lock or an environment counts as finished
_LONGEST_PAUSE = 3600.0
_UNDONE_LIMIT, _UNDONE_WINDOW = 3, 3600.0  # this many repairs within this many seconds is a tug of war
_IDLE_PER_PROBE = 200  # asking the driver starts processes, so it gets half a percent of the time at most
_LONGEST_BETWEEN_PROBES = 60.0

State = dict[str, dict[str, Any]]  # for each topic, a value for each thing that can change


class Watcher:
    def __init__(self, options: Options, interval: float, log: Callable[[WatchEvent], None]) -> None:
        self._options, self._interval, self._log = options, interval, log
        self._detector = ChangeDetector(options)
        self._has_seen_environment = False
        self._failures = 0  # in a row
        self._repairs: list[float] = []  # when each was made

    def run(self) -> NoReturn:
        self._say("started", f"Watching, every {self._interval:g} s (pid {os.getpid()})")
        was_undone = False
        while True:
            self._wait_for_quiet()
            before = self._detector.read(probe=True)
            if self._is_anothers_to_make():
                self._say("waiting", f"Waiting for {self._detector.root} to be made. `imprint-setup` would make it.")
                was_undone = self._wait_for_change(before)
                continue
            culprit = self._culprit() if was_undone else None
            outcome = self._update()
            seen = self._detector.after_an_update(before)  # first: whoever acts on the log must not be taken for us
            was_undone = self._wait_for_change(seen, *self._report(outcome, culprit))

    def _is_anothers_to_make(self) -> bool:
        """Whoever deletes an environment is about to make it again, with the Python that the project needs."""
        try:
            environment = locate_unchecked(self._options)
        except SetupError:  # the update reports it
            return False
        if environment.exists:
            self._has_seen_environment = True
            return False
        return self._has_seen_environment or manager_of(environment, Inventory(environment)) is not None

    def _update(self) -> Result | SetupError:
        try:
            with prepared(self._options, self._step) as environment:
                result = set_up(self._options, environment, self._step)
        except SetupError as error:
            return error
        self._has_seen_environment = True
        self._options = replace(self._options, retry_gpu=False)
        return result

    def _report(self, outcome: Result | SetupError, culprit: str | None) -> tuple[float, float]:
        """Returns in how many seconds to try again unasked, and for how many to ignore the environment."""
        self._failures += 1
        retry = self._pause(self._failures)
        if isinstance(outcome, SetupError):
            self._say("failed", f"{outcome} Trying again in {retry:g} s, or after a change.", error=Reason.of(outcome))
            return retry, 0
        runs = f"ONNX Runtime {outcome.onnxruntime} runs on {outcome.device}."
        message = sentences(runs, outcome.reason.message, *outcome.warnings)
        self._say("updated" if outcome.changed else "unchanged", message, result=outcome)
        if outcome.reason.code == "smoke_inconclusive":
            return retry, 0
        self._failures, hold = 0, 0.0
        if outcome.changed and culprit:
            self._repairs.append(time.monotonic())
            times = sum(time.monotonic() - then < _UNDONE_WINDOW for then in self._repairs)
            if times >= _UNDONE_LIMIT:
                hold = self._pause(times)
                message = f"Something has undone the runtime {times} times, so the next repair waits {hold:g} s."
                self._say("backing_off", f"{message} {culprit}")
        return math.inf, hold

    def _pause(self, times: int) -> float:
        return float(min(_LONGEST_PAUSE, max(1, self._interval) * 2 ** min(times, 20)))

    def _wait_for_change(self, seen: State, retry: float = math.inf, hold: float = 0) -> bool:
        """Returns whether it was the environment alone that changed, as when another installer undoes our work."""
        start = time.monotonic()
        while time.monotonic() - start < retry:
            time.sleep(self._interval)
            if self._detector.recording and hurry(self._detector.recording):
                self._say(
                    "tuning",
                    "A running program has a model to tune. Once the machine is quiet, it is tuned for the next start.",
                )
            changes = [topic for topic, state in self._detector.read().items() if seen[topic] != state]
            if changes and (changes != ["environment"] or time.monotonic() - start >= hold):
                self._say("changed", f"Changed: {', '.join(changes)}")
                return changes == ["environment"]
        return False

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
            contents = survey(replace(self._options, profile="cpu"), locate_for_run(self._options)).contents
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
        self.recording: str | None = None  # the folder in which programs record unasked
        self._options = options
        self._settings: Settings | None = None
        self._reads: Reads = {}
        self._hardware: dict[str, Any] = {}
        self._next_probe = 0.0
        self._survey()

    @property
    def lock_files(self) -> list[Path]:
        return [Path(path) for path, topic in self._reads.items() if topic == "locks"]

    def after_an_update(self, before: State) -> State:
        """What the update did itself is no news. But a lock or a driver that changed while it ran is."""
        self._survey()
        state = self.read()
        state["locks"] = {path: before["locks"].get(path, now) for path, now in state["locks"].items()}
        return state | {"driver": before["driver"]}

    def _survey(self) -> None:
        """Learns which files to look at. After an update they can be others."""
        reads: Reads = {}
        try:
            with file_errors():
                environment = locate_for_run(self._options)
                self.root = environment.root
                self._settings = resolve(self._options, environment)  # first, in case a lock cannot be read
                tuner = self._settings.remembered.document.tuner
                self.recording = folder_for(str(environment.home), tuner.cache) if tuner else None
                survey_unchecked(self._options, environment, reads)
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
