"""Replays what a program asks of the CPU: the calls of models that take turns, with its pauses and its concurrency.

A thread stands for each of the program's workers, and has sessions of its own. ONNX Runtime runs without the GIL, so
those compete for the cores as processes would.
"""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from statistics import mean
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

    def run(self) -> list[list[dict[str, Any]]]:
        return [self._measure(Setting(*setting)) for setting in self._asked.settings]

    def _measure(self, setting: Setting) -> list[dict[str, Any]]:
        """For each number of callers: the milliseconds of each step, and the cores that each caller keeps busy."""
        sessions, loads = [self._load(model, setting) for model in self._asked.models], []
        for callers in self._asked.callers:
            burnt = time.process_time()
            times = list(chain(*_side_by_side(partial(self._call, sessions, callers), callers)))
            burnt = time.process_time() - burnt
            seconds = sum(taken + self._pause_before(step) for step, taken in times)
            by_step = [mean(taken for step, taken in times if step == number) for number in range(len(self._steps))]
            loads.append({"ms": [1000 * each for each in by_step], "cores": burnt / seconds})
        return loads

    def _pause_before(self, step: int) -> float:
        return float(self._asked.models[self._steps[step][0]]["pause"])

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

    def _call(self, sessions: list[list[Any]], callers: int, caller: int) -> list[tuple[int, float]]:
        """Goes round all the steps, so that every setting does the same work. Each caller starts at another one."""
        first = caller * len(self._steps) // callers
        times: list[tuple[int, float]] = []
        end = time.perf_counter() + self._asked.seconds
        while time.perf_counter() < end and len(times) < _MOST_CALLS:
            for model, call in self._steps[first:] + self._steps[:first]:
                session = sessions[model][caller % len(sessions[model])]
                time.sleep(self._pause_before(call.number))
                started = time.perf_counter()
                session.run(call.outputs, call.feeds)
                times.append((call.number, time.perf_counter() - started))
        return times


def _side_by_side(job: Callable[[int], Any], number: int) -> list[Any]:
    start = Barrier(number)

    def once_all_are_there(place: int) -> Any:
        start.wait()
        return job(place)

    with ThreadPoolExecutor(number) as threads:
        return list(threads.map(once_all_are_there, range(number)))
