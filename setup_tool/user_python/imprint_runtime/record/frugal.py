"""The recorder of a program that nobody has asked to tune, and that must hardly be slower for it."""

from __future__ import annotations

import os
import time
from typing import Any

from ..decision import Decision
from ..interruptions import ignoring
from ..sessions import Request
from ..tuned import identity
from . import tallies
from .recorder import Record
from .tallies import Tally

_SHARE, _AT_ANY_RATE = 0.015, 0.005  # that recording a model may take: of the model's own time, and in seconds
_LEAST_VARIED = 4  # calls that are looked at, whatever that takes
_INTERVAL = 1.0  # seconds between two writes of a tally


class FrugalRecord(Record):
    def __init__(self, onnxruntime: Any, decision: Decision, file: str, token: bytes) -> None:
        """It records into the folder of that file, for as long as the file has the token."""
        super().__init__(onnxruntime, decision, os.path.dirname(file))
        self._file, self._token = file, token

    def after(self, request: Request, session: Any) -> None:
        if self._is_open():
            super().after(request, session)

    def keep_call(self, tally: Tally, output_names: Any, feeds: Any, facts: dict[str, Any]) -> None:
        """Beyond its share of the time, it looks only at a call with larger or smaller shapes than any before."""
        seconds, known = tally.seconds, tally.ordinary_shapes
        allowed = _AT_ANY_RATE + _SHARE * (seconds["sessions"] + seconds["first_calls"] + seconds["later_calls"])
        if seconds["recording"] > allowed and tally.sample.seen >= _LEAST_VARIED:
            size_class = known.get(facts["shapes"])
            if size_class is None:
                sizes = tallies.sizes_of(feeds, with_values=False)
                if not tally.sample.would_take(sizes):
                    size_class = tally.note_ordinary(facts["shapes"], tallies.size_class(sizes))
            if size_class is not None:
                tally.calls_by_size[size_class] += 1
                return
        if self._is_open():
            super().keep_call(tally, output_names, feeds, facts)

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
        if is_due and self._is_open():
            tally.write()

    def _write_all(self) -> None:
        if self._is_open():
            super()._write_all()

    def _is_open(self) -> bool:
        """Once it is not, the folder may be a later recording's."""
        if not self.is_over:
            token = None
            with ignoring(OSError), open(self._file, "rb", buffering=0) as file:
                token = file.read(len(self._token))
            self.is_over = token != self._token
        return not self.is_over
