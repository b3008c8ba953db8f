"""What `model.py` runs: inputs that `check` makes up or reads from files, or the calls that `tune` recorded."""

from __future__ import annotations

import itertools
import os
import pickle
import statistics
import time
from contextlib import suppress
from typing import Any, Callable, Iterable, NamedTuple

from ..imprint_runtime.record.copies import Value
from . import feeds


class Call(NamedTuple):
    number: int
    outputs: list[str] | None
    feeds: dict[str, Any]


Run = Callable[[Call], Any]


class Workload:
    """Its calls have numbers. The first `timed` are timed in their order, and any others are only compared."""

    timed = 0
    needed = 0  # how many, from the first of `to_compare` on, are compared however long that takes
    to_compare: list[int]  # the most telling first
    reference_seconds: float | None = None  # after which the CPU has run enough of the timed calls
    makes_sessions_again = False

    def prepare(self, session: Any, report: dict[str, Any]) -> None:
        """Called once the model is loaded."""

    def call(self, number: int) -> Call:
        raise NotImplementedError

    def time(self, run: Run, calls: list[Call], report: dict[str, Any], deadline: float) -> None:
        """Reports `ms`, the time of a call whose shapes are known, and `changing_ms` for one whose shapes are new."""
        raise NotImplementedError


class Given(Workload):
    _WARM_UP, _RUNS, _CHANGING_RUNS = 3, 50, 12
    _SECONDS = 3.0  # for one series of runs, however much time there is

    def __init__(self, onnxruntime: Any, inputs: list[str], shapes: dict[str, list[int]]) -> None:
        self._inputs, self._shapes = inputs, shapes
        self._samples: list[dict[str, Any]] = []
        self._axes: dict[str, list[int]] = {}
        self.timed = len(inputs) or 1
        self.to_compare = list(range(self.timed))

    def prepare(self, session: Any, report: dict[str, Any]) -> None:
        signature = session.get_inputs()
        samples = [feeds.from_file(each, signature) for each in self._inputs]
        samples = self._samples = samples or [feeds.generated(signature, self._shapes)]
        self._axes, kind = feeds.varying_axes(signature, self._shapes)
        report["inputs"] = {name: list(array.shape) for name, array in samples[0].items()}
        report["varies_in_use"] = kind == "free sequence" if len(samples) == 1 else _differ_in_shape(samples)
        report["has_open_sizes"] = kind in ("free sequence", "free image") and not self._inputs

    def call(self, number: int) -> Call:
        return Call(number, None, self._samples[number])

    def time(self, run: Run, calls: list[Call], report: dict[str, Any], deadline: float) -> None:
        share = min(self._SECONDS, (deadline - time.monotonic()) / 3)
        _times(run, [calls[0]] * self._WARM_UP, share / 2)
        report["ms"] = statistics.median(_times(run, [calls[0]] * self._RUNS, share))
        if self._axes:
            series = itertools.islice(feeds.changing(self._samples, self._axes), self._CHANGING_RUNS)
            seconds = min(2 * self._SECONDS, deadline - time.monotonic())
            with suppress(Exception):  # many models take only some sizes
                times = _times(run, (Call(0, None, each) for each in series), seconds)
                report["changing_ms"] = statistics.median(times)


class Recorded(Workload):
    reference_seconds = 2.0
    _REPEAT_SECONDS, _MOST_REPEATS = 0.6, 400

    def __init__(
        self,
        onnxruntime: Any,
        folder: str,
        files: list[str],
        timed: int,
        to_compare: list[int],
        needed: int,
        makes_sessions_again: bool,
    ) -> None:
        self._onnxruntime, self._files = onnxruntime, [os.path.join(folder, name) for name in files]
        self.timed, self.to_compare, self.needed = timed, to_compare, needed
        self.makes_sessions_again = makes_sessions_again

    def call(self, number: int) -> Call:
        outputs, inputs = unpickled(self._files[number])
        return Call(number, outputs, {name: self._with_values(value) for name, value in inputs.items()})

    def time(self, run: Run, calls: list[Call], report: dict[str, Any], deadline: float) -> None:
        """Goes round the calls again, in order. A slow one that gets no second turn keeps its first time."""
        series = itertools.islice(itertools.cycle(calls), self._MOST_REPEATS)
        first_pass, times = report["first_pass"], []
        if len(calls) == 1 or first_pass[-1] < self._REPEAT_SECONDS * 1000 / 2:
            times = _times(run, series, min(self._REPEAT_SECONDS, deadline - time.monotonic()))
        later = range(1, len(calls)) or [0]
        repeated = [statistics.median(times[place :: len(calls)] or [first_pass[place]]) for place in later]
        report["ms"] = statistics.mean(repeated)
        report["changing_ms"] = statistics.mean(first_pass[1:] or repeated)

    def _with_values(self, value: Any) -> Any:
        """Makes an OrtValue of a `Value` again."""
        if isinstance(value, dict) and list(value) == [Value.__name__]:
            return self._onnxruntime.OrtValue.ortvalue_from_numpy(value[Value.__name__])
        return value


KINDS: dict[str, Any] = {"given": Given, "recorded": Recorded}


def unpickled(path: str) -> Any:
    """The file is in a folder that only this user can open, and this user's processes wrote it."""
    with open(path, "rb") as file:
        return pickle.load(file)


def _times(run: Run, calls: Iterable[Call], seconds: float) -> list[float]:
    """The milliseconds of each. Stops early when the time is up, but makes one run in any case."""
    times: list[float] = []
    for call in calls:
        start = time.perf_counter()
        run(call)
        times.append((time.perf_counter() - start) * 1000)
        if sum(times) + times[-1] > seconds * 1000:
            break
    return times


def _differ_in_shape(samples: list[dict[str, Any]]) -> bool:
    return len({tuple(array.shape for array in sample.values()) for sample in samples}) > 1
