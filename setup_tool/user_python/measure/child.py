"""Runs a user's model with one setting, and measures it against the CPU. The parent judges.

`check` and `tune` differ only in their workload: where the inputs come from, and what is timed after the first pass.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .. import graph
from ..imprint_runtime import devices, loading, plugins
from ..imprint_runtime.names import CPU, CUDA
from ..imprint_runtime.record import tallies
from ..imprint_runtime.record.copies import IN_MEMORY
from ..imprint_runtime.tuned import session_options
from ..imprint_runtime.tuned.identity import Source
from ..parent import exit_with
from ..protocol import failure_of, reply
from ..view import decide_for, import_runtime

if TYPE_CHECKING:
    from .workloads import Call, Workload

_SECOND_RUN_SECONDS = 0.5
_SAMPLE_SECONDS = 4.0  # for the CPU to answer calls that are neither timed nor needed
_LEAST_CALLS = 3


def answer(parent: int, view: dict[str, Any], workload: dict[str, Any], **request: Any) -> dict[str, Any]:
    exit_with(parent)
    report: dict[str, Any] = {}
    try:
        onnxruntime = import_runtime(view, decide_for(view))[0]
        from .workloads import KINDS  # after the runtime's libraries, since it imports numpy

        _Measurement(report, onnxruntime, KINDS[workload.pop("kind")](onnxruntime, **workload), **request).run()
    except Exception as error:
        report.update(failure_of(error))
    return {**report, "finished": True}


class _Measurement:
    def __init__(
        self,
        report: dict[str, Any],
        onnxruntime: Any,
        workload: Workload,
        *,
        model: str,
        program_options: dict[str, Any],
        answers: str,
        provider: str,
        plugin: str | None,
        options: dict[str, str],
        guards: dict[str, Any],
        purpose: str,
        timed: int | None,
        compared: list[int],
        give_up_ms: list[float] | None,
        try_without_cudnn: bool,
        seconds: float,
        memory_query: list[str] | None,
    ) -> None:
        """The arguments are those of a `Subject` and a `Trial` of `diagnose/measure.py`."""
        self._report, self._onnxruntime, self._workload = report, onnxruntime, workload
        self._model, self._program_options, self._answers = model, program_options, answers
        self._provider, self._plugin, self._options, self._guards = provider, plugin, options, guards
        self._purpose, self._compared, self._give_up_ms = purpose, compared, give_up_ms
        self._timed = workload.timed if timed is None else timed
        self._try_without_cudnn = try_without_cudnn
        self._memory_query = memory_query if provider != CPU and purpose == "compare" else None
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._done: list[int] = []  # the calls whose answers were kept, or compared

    def run(self) -> None:
        from .reference import Reference

        report = self._report
        memory_before = self._gpu_memory()
        self._begin("load")
        if self._provider != CPU:
            report["start_ms"], self._first_session = _timed(self._start_provider)
        report["load_ms"], _ = _timed(self._load, self._options)
        self._describe()
        self._names = [each.name for each in self._session.get_outputs()]
        self._reference = Reference(self._answers, self._names)
        self._begin("inputs")
        self._workload.prepare(self._session, report)
        self._begin("run")
        calls = self._first_pass()
        if report.get("gave_up"):
            return
        if self._purpose == "reference":
            self._answer_the_sample()
            self._second_run(calls)
        else:
            self._compare_the_rest()
        if not calls:
            return
        self._begin("timing")
        self._workload.time(self._run, calls, report, self._deadline)
        memory_after = self._gpu_memory()
        if memory_before is not None and memory_after is not None and memory_after > memory_before:
            report["gpu_memory"] = memory_after - memory_before
        self._begin("again")
        if self._workload.makes_sessions_again:
            report["again_ms"] = _timed(self._load, self._options)[0] + _timed(self._run, calls[0])[0]
        if self._try_without_cudnn and time.monotonic() < self._deadline:
            report["runs_without_cudnn"] = self._runs_without_cudnn(calls[0])

    def _begin(self, stage: str) -> None:
        self._report["stage"] = stage
        reply(self._report)

    def _start_provider(self) -> Any:
        """What a process pays once, whichever model comes first. The provider stays up while the session lives."""
        import numpy as np

        if self._plugin:
            plugins.register(self._onnxruntime, self._provider, self._plugin)
        elif self._provider == CUDA:
            loading.preload_dlls(self._onnxruntime)
        x = np.ones(1, np.float32)
        model = graph.model("Relu", {"x": x}, x, {})
        return self._onnxruntime.InferenceSession(model, providers=[self._provider, CPU], enable_fallback=0)

    def _load(self, options: dict[str, str]) -> None:
        """It works in the model's folder, whose name ONNX Runtime may not be able to take."""
        from ..imprint_runtime.tuned.setting import Setting

        self._session: Any = None
        copy = session_options.with_entry(self._program_options, "session.record_ep_graph_assignment_info", "1")
        if self._purpose == "unoptimised":
            copy = session_options.with_attributes(copy, graph_optimization_level=0)
        folder, name = os.path.split(self._model)
        os.chdir(folder)
        self._setting = Setting(self._provider, options, self._guards)
        if name == IN_MEMORY:  # it is given in that way again, since a file's format goes by its name
            with open(name, "rb") as file:
                self._session = self._setting.session(self._onnxruntime, Source(file.read()), copy, None)
        else:
            self._session = self._setting.session(self._onnxruntime, Source(name), copy, name)

    def _run(self, call: Call) -> Any:
        return self._setting.run(type(self._session).run, self._session, call.outputs, call.feeds)

    def _describe(self) -> None:
        report, session = self._report, self._session
        report["half"] = any("float16" in each.type for each in (*session.get_inputs(), *session.get_outputs()))
        if self._provider == CPU:
            report["operators"] = sorted(_operators(session, CPU) or ())
        else:
            report["on_cpu"], report["on_gpu"] = _operators(session, CPU), _operators(session, self._provider)

    def _first_pass(self) -> list[Call]:
        """Runs the timed calls in order. Returns those that the reference has time for: the others replay as many."""
        times = self._report["first_pass"] = []
        calls = []
        for call in map(self._workload.call, range(self._timed)):
            ms, outputs = _timed(self._run, call)
            calls.append(call)
            times.append(ms)
            if (call.outputs or self._names) == self._names:
                self._take(call, outputs)
            del outputs
            if self._purpose == "reference" and (self._reference.is_full or self._has_enough(times)):
                break
            if self._give_up_ms and sum(times[1:]) > self._give_up_ms[len(times) - 1]:
                self._report["gave_up"] = True
                break
        return calls

    def _has_enough(self, times: list[float]) -> bool:
        seconds, limit = sum(times) / 1000, self._workload.reference_seconds
        if limit is None:
            return False
        return seconds > self._seconds / 2 or (seconds > limit and len(times) >= _LEAST_CALLS)

    def _take(self, call: Call, outputs: list[Any]) -> None:
        """Keeps an answer that has every output, or compares it."""
        if self._purpose == "reference":
            self._reference.keep(call.number, outputs)
            if tallies.is_varied(call.feeds):
                self._report.setdefault("varied", []).append(call.number)
        elif call.number in self._compared:
            self._compare(call, outputs)
        self._done.append(call.number)

    def _compare(self, call: Call, outputs: list[Any]) -> None:
        comparisons = self._reference.compare(call.number, outputs, tallies.is_varied(call.feeds))
        self._report.setdefault("outputs", []).extend(comparisons)

    def _run_for_every_output(self, number: int) -> None:
        call = self._workload.call(number)._replace(outputs=None)
        self._take(call, self._run(call))

    def _answer_the_sample(self) -> None:
        end = min(time.monotonic() + _SAMPLE_SECONDS, self._deadline)
        for place, number in enumerate(self._workload.to_compare):
            has_room = time.monotonic() < end and not self._reference.is_full
            if number not in self._done and (place < self._workload.needed or has_room):
                self._run_for_every_output(number)
        self._reference.finish()
        self._report["answered"] = self._done

    def _compare_the_rest(self) -> None:
        for number in self._compared:
            if number not in self._done:
                self._run_for_every_output(number)

    def _second_run(self, calls: list[Call]) -> None:
        """Shows whether the model still draws random numbers. The quickest calls will do, varied ones first."""
        varied, times, spent = self._report.get("varied", ()), self._report["first_pass"], 0.0
        numbers = sorted(self._done, key=lambda each: (each not in varied, times[each : each + 1] or [float("inf")]))
        for number in numbers:
            call = calls[number] if number < len(calls) else self._workload.call(number)
            ms, outputs = _timed(self._run, call._replace(outputs=None))
            self._compare(call, outputs)
            spent += ms / 1000
            if spent > _SECOND_RUN_SECONDS:
                break

    def _runs_without_cudnn(self, call: Call) -> bool:
        if any("Conv" in operator for operator in self._report["on_gpu"] or ()):
            return False
        with suppress(Exception):
            self._load({**self._options, "enable_cudnn": "0"})
            self._run(call)
            return bool(_operators(self._session, CPU) == self._report["on_cpu"])
        return False

    def _gpu_memory(self) -> int | None:
        """The bytes in use on the whole GPU. In a container, or on Windows, the driver does not tell a process's."""
        words = devices.output_of(self._memory_query).split() if self._memory_query else []
        return int(words[0]) * 2**20 if words and words[0].isdecimal() else None


def _timed(function: Any, *arguments: Any) -> tuple[float, Any]:
    """The milliseconds that it takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return (time.perf_counter() - start) * 1000, result


def _operators(session: Any, provider: str) -> dict[str, int] | None:
    """How many nodes of each operator run on `provider`. Old runtimes don't tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == provider]
    return dict(Counter(node.op_type for part in parts for node in part.get_nodes()).most_common())
