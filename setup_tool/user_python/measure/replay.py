"""Replays a model's calls with one setting: times them, and measures how far the answers are from the CPU's."""

from __future__ import annotations

import _thread
import itertools
import os
import pickle
import statistics
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Iterable, NamedTuple

from ..imprint_runtime import cuda, devices, plugins
from ..imprint_runtime.names import CPU, CUDA
from ..imprint_runtime.record.copies import IN_MEMORY, ORT_VALUE, plain, size_of
from ..imprint_runtime.record.tallies import is_varied
from ..imprint_runtime.tuned import captures, protobuf, session_options
from ..imprint_runtime.tuned.cuda_graphs import CALLS_BEFORE_A_GRAPH
from ..imprint_runtime.tuned.guarded_session import GuardedSession
from ..imprint_runtime.tuned.identity import Source, digest_of
from ..imprint_runtime.tuned.setting import Setting
from ..protocol import reply
from .outputs import Extent, compare

_FIRST_PASS_SECONDS, _LEAST_CALLS = 2.0, 3  # on the CPU. The other settings replay as many calls
_SAMPLE_SECONDS = 5.0  # of the CPU's answering, after which it takes only the calls that are needed
_ONLY_IN_CUDNN = ("Conv", "LSTM", "GRU", "RNN")  # parts of operators' names
_SECOND_RUN_SECONDS = 0.5
_RESIZED_SECONDS = 6.0
_MOST_ANSWER_BYTES = 512_000_000
_QUANTITIES = "quantities"


class Call(NamedTuple):
    number: int
    outputs: list[str] | None
    feeds: dict[str, Any]


class Replay:
    def __init__(self, report: dict[str, Any], onnxruntime: Any, model: str, request: dict[str, Any]) -> None:
        """`request` is that of `Bench.measure` in `tune/measure/bench.py`, and `report` becomes its `Measured`."""
        self._report, self._onnxruntime, self._model = report, onnxruntime, model
        self._asked = SimpleNamespace(**request)
        self._setting, self._is_reference = Setting(*self._asked.setting), self._asked.purpose == "reference"
        self._deadline = time.perf_counter() + self._asked.seconds
        self._done: list[int] = []  # the calls whose answers were kept, or compared

    def run(self) -> None:
        report = self._report
        captures.idle_threads = _thread._count()
        memory_before = self._gpu_memory()
        if self._setting.provider != CPU:
            report["start_ms"], self._first_session = _timed(self._start_provider)
        report["load_ms"], _ = _timed(self._load, self._setting)
        self._describe()
        calls = self._first_pass()
        if report.get("gave_up"):
            if self._asked.shows_its_memory:
                for call in map(self._call, self._asked.needed):
                    self._run(call)
                self._note_memory(memory_before)
            return
        if self._is_reference:
            self._answer_the_sample()
            self._second_run()
        else:
            for number in self._asked.compared:
                self._run_for_every_output(number)
        if not calls:
            return
        if self._guarded.graphs and self._asked.compared:
            self._compare_its_graphs()
        reply(report)  # which the parent keeps, if time runs out from here on
        self._time(calls)
        self._note_memory(memory_before)
        reply(report)
        if self._asked.makes_sessions_again:
            report["again_ms"] = _timed(self._load, self._setting)[0] + _timed(self._run, calls[0])[0]
        if self._asked.try_without_cudnn and time.perf_counter() < self._deadline:
            report["runs_without_cudnn"] = self._runs_without_cudnn(calls[0])

    def _start_provider(self) -> Any:
        """What a process pays once, whichever model comes first. The provider stays up while the session lives."""
        provider = self._setting.provider
        if self._asked.plugin:
            plugins.register(self._onnxruntime, provider, self._asked.plugin)
        elif provider == CUDA:
            cuda.preload_dlls(self._onnxruntime)
        return self._onnxruntime.InferenceSession(protobuf.SMALLEST_MODEL, providers=[provider, CPU], enable_fallback=0)

    def _load(self, setting: Setting) -> None:
        self._guarded: Any = None
        copy = session_options.with_entry(self._asked.session_options, session_options.RECORD_PLACEMENT, "1")
        if self._asked.purpose == "unoptimised":
            copy = session_options.with_attributes(copy, graph_optimization_level=0)
        self._guarded = GuardedSession(self._onnxruntime, setting, self._asked.guards, source_at(self._model), copy)

    def _describe(self) -> None:
        report, session = self._report, self._guarded.session
        self._names = [each.name for each in session.get_outputs()]
        self._answers = _Answers(self._asked.answers, self._names)
        report["description"] = _description_of(session)
        report["half"] = any("float16" in each.type for each in (*session.get_inputs(), *session.get_outputs()))
        if self._setting.provider == CPU:
            report["operators"] = sorted(_operators(session, CPU) or ())
        else:
            report["on_cpu"], report["on_gpu"] = _operators(session, CPU), _operators(session, self._setting.provider)
        reply(report)

    def _call(self, number: int) -> Call:
        return read_call(self._onnxruntime, number, self._asked.folder, self._asked.files[str(number)])

    def _run(self, call: Call) -> Any:
        return self._guarded.run(type(self._guarded.session).run, call.outputs, call.feeds)

    def _first_pass(self) -> list[Call]:
        """Runs the timed calls in order, and returns those that there was time for."""
        times = self._report["first_pass"] = []
        calls, limits = [], self._asked.give_up_ms
        for call in map(self._call, range(self._asked.timed)):
            ms, outputs = _timed(self._run, call)
            calls.append(call)
            times.append(ms)
            if (call.outputs or self._names) == self._names:
                self._take(call, outputs)
            del outputs
            if self._is_reference and self._has_enough(times):
                break
            if limits and sum(times[1:]) > limits[len(times) - 1]:
                self._report["gave_up"] = True
                break
        return calls

    def _has_enough(self, times: list[float]) -> bool:
        seconds = sum(times) / 1000
        if self._answers.room <= 0 or seconds > self._asked.seconds / 2:
            return True
        return seconds > _FIRST_PASS_SECONDS and len(times) >= _LEAST_CALLS

    def _take(self, call: Call, outputs: list[Any]) -> None:
        """Keeps an answer that has every output, or compares it."""
        if self._is_reference:
            self._answers.keep(call.number, outputs)
            if is_varied(call.feeds):
                self._report.setdefault("varied", []).append(call.number)
        elif call.number in self._asked.compared:
            self._compare(call, outputs)
        self._done.append(call.number)

    def _compare(self, call: Call, outputs: list[Any]) -> None:
        self._report.setdefault("outputs", []).extend(self._answers.compare(call, outputs))

    def _run_for_every_output(self, number: int) -> None:
        if number not in self._done:
            call = self._call(number)._replace(outputs=None)
            self._take(call, self._run(call))

    def _compare_its_graphs(self) -> None:
        """A call runs plainly until its shapes have recurred. Its graph is compared at once, and after the others."""
        graphs, replayed = self._guarded.graphs, []
        for number in self._asked.compared:
            call, before = self._call(number), graphs.replays
            for _ in range(CALLS_BEFORE_A_GRAPH + 1):
                outputs = self._run(call)
                if graphs.replays > before:
                    self._compare(call, outputs)
                    replayed.append(number)
                    break
        if not replayed:
            raise RuntimeError(f"no CUDA graph could be captured: {graphs.why_not}")
        for call in map(self._call, replayed):
            self._compare(call, self._run(call))

    def _answer_the_sample(self) -> None:
        seconds = _SAMPLE_SECONDS - sum(self._report["first_pass"]) / 1000
        end = min(time.perf_counter() + seconds, self._deadline)
        for number in self._asked.needed:
            self._run_for_every_output(number)
        for number in self._asked.sample:
            if time.perf_counter() < end and self._answers.room > 0:
                self._run_for_every_output(number)
        self._answers.finish()
        self._report["answered"] = self._done

    def _second_run(self) -> None:
        """Shows whether the model still draws random numbers. The quickest calls will do, varied ones first."""
        varied, times, spent = self._report.get("varied", ()), self._report["first_pass"], 0.0
        numbers = sorted(self._done, key=lambda each: (each not in varied, times[each : each + 1] or [float("inf")]))
        for number in numbers:
            call = self._call(number)._replace(outputs=None)
            ms, outputs = _timed(self._run, call)
            self._compare(call, outputs)
            spent += ms / 1000
            if spent > _SECOND_RUN_SECONDS:
                break

    def _time(self, calls: list[Call]) -> None:
        """Goes round the calls again, in order. A slow one that gets no second turn keeps its first time."""
        report, (most, seconds) = self._report, self._asked.repeats
        first_pass, times = report["first_pass"], []
        if len(calls) == 1 or first_pass[-1] < seconds * 1000 / 2:
            times = self._times(itertools.islice(itertools.cycle(calls), most), seconds)
        later = range(1, len(calls)) or [0]
        repeated = [statistics.median(times[place :: len(calls)] or [first_pass[place]]) for place in later]
        report["ms"] = statistics.mean(repeated)
        if self._asked.resized is None:
            report["changing_ms"] = statistics.mean(first_pass[1:] or repeated)
        elif self._asked.resized:
            with suppress(Exception):  # many models take only some sizes
                times = self._times(map(self._call, self._asked.resized), _RESIZED_SECONDS)
                report["changing_ms"] = statistics.median(times)

    def _times(self, calls: Iterable[Call], seconds: float) -> list[float]:
        """The milliseconds of each. Stops early when the time is up, but makes one run in any case."""
        limit, times = min(seconds, (self._deadline - time.perf_counter()) / 2) * 1000, []
        for call in calls:
            times.append(_timed(self._run, call)[0])
            if sum(times) + times[-1] > limit:
                break
        return times

    def _runs_without_cudnn(self, call: Call) -> bool:
        if any(name in operator for operator in self._report["on_gpu"] or () for name in _ONLY_IN_CUDNN):
            return False
        with suppress(Exception):
            self._load(self._setting.with_options({"enable_cudnn": "0"}))
            self._run(call)
            return bool(_operators(self._guarded.session, CPU) == self._report["on_cpu"])
        return False

    def _note_memory(self, before: int | None) -> None:
        after = self._gpu_memory()
        if before is not None and after is not None and after > before:
            self._report["gpu_memory"] = after - before

    def _gpu_memory(self) -> int | None:
        """The bytes in use on the whole GPU. In a container, or on Windows, the driver does not tell a process's."""
        words = devices.output_of(self._asked.memory_query).split() if self._asked.memory_query else []
        return int(words[0]) * 2**20 if words and words[0].isdecimal() else None


class _Answers:
    """The CPU's, which the first child keeps in a folder and the others compare theirs with."""

    def __init__(self, folder: str, names: list[str]) -> None:
        """`names` are those of the model's outputs. An answer has all of them, whichever its call asked for."""
        self._folder, self._names = folder, names
        self._extents: dict[str, Extent] = defaultdict(Extent)
        self.room = _MOST_ANSWER_BYTES  # that is left

    def keep(self, number: int, outputs: list[Any]) -> None:
        answer = plain(outputs)
        self._write(str(number), answer)
        self.room -= size_of(answer)
        for name, output in zip(self._names, answer):
            self._extents[name].add(output)

    def finish(self) -> None:
        """Called once all answers are kept."""
        self._write(_QUANTITIES, {name: self._extents[name].quantities() for name in self._names})

    def compare(self, call: Call, outputs: list[Any]) -> list[dict[str, Any]]:
        comparisons, has_own_scale = [], is_varied(call.feeds)
        right = dict(zip(self._names, _unpickled(self._folder, str(call.number))))
        for name, actual in zip(call.outputs or self._names, outputs):
            measures = compare(right[name], actual, self._quantities[name], has_own_scale)
            comparisons.append({"name": name, "call": call.number, **measures})
        return comparisons

    @cached_property
    def _quantities(self) -> Any:
        return _unpickled(self._folder, _QUANTITIES)

    def _write(self, name: str, value: Any) -> None:
        with open(os.path.join(self._folder, name), "wb") as file:
            pickle.dump(value, file, protocol=5)


def source_at(model: str) -> Source:
    if model == IN_MEMORY:  # it is given in that way again, since a file's format goes by its name
        with open(model, "rb") as file:
            return Source(file.read())
    return Source(model)


def read_call(onnxruntime: Any, number: int, folder: str, file: str) -> Call:
    outputs, feeds = _unpickled(folder, file)
    for name, value in feeds.items():
        if isinstance(value, dict) and list(value) == [ORT_VALUE]:
            feeds[name] = onnxruntime.OrtValue.ortvalue_from_numpy(value[ORT_VALUE])
    return Call(number, outputs, feeds)


def _unpickled(folder: str, name: str) -> Any:
    """The file is in a folder that only this user can open, and this user's processes wrote it."""
    with open(os.path.join(folder, name), "rb") as file:
        return pickle.load(file)


def _timed(function: Any, *arguments: Any) -> tuple[float, Any]:
    """The milliseconds that it takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return (time.perf_counter() - start) * 1000, result


def _description_of(session: Any) -> str:
    """A digest of all that a session tells of its model."""
    meta = session.get_modelmeta()
    facts = [meta.producer_name, meta.graph_name, meta.domain, meta.description, meta.graph_description, meta.version]
    facts += sorted(meta.custom_metadata_map.items())
    for values in (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()):
        facts.append([(value.name, value.type, value.shape) for value in values])
    return digest_of([ascii(facts).encode()])


def _operators(session: Any, provider: str) -> dict[str, int] | None:
    """How many nodes of each operator run on `provider`. Old runtimes don't tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == provider]
    return dict(Counter(node.op_type for part in parts for node in part.get_nodes()).most_common())
