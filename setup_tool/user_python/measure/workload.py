"""Replays what a program asks of the CPU: the calls of models that take turns, with its pauses and its concurrency.

A thread stands for each of the program's workers, and has sessions of its own. ONNX Runtime runs without the GIL, so
those compete for the cores as processes would.
"""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace
from typing import Any, Callable

from ..imprint_runtime.tuned.guarded_session import GuardedSession
from ..imprint_runtime.tuned.setting import Setting
from .replay import Call, read_call, source_at

_MOST_CALLS = 400  # of one caller, after which it begins no further round


class Replay:
    def __init__(self, onnxruntime: Any, request: dict[str, Any]) -> None:
        """`request` is that of `Workload.measure` in `tune/measure/workload.py`."""
        self._onnxruntime, self._asked = onnxruntime, SimpleNamespace(**request)
        self._steps: list[tuple[int, Call]] = []  # each with its model's place
        for number, (model, file) in enumerate(self._asked.steps):
            self._steps.append((model, read_call(onnxruntime, number, self._asked.folder, file)))

    def run(self) -> list[dict[str, Any]]:
        return [self._measure(Setting(*setting)) for setting in self._asked.settings]

    def _measure(self, setting: Setting) -> dict[str, Any]:
        """The milliseconds of a call of each model, and those of processor time for any call with its pause."""
        sessions = [self._load(model, setting) for model in self._asked.models]

        def call(caller: int) -> list[tuple[int, float]]:
            return self._call([each[caller % len(each)] for each in sessions], caller)

        burnt = time.process_time()
        times = [each for of_one in _side_by_side(call, self._asked.callers) for each in of_one]
        burnt = time.process_time() - burnt
        by_model = [[seconds for model, seconds in times if model == place] for place in range(len(sessions))]
        return {"ms": [1000 * sum(each) / len(each) for each in by_model], "processor_ms": 1000 * burnt / len(times)}

    def _load(self, model: dict[str, Any], setting: Setting) -> list[Any]:
        """As many sessions as the program had at once, each after its first call."""
        folder, name = os.path.split(model["file"])
        os.chdir(folder)
        first = next(call for place, call in self._steps if self._asked.models[place] is model)

        def load(_: int) -> Any:
            session = GuardedSession(self._onnxruntime, setting, {}, source_at(name), model["copy"]).session
            session.run(first.outputs, first.feeds)
            return session

        return _side_by_side(load, model["sessions"])

    def _call(self, sessions: list[Any], caller: int) -> list[tuple[int, float]]:
        """Goes round all the steps, so that every setting does the same work. Each caller starts at another one."""
        first = caller * len(self._steps) // self._asked.callers
        times: list[tuple[int, float]] = []
        end = time.perf_counter() + self._asked.seconds
        while time.perf_counter() < end and len(times) < _MOST_CALLS:
            for model, call in self._steps[first:] + self._steps[:first]:
                time.sleep(self._asked.models[model]["pause"])
                started = time.perf_counter()
                sessions[model].run(call.outputs, call.feeds)
                times.append((model, time.perf_counter() - started))
        return times


def _side_by_side(job: Callable[[int], Any], number: int) -> list[Any]:
    start = Barrier(number)

    def once_all_are_there(place: int) -> Any:
        start.wait()
        return job(place)

    with ThreadPoolExecutor(number) as threads:
        return list(threads.map(once_all_are_there, range(number)))
