"""What one process has counted of one way of using a model. `tune` adds these up.

The file is written as the program goes, since a worker is often killed. It is overwritten in place, which a full disk
allows.
"""

from __future__ import annotations

import json
import os
import time
from collections import deque

from .interruptions import ignoring
from .sampling import Sample

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SUFFIX = ".tally"
_WRITTEN_AT_ONCE = 2000  # changes. After those, the file is written at intervals and at exit
_INTERVAL = 0.1
_MOST_SHAPES = 10_000
_LATEST = 64
_FLAGS = ("left_alone", "bound", "lacks_extremes", "has_forked", "has_begun")


class Tally:
    def __init__(self, folder: str, use: dict[str, Any]) -> None:
        self.use = use
        self.counts = dict.fromkeys(("sessions", "replacements", "first_calls", "later_calls", "new_shapes"), 0)
        self.counts["untuned_calls"] = 0
        self.seconds = dict.fromkeys(("sessions", "first_calls", "later_calls", "recording"), 0.0)
        self.left_alone: str | None = None  # why the model must keep its providers
        self.bound: str | None = None  # that kept a call from being copied
        self.lacks_extremes = False  # for that, its largest or its smallest call is missing
        self.has_forked = False  # its process, since the model was loaded
        self.has_begun = False  # a call
        self.sample = Sample()
        self.sessions_alive = 0
        self._path = os.path.join(folder, os.urandom(8).hex() + SUFFIX)
        self._shapes: set[int] = set()
        self._latest: deque[bool] = deque(maxlen=_LATEST)  # whether each later call had a new shape
        self._changes, self._written, self._length = 0, 0.0, 0

    @property
    def flags(self) -> dict[str, Any]:
        """A change to one of these is written at once."""
        return {name: getattr(self, name) for name in _FLAGS}

    def add_session(self, seconds: float) -> None:
        if self.sessions_alive < self.counts["sessions"] - self.counts["replacements"]:
            self.counts["replacements"] += 1  # of one that the program has dropped
        self.sessions_alive += 1
        self.counts["sessions"] += 1
        self.seconds["sessions"] += seconds

    def add_call(self, seconds: float, shapes: int, is_first: bool) -> bool:
        """Returns whether the shapes are new."""
        is_new = shapes not in self._shapes
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shapes)
        kind = "first_calls" if is_first else "later_calls"
        self.counts[kind] += 1
        self.seconds[kind] += seconds
        if not is_first:
            self.counts["new_shapes"] += is_new
            self._latest.append(is_new)
        return is_new

    def write_if_due(self) -> None:
        self._changes += 1
        if self._changes <= _WRITTEN_AT_ONCE or time.monotonic() - self._written > _INTERVAL:
            self.write()

    def write(self) -> None:
        self._written = time.monotonic()
        latest = list(self._latest)[len(self._latest) // 2 :]  # early on, every shape is new
        content = {
            **self.use,
            "counts": self.counts,
            "seconds": self.seconds,
            "latest": {"calls": len(latest), "new_shapes": sum(latest)},
            **self.flags,
        }
        data = json.dumps(content).encode().ljust(self._length)
        self._length = len(data)
        with ignoring(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, data)
            finally:
                os.close(descriptor)
