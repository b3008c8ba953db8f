"""What `model.py` runs: inputs that `check` makes up or reads from files, or the calls that `tune` recorded."""

from __future__ import annotations

import itertools
import os
import pickle
import statistics
import time
from contextlib import suppress
from typing import Any, Iterable, NamedTuple

from . import feeds
from .imprint_runtime import session_options
from .imprint_runtime.copies import IN_MEMORY, plain, size_of
from .imprint_runtime.names import CPU


class Call(NamedTuple):
    number: int
    outputs: list[str] | None
    feeds: dict[str, Any]


class Workload:
    reference_seconds: float | None = None  # after which the CPU has run enough of the calls
    makes_sessions_again = False

    def __init__(self, onnxruntime: Any, source: str | bytes, description: dict[str, Any]) -> None:
        self._onnxruntime, self._source, self._description = onnxruntime, source, description
        self._values: list[Any] = []  # that sessions point into

    def session(self, provider: str, options: dict[str, str], is_optimised: bool = True) -> Any:
        settings, values = session_options.rebuilt(self._onnxruntime, self._description)
        self._values.append(values)
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not is_optimised:
            settings.graph_optimization_level = self._onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        named = {"enable_fallback": 0}
        if self._description["disabled_optimizers"]:
            named["disabled_optimizers"] = self._description["disabled_optimizers"]
        providers = [CPU] if provider == CPU else [(provider, options), CPU]
        self._onnxruntime.set_seed(1)  # so that random operators on the CPU draw the same numbers in every session
        return self._onnxruntime.InferenceSession(self._source, settings, providers=providers, **named)

    def calls(self, session: Any, report: dict[str, Any], only: list[int] | None) -> list[Call]:
        raise NotImplementedError

    def keep_answer(self, call: Call, outputs: list[Any]) -> bool:
        """Keeps the CPU's answer. Returns whether there is room for more."""
        raise NotImplementedError

    def answer_to(self, call: Call) -> list[Any]:
        raise NotImplementedError

    def time(self, session: Any, calls: list[Call], report: dict[str, Any], deadline: float) -> None:
        """Reports `ms`, the time of a call whose shapes are known, and `changing_ms` for one whose shapes are new."""
        raise NotImplementedError


class Given(Workload):
    """Each child works out the CPU's answers itself, so that `check` writes no file."""

    _WARM_UP, _RUNS, _CHANGING_RUNS = 3, 50, 12
    _SECONDS = 3.0  # for one series of runs, however much time there is

    def __init__(self, onnxruntime: Any, path: str, inputs: list[str], shapes: dict[str, list[int]]) -> None:
        super().__init__(onnxruntime, path, {"attributes": {}, "calls": [], "disabled_optimizers": []})
        self._inputs, self._shapes = inputs, shapes
        self._answers: dict[int, list[Any]] = {}
        self._on_cpu: Any = None
        self._axes: dict[str, list[int]] = {}

    def calls(self, session: Any, report: dict[str, Any], only: list[int] | None) -> list[Call]:
        signature = session.get_inputs()
        samples = [feeds.from_file(each, signature) for each in self._inputs]
        samples = samples or [feeds.generated(signature, self._shapes)]
        self._axes, kind = feeds.varying_axes(signature, self._shapes)
        report["inputs"] = {name: list(array.shape) for name, array in samples[0].items()}
        report["varies_in_use"] = kind == "free sequence" if len(samples) == 1 else _differ_in_shape(samples)
        report["has_open_sizes"] = kind in ("free sequence", "free image") and not self._inputs
        return [Call(number, None, samples[number]) for number in only or range(len(samples))]

    def keep_answer(self, call: Call, outputs: list[Any]) -> bool:
        self._answers[call.number] = outputs
        return True

    def answer_to(self, call: Call) -> list[Any]:
        if call.number not in self._answers:
            self._on_cpu = self._on_cpu or self.session(CPU, {})
            self._answers[call.number] = self._on_cpu.run(None, call.feeds)
        return self._answers[call.number]

    def time(self, session: Any, calls: list[Call], report: dict[str, Any], deadline: float) -> None:
        self._on_cpu = None
        samples = [call.feeds for call in calls]
        share = min(self._SECONDS, (deadline - time.monotonic()) / 3)
        _times(session, [calls[0]] * self._WARM_UP, share / 2)
        report["ms"] = statistics.median(_times(session, [calls[0]] * self._RUNS, share))
        if self._axes:
            series = itertools.islice(feeds.changing(samples, self._axes), self._CHANGING_RUNS)
            seconds = min(2 * self._SECONDS, deadline - time.monotonic())
            with suppress(Exception):  # many models take only some sizes
                times = _times(session, (Call(0, None, each) for each in series), seconds)
                report["changing_ms"] = statistics.median(times)


class Recorded(Workload):
    """The CPU's answers are kept beside the inputs."""

    reference_seconds = 2.0
    _MOST_ANSWER_BYTES = 256_000_000
    _REPEAT_SECONDS, _MOST_REPEATS = 0.6, 400

    def __init__(
        self, onnxruntime: Any, model: str, options: str, calls: list[str], folder: str, makes_sessions_again: bool
    ) -> None:
        with suppress(OSError):  # the options can hold a relative path
            os.chdir(folder)
        super().__init__(onnxruntime, _source_at(model), _unpickled(options))
        self._files, self.makes_sessions_again = calls, makes_sessions_again
        self._answer_bytes = 0

    def calls(self, session: Any, report: dict[str, Any], only: list[int] | None) -> list[Call]:
        calls = []
        for number in only or range(len(self._files)):
            outputs, inputs = _unpickled(self._files[number])
            calls.append(Call(number, outputs, session_options.with_values(self._onnxruntime, inputs)))
        return calls

    def keep_answer(self, call: Call, outputs: list[Any]) -> bool:
        answer = plain(outputs)
        with open(f"{self._files[call.number]}.answer", "wb") as file:
            pickle.dump(answer, file, protocol=5)
        self._answer_bytes += size_of(answer)
        return self._answer_bytes < self._MOST_ANSWER_BYTES

    def answer_to(self, call: Call) -> list[Any]:
        return list(_unpickled(f"{self._files[call.number]}.answer"))

    def time(self, session: Any, calls: list[Call], report: dict[str, Any], deadline: float) -> None:
        """Goes round the calls again, in order. A slow one that gets no second turn keeps its first time."""
        series = itertools.islice(itertools.cycle(calls), self._MOST_REPEATS)
        first_pass, times = report["first_pass"], []
        if len(calls) == 1 or first_pass[-1] < self._REPEAT_SECONDS * 1000 / 2:
            times = _times(session, series, min(self._REPEAT_SECONDS, deadline - time.monotonic()))
        later = range(1, len(calls)) or [0]
        repeated = [statistics.median(times[place :: len(calls)] or [first_pass[place]]) for place in later]
        report["ms"] = statistics.mean(repeated)
        report["changing_ms"] = statistics.mean(first_pass[1:] or repeated)


KINDS: dict[str, Any] = {"given": Given, "recorded": Recorded}


def _times(session: Any, calls: Iterable[Call], seconds: float) -> list[float]:
    """The milliseconds of each. Stops early when the time is up, but makes one run in any case."""
    times: list[float] = []
    for call in calls:
        start = time.perf_counter()
        session.run(call.outputs, call.feeds)
        times.append((time.perf_counter() - start) * 1000)
        if sum(times) + times[-1] > seconds * 1000:
            break
    return times


def _differ_in_shape(samples: list[dict[str, Any]]) -> bool:
    return len({tuple(array.shape for array in sample.values()) for sample in samples}) > 1


def _source_at(path: str) -> str | bytes:
    """A model that the program had in memory is given in that way again, since a file's format goes by its name."""
    if not path.endswith(IN_MEMORY):
        return path
    with open(path, "rb") as file:
        return file.read()


def _unpickled(path: str) -> Any:
    """The file is in a folder that only this user can open, and this user's program wrote it."""
    with open(path, "rb") as file:
        return pickle.load(file)
