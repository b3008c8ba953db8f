"""What a program asks of the CPU, and how long that takes with other threads.

Models whose sessions take turns in a process are one workload, since one's spinning slows the next.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...messages import Event
from ...user_python.imprint_runtime import cores
from ...user_python.imprint_runtime.tuned.session_options import with_attributes
from ...user_python.imprint_runtime.tuned.setting import SPINNING, Setting
from ...user_python.imprint_runtime.tuned.thread_pool import COUNT
from ..record import Recording
from .bench import Bench, Measured
from .series import PLAIN_CPU

_SECONDS = 1.0  # of the program's work, that each setting replays
_LEAST_CALLS = 2  # of each model


@dataclass(frozen=True)
class Timed:
    """A workload with one setting. Times are in ms, for the program's average call."""

    setting: Setting
    ms: float
    processor_ms: float  # of all threads, with the call's pause
    ms_by_model: Sequence[float] = ()


def taking_turns(recordings: Sequence[Recording]) -> list[list[Recording]]:
    """The recordings in groups. Those that were never loaded at once stay apart: they may not fit in memory."""
    groups: list[list[Recording]] = []
    for recording in recordings:
        linked = [group for group in groups if any(_take_turns(recording, other) for other in group)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(other for group in linked for other in group), recording])
    return sorted(groups, key=lambda group: -sum(recording.total_seconds for recording in group))


def _take_turns(one: Recording, other: Recording) -> bool:
    def follows(later: Recording, earlier: Recording) -> bool:
        return any(earlier.tallies[0]["use"] in tally["follows"] for tally in later.tallies)

    return follows(one, other) or follows(other, one)


def most_at_once(recordings: Sequence[Recording]) -> tuple[int, int]:
    """The most calls that were under way at one instant, and the most processes that had one."""
    tallies = [tally for recording in recordings for tally in recording.tallies]
    coarsest = max(tally["tick_seconds"] for tally in tallies)
    seen = []
    for tally in tallies:
        step = round(coarsest / tally["tick_seconds"])
        seen += [(tick // step, tally["process"]) for tick in tally["ticks"] if tick % step == 0]
    calls, processes = (max(Counter(tick for tick, _ in each).values(), default=1) for each in (seen, set(seen)))
    return calls, processes


class Workload:
    def __init__(self, recordings: Sequence[Recording], bench: Bench) -> None:
        self.recordings, self._bench = recordings, bench
        self.callers, self._processes = most_at_once(recordings)
        self.calls = sum(recording.calls_in_this_way for recording in recordings)
        self.pause_ms = 1000 * sum(recording.seconds["pauses"] for recording in recordings) / self.calls
        self.failure = Measured(PLAIN_CPU)  # of the last measurement that gave no times

        seconds = sum(each.seconds[kind] for each in recordings for kind in ("first_calls", "later_calls", "pauses"))
        self.replayed = []  # of each model, its first calls. They are in proportion to the program's
        for recording in recordings:
            number = max(_LEAST_CALLS, math.ceil(recording.calls_in_this_way * _SECONDS / max(_SECONDS, seconds)))
            self.replayed.append(sorted(recording.timed, key=lambda call: (call.process, call.started))[:number])

    def candidates(self) -> list[list[Setting]]:
        """In rounds: each worker's share of the cores, and then half as many threads each time.

        A count is tried only for concurrency that a later session can see, or a program that runs alone would get it.
        """
        if any(self._processes > recording.holds_for["workers"] for recording in self.recordings):
            return [[PLAIN_CPU._replace(spinning=spinning) for spinning in SPINNING]]
        count, rounds = cores.threads_for(cores.usable() // self._processes), []
        while count > 1:
            rounds.append([PLAIN_CPU._replace(threads=count, spinning=spinning) for spinning in SPINNING])
            count //= 2
        rounds.append([PLAIN_CPU._replace(threads=1)])
        return rounds if self.callers == self._processes else rounds[:1]

    def measure(self, settings: Sequence[Setting]) -> list[Timed]:
        """Nothing, if it fails."""
        names = ", ".join(recording.short_name for recording in self.recordings)
        self._bench.progress(Event("step", f"Timing threads for {names}, with {self.callers} at a time"))
        steps = [(call, place) for place, calls in enumerate(self.replayed) for call in calls]
        steps.sort(key=lambda step: (step[0].process, step[0].started))
        request = {
            "settings": settings,
            "models": list(map(self._as_replayed, self.recordings)),
            "folder": str(self._bench.folder),
            "steps": [(place, call.file) for call, place in steps],
            "callers": self.callers,
            "seconds": _SECONDS,
        }
        reply = self._bench.ask_runtime("workload", self.recordings[0].model_file or "", request)
        if "times" not in reply:
            self.failure = Measured(PLAIN_CPU, **reply)
            return []
        timed = []
        for setting, times in zip(settings, reply["times"], strict=True):
            total = sum(ms * each.calls_in_this_way for ms, each in zip(times["ms"], self.recordings, strict=True))
            timed.append(Timed(setting, total / self.calls, times["processor_ms"], times["ms"]))
        return timed

    def _as_replayed(self, recording: Recording) -> dict[str, Any]:
        kept = max(tally["counts"]["sessions"] - tally["counts"]["replacements"] for tally in recording.tallies)
        return {
            "file": recording.model_file,
            # The program may have set its count in a variable of its own.
            "copy": with_attributes(recording.session_options, **{COUNT: recording.holds_for["own_threads"]}),
            "sessions": max(1, min(self.callers, kept * self._processes)),
            "pause": recording.pause_ms / 1000,
        }
