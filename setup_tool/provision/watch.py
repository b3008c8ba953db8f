"""`watch`: runs the flow at the start, and again whenever something that it rests on has changed."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import msgspec

from ..environment import processes
from ..environment.locate import locate
from ..errors import SetupError, file_errors
from ..host.driver import Probe
from ..messages import Document, Event, Progress, now
from ..options import Options
from .result import Result
from .signs import Signs
from .survey import Survey

_SETTLE = 1.0  # seconds without a change, before a lock or an environment counts as finished
_LONGEST_PAUSE = 3600.0
_UNDONE_LIMIT, _UNDONE_WINDOW = 3, 3600.0  # this many repairs within this many seconds is a tug of war


class WatchEvent(Document, frozen=True, omit_defaults=True):
    time: str
    event: str
    message: str
    result: dict[str, Any] | None = None
    error: dict[str, str] | None = None


class Watcher:
    def __init__(
        self,
        options: Options,
        interval: float,
        update: Callable[[Options, Progress], Result],
        log: Callable[[WatchEvent], None],
    ) -> None:
        self._options, self._interval, self._update, self._log = options, interval, update, log
        self._signs = Signs(options)
        self._failures = 0
        self._repairs: deque[float] = deque(maxlen=16)

    def run(self) -> NoReturn:
        self._say("started", f"Watching, every {self._interval:g} s (pid {os.getpid()})")
        changes: list[str] = []
        while True:
            self._wait_for_quiet()
            before = self._signs.read(probe=True)
            retry, hold = self._attempt(changes)
            # What we did ourselves is no news, but a lock or a driver that changed meanwhile is.
            seen = self._signs.read(relocate=True) | {name: before[name] for name in ("locks", "driver")}
            changes = self._wait_for_change(seen, retry, hold)

    def _attempt(self, changes: list[str]) -> tuple[float | None, float]:
        """Returns in how many seconds to try again unasked, and for how many to ignore the environment."""
        culprit = self._culprit() if changes == ["environment"] else ""
        try:
            result = self._update(self._options, self._step)
        except SetupError as error:
            pause = self._back_off()
            details = {"code": error.code, "message": error.message, "fix": error.fix}
            self._say("failed", f"{error} Trying again in {pause:g} s, or after a change.", error=details)
            return pause, 0
        self._options = msgspec.structs.replace(self._options, retry_gpu=False)
        words = [f"ONNX Runtime {result.onnxruntime} runs on {result.device}.", result.reason.message, *result.warnings]
        self._say("updated" if result.changed else "unchanged", " ".join(words), result=result.to_dict())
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

    def _back_off(self) -> float:
        self._failures += 1
        return self._pause(self._failures)

    def _pause(self, times: int) -> float:
        return float(min(_LONGEST_PAUSE, max(1, self._interval) * 2 ** min(times, 20)))

    def _wait_for_change(self, seen: dict[str, object], retry: float | None, hold: float) -> list[str]:
        start = time.monotonic()
        while retry is None or time.monotonic() - start < retry:
            time.sleep(self._interval)
            changes = [name for name, sign in self._signs.read().items() if seen.get(name) != sign]
            if changes and (changes != ["environment"] or time.monotonic() - start >= hold):
                self._say("changed", f"Changed: {', '.join(changes)}")
                return changes
        return []

    def _wait_for_quiet(self) -> None:
        """Half a lock can be a valid lock, and half an install looks like damage."""
        announced: list[str] = []
        while True:
            signs = self._signs.read()
            time.sleep(max(_SETTLE, self._interval) if announced else _SETTLE)
            busy = processes.writing(self._signs.lock_files) + processes.installing_into(self._signs.root)
            if not busy and signs == self._signs.read():
                return
            if busy and busy != announced:
                self._say("waiting", f"Waiting for {', '.join(busy)} to finish")
                announced = busy

    def _culprit(self) -> str:
        with suppress(SetupError), file_errors():
            survey = Survey(self._options, locate(self._options), Probe())
            others = [
                each
                for each in survey.inventory.all
                if not each.ours and each in survey.inventory.builds + survey.inventory.nvidia
            ]
            if others:
                advice = (
                    survey.planner.cpu_build_returns()
                    if others[0].name == "onnxruntime"
                    else "Make it use the same locks."
                )
                return f"{others[0].installer or 'Another tool'} installed {others[0]}. {advice}"
        return "Its files keep being changed or removed."

    def _step(self, event: Event) -> None:
        if event.kind == "step":
            self._say("step", event.message)

    def _say(self, event: str, message: str, **details: Any) -> None:
        self._log(WatchEvent(now(), event, message, **details))
