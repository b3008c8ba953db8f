"""The recorder of a program that nobody has asked to tune, and that must hardly be slower for it."""

from __future__ import annotations

import math
import os
import time
from typing import Any, Callable

from ..decision import Decision
from ..interruptions import ignoring, is_from_a_signal_handler
from ..sessions import Request
from ..tuned import identity
from . import tallies
from .recorder import Record, shapes_of
from .tallies import Tally

_SHARE = 0.01  # of the program's time, that noting and copying calls may take
_CREDIT = 0.6  # seconds, whose share it may take at once
_LEAST_NOTED = 4  # of a model's calls, whatever that takes
_MOST_OUTLINES = 10_000
_INTERVAL = 1.0  # seconds between two writes of a tally


class FrugalRecord(Record):
    def __init__(self, onnxruntime: Any, decision: Decision, file: str, token: bytes) -> None:
        """It records into the folder of that file, for as long as the file has the token."""
        super().__init__(onnxruntime, decision, os.path.dirname(file))
        self._file, self._token, self._is_over = file, token, False
        self._next_due = -math.inf
        self._ordinary: dict[object, tuple[int, int]] = {}  # the shapes and size class of calls that are no extreme

    def after(self, request: Request, session: Any) -> None:
        if self._is_open():
            super().after(request, session)

    def note(self, use: dict[str, Any], change: Callable[[Tally], None]) -> None:
        started = time.perf_counter()
        if self._is_open():
            super().note(use, change)
        self._next_due = max(self._next_due, started - _CREDIT) + (time.perf_counter() - started) / _SHARE

    def is_due(self, tally: Tally) -> bool:
        is_early = tally.counts["later_calls"] < _LEAST_NOTED
        return not self._is_over and (is_early or time.perf_counter() > self._next_due)

    def count_call(self, tally: Tally, feeds: Any, seconds: float) -> bool:
        """It declines the largest and smallest so far, in shape or values. With no lock, threads can lose a count."""
        if self._is_over or tally.left_alone:
            return True
        try:  # `ignoring` would take as long as all the rest
            outline = tally, tallies.outline_of(feeds)
            known = self._ordinary.get(outline)
            if known is None:
                sizes = tallies.sizes_of(feeds)
                if tally.sample.would_take(sizes):
                    return False
                known = shapes_of(feeds), tallies.size_class(sizes)
                if len(self._ordinary) < _MOST_OUTLINES:
                    self._ordinary[outline] = known
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            return False
        shapes, size_class = known
        tally.add_call(seconds, shapes, is_first=False)
        tally.calls_by_size[size_class] += 1
        tally.unspanned += seconds
        self._process.latest_end += seconds  # so that the next pause has only what lay between the calls
        return True

    def _identity_of(self, source: identity.Source) -> dict[str, Any]:
        """A file is left for the tuner to hash."""
        if not source.path:
            return super()._identity_of(source)
        return {"size": source.size, "sha256": "", "data_files": {}, "path": source.path}

    def _keep_model(self, use: dict[str, Any], source: identity.Source) -> None:
        if not source.path:
            super()._keep_model(use, source)

    def _write_if_due(self, tally: Tally) -> None:
        """After 1, 2, 4, 8 and so on changes too, so that at most half of them are lost to a kill."""
        tally.changes += 1
        is_due = tally.changes & (tally.changes - 1) == 0 or time.monotonic() - tally.written > _INTERVAL
        if is_due:
            tally.write()

    def _write_all(self) -> None:
        if self._is_open():
            super()._write_all()

    def _is_open(self) -> bool:
        """Once it is not, the folder may be a later recording's."""
        if not self._is_over:
            token = None
            with ignoring(OSError), open(self._file, "rb", buffering=0) as file:
                token = file.read(len(self._token))
            self._is_over = token != self._token
        return not self._is_over
