"""Runs a user's model with one setting, and measures it against the CPU. The parent judges.

`check` and `tune` differ only in their workload: where the inputs come from, and what is timed after the first pass.
"""

from __future__ import annotations

import time
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import graph
from .imprint_runtime import devices, loading, plugins
from .imprint_runtime.names import CPU, CUDA
from .parent import exit_with
from .protocol import reply
from .view import decide_for, import_runtime

if TYPE_CHECKING:
    from .workloads import Call, Workload

_SECOND_RUN_SECONDS = 0.5
_LEAST_CALLS = 3


def answer(parent: int, view: dict[str, Any], workload: dict[str, Any], **request: Any) -> dict[str, Any]:
    exit_with(parent)
    report: dict[str, Any] = {}
    try:
        onnxruntime = import_runtime(view, decide_for(view))[0]
        from .workloads import KINDS  # after the runtime's libraries, since it imports numpy

        _Measurement(report, onnxruntime, KINDS[workload.pop("kind")](onnxruntime, **workload), **request).run()
    except Exception as error:
        report["error"] = str(error) or type(error).__name__
    return {**report, "finished": True}


class _Measurement:
    def __init__(
        self,
        report: dict[str, Any],
        onnxruntime: Any,
        workload: Workload,
        *,
        provider: str,
        plugin: str | None,
        options: dict[str, str],
        purpose: str,
        only_calls: list[int] | None,
        give_up_ms: list[float] | None,
        try_without_cudnn: bool,
        seconds: float,
        memory_query: list[str] | None,
    ) -> None:
        """The arguments are those of a `Trial` of `diagnose/measure.py`."""
        self._report, self._onnxruntime, self._workload = report, onnxruntime, workload
        self._provider, self._plugin, self._options = provider, plugin, options
        self._purpose, self._only_calls, self._give_up_ms = purpose, only_calls, give_up_ms
        self._try_without_cudnn = try_without_cudnn
        self._memory_query = memory_query if provider != CPU and purpose == "compare" else None
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def run(self) -> None:
        report = self._report
        memory_before = self._gpu_memory()
        self._begin("load")
        if self._provider != CPU:
            report["start_ms"], self._first_session = _timed(self._start_provider)
        report["load_ms"], session = _timed(self._session, self._options)
        self._describe(session)
        self._begin("inputs")
        calls = self._workload.calls(session, report, self._only_calls)
        self._begin("run")
        calls = self._first_pass(session, calls)
        if self._purpose == "unoptimised" or report.get("gave_up"):
            return
        if self._purpose == "reference":
            self._second_run(session, calls)
        self._begin("timing")
        self._workload.time(session, calls, report, self._deadline)
        memory_after = self._gpu_memory()
        if memory_before is not None and memory_after is not None and memory_after > memory_before:
            report["gpu_memory"] = memory_after - memory_before
        self._begin("again")
        del session
        if self._workload.makes_sessions_again:
            load_ms, session = _timed(self._session, self._options)
            report["again_ms"] = load_ms + _timed(session.run, calls[0].outputs, calls[0].feeds)[0]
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

    def _session(self, options: dict[str, str]) -> Any:
        session = self._workload.session(self._provider, options, is_optimised=self._purpose != "unoptimised")
        if self._provider not in session.get_providers():
            raise RuntimeError(f"{self._provider} did not load")
        return session

    def _describe(self, session: Any) -> None:
        report = self._report
        report["half"] = any("float16" in each.type for each in (*session.get_inputs(), *session.get_outputs()))
        if self._provider == CPU:
            report["operators"] = sorted(_operators(session, CPU) or ())
        else:
            report["on_cpu"], report["on_gpu"] = _operators(session, CPU), _operators(session, self._provider)

    def _first_pass(self, session: Any, calls: list[Call]) -> list[Call]:
        """Runs the calls in order. Returns those that the reference has time for: the others replay as many."""
        times = self._report["first_pass"] = []
        for call in calls:
            ms, outputs = _timed(session.run, call.outputs, call.feeds)
            times.append(ms)
            if self._purpose == "reference":
                is_kept = self._workload.keep_answer(call, outputs)
                if not is_kept or self._has_enough(times):
                    return calls[: len(times)]
            elif self._purpose != "time":
                self._compare(session, call, outputs)
            if self._give_up_ms and sum(times[1:]) > self._give_up_ms[len(times) - 1]:
                self._report["gave_up"] = True
                break
        return calls

    def _has_enough(self, times: list[float]) -> bool:
        seconds, limit = sum(times) / 1000, self._workload.reference_seconds
        if limit is None:
            return False
        return seconds > self._seconds / 2 or (seconds > limit and len(times) >= _LEAST_CALLS)

    def _second_run(self, session: Any, calls: list[Call]) -> None:
        """Shows whether the model draws random numbers. The quickest calls will do."""
        spent = 0.0
        for _, call in sorted(zip(self._report["first_pass"], calls), key=lambda pair: pair[0]):
            ms, outputs = _timed(session.run, call.outputs, call.feeds)
            self._compare(session, call, outputs)
            spent += ms / 1000
            if spent > _SECOND_RUN_SECONDS:
                break

    def _compare(self, session: Any, call: Call, outputs: list[Any]) -> None:
        from .outputs import compare

        names = call.outputs or [each.name for each in session.get_outputs()]
        for name, right, actual in zip(names, self._workload.answer_to(call), outputs):
            self._report.setdefault("outputs", []).append({"name": name, "call": call.number, **compare(right, actual)})

    def _runs_without_cudnn(self, call: Call) -> bool:
        if any("Conv" in operator for operator in self._report["on_gpu"] or ()):
            return False
        with suppress(Exception):
            session = self._session({**self._options, "enable_cudnn": "0"})
            session.run(call.outputs, call.feeds)
            return bool(_operators(session, CPU) == self._report["on_cpu"])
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
