"""What a program asks of the CPU, and how long that takes with other threads.

A replay has calls of each size, with the program's pauses. As many run at once as were seen to overlap, in threads or
in processes; and one at a time too, if the program was often that quiet. Each counts as it did in the run.
Models whose sessions take turns in a process are one workload, and get one setting: one's spinning slows the next.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from ..._plumbing.words import count
from ...messages import Event
from ...user_python.imprint_runtime import cores
from ...user_python.imprint_runtime.record.tallies import size_class
from ...user_python.imprint_runtime.tuned.session_options import with_attributes
from ...user_python.imprint_runtime.tuned.setting import SPINNING, Setting
from ...user_python.imprint_runtime.tuned.thread_pool import COUNT
from ..record import KeptCall, Recording
from .bench import Bench, Measured
from .series import PLAIN_CPU

_SECONDS = 1.0  # of the program's work, that each setting replays
_HARDLY_EVER, _OFTEN = 0.05, 0.3  # shares of the calls' time


class Step(NamedTuple):
    model: int  # its place in the workload
    call: KeptCall
    weight: float  # the share of that model's calls for which it stands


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
        joined = []
        for group in list(groups):
            if any(_follows(recording, other) or _follows(other, recording) for other in group):
                groups.remove(group)
                joined += group
        groups.append([*joined, recording])
    return sorted(groups, key=lambda group: -sum(recording.total_seconds for recording in group))


def _follows(later: Recording, earlier: Recording) -> bool:
    return any(earlier.tallies[0]["use"] in tally["follows"] for tally in later.tallies)


def overlaps(recordings: Sequence[Recording]) -> tuple[list[int], int]:
    """For each instant that was sampled, the calls under way. And the most processes that had one at once."""
    tallies = [tally for recording in recordings for tally in recording.tallies]
    coarsest = max(tally["tick_seconds"] for tally in tallies)
    at_tick: dict[int, list[int]] = defaultdict(list)  # the process of each call
    for tally in tallies:
        step = round(coarsest / tally["tick_seconds"])
        for tick in tally["ticks"]:
            if tick % step == 0:
                at_tick[tick // step].append(tally["process"])
    instants = list(at_tick.values()) or [[0]]  # short calls can all fall between two
    return list(map(len, instants)), max(len(set(processes)) for processes in instants)


def _steps_of(recording: Recording, place: int, share: float) -> list[Step]:
    """This share of its calls, and one at least of each size. The first calls alone could be a warm-up."""
    kept: dict[int, list[KeptCall]] = {}
    for call in recording.kept:
        kept.setdefault(size_class(call.sizes), []).append(call)
    made: Counter[int] = Counter()
    for tally in recording.tallies:
        for size, calls in tally["calls_by_size"].items():
            distances = {each: abs(each - int(size)) for each in kept}
            made[min(distances, key=distances.__getitem__)] += calls
    steps = []
    for size, calls in made.items():
        taken = kept[size][: math.ceil(calls * share)]
        steps += [Step(place, call, calls / made.total() / len(taken)) for call in taken]
    return steps


class Workload:
    def __init__(self, recordings: Sequence[Recording], bench: Bench) -> None:
        self.recordings, self._bench = recordings, bench
        self.calls = sum(recording.calls_in_this_way for recording in recordings)
        self.pause_ms = self._seconds("pauses") * 1000 / self.calls
        self.idle_ms = self._seconds("idle") * 1000 / self.calls  # that part of it
        self.failure = Measured(PLAIN_CPU)  # of the last measurement that gave no times

        under_way, self._processes = overlaps(recordings)
        self._callers = max(under_way)
        quiet = sum(calls for calls in under_way if calls <= self._callers / 2) / sum(under_way)
        # For each number of callers that is replayed, its share of the calls' time in the program.
        self._loads = {self._callers: 1 - quiet, 1: quiet} if quiet > _HARDLY_EVER else {self._callers: 1.0}
        self._weights: list[float] = []  # their shares of the calls, once it is known how long a call takes in each

        share = _SECONDS / max(_SECONDS, self._seconds("first_calls", "later_calls", "pauses"))
        self.steps = [step for place, each in enumerate(recordings) for step in _steps_of(each, place, share)]
        self.steps.sort(key=lambda step: (step.call.process, step.call.started))

    def _seconds(self, *kinds: str) -> float:
        return sum(recording.seconds[kind] for recording in self.recordings for kind in kinds)

    def candidates(self) -> list[list[Setting]]:
        """In rounds: each busy worker's share of the cores, and then half as many threads; with each way to spin.

        A count is tried only for concurrency that a later session can see, or a program that runs alone would get it.
        """
        if any(self._processes > recording.holds_for["workers"] for recording in self.recordings):
            return [[PLAIN_CPU._replace(spinning=spinning) for spinning in SPINNING]]
        busy = 1 if self._loads.get(1, 0) > _OFTEN else self._processes
        threads, rounds = cores.threads_for(cores.usable() // busy), []
        while threads > 1:
            rounds.append([PLAIN_CPU._replace(threads=threads, spinning=spinning) for spinning in SPINNING])
            threads //= 2
        rounds.append([PLAIN_CPU._replace(threads=1)])
        return rounds if self._callers == self._processes else rounds[:1]

    def measure(self, settings: Sequence[Setting]) -> list[Timed]:
        """Nothing, if it fails. The first setting that is ever measured must be the program's own."""
        names = ", ".join(recording.short_name for recording in self.recordings)
        how = f"with {count(self._callers, 'call')} at once, in {count(len(settings), 'way')}"
        self._bench.progress(Event("step", f"Timing threads for {names}, {how}"))
        request = {
            "settings": settings,
            "models": list(map(self._as_replayed, self.recordings)),
            "folder": str(self._bench.folder),
            "steps": [(step.model, step.call.file) for step in self.steps],
            "callers": list(self._loads),
            "seconds": _SECONDS,
        }
        reply = self._bench.ask_runtime("workload", self.recordings[0].model_file or "", request)
        if "times" not in reply:
            self.failure = Measured(PLAIN_CPU, **reply)
            return []
        return list(map(self._timed, settings, reply["times"]))

    def _timed(self, setting: Setting, by_load: list[dict[str, Any]]) -> Timed:
        """As the whole run would have gone, with its calls of each size and its times of each load."""
        loads = [self._at_one_load(setting, load) for load in by_load]
        if not self._weights:
            self._weights = [share / load.ms for share, load in zip(self._loads.values(), loads, strict=True)]
        mean = partial(fmean, weights=self._weights)
        by_model = [mean(times) for times in zip(*(load.ms_by_model for load in loads), strict=True)]
        return Timed(setting, mean(load.ms for load in loads), mean(load.processor_ms for load in loads), by_model)

    def _at_one_load(self, setting: Setting, load: dict[str, Any]) -> Timed:
        by_model = [0.0] * len(self.recordings)
        for step, step_ms in zip(self.steps, load["ms"], strict=True):
            by_model[step.model] += step.weight * step_ms
        ms = fmean(by_model, weights=[recording.calls_in_this_way for recording in self.recordings])
        return Timed(setting, ms, load["cores"] * (ms + self.pause_ms), by_model)

    def _as_replayed(self, recording: Recording) -> dict[str, Any]:
        kept = max(tally["counts"]["sessions"] - tally["counts"]["replacements"] for tally in recording.tallies)
        return {
            "file": recording.model_file,
            # The program may have set its count in a variable of its own.
            "copy": with_attributes(recording.session_options, **{COUNT: recording.holds_for["own_threads"]}),
            "sessions": max(1, min(self._callers, kept * self._processes)),
            "pause": recording.seconds["pauses"] / recording.calls_in_this_way,
        }
