"""Decides when the smoke test's child starts, so that the driver is up when the last wheel has arrived."""

import time
from collections.abc import Callable

from ..messages import Event

_LEAD = 3.0  # seconds. The child holds some of the GPU's memory, so it does not wait through a long download.


class HeadStart:
    """Follows one download, and calls `start` on each progress event once the end is near."""

    def __init__(self, start: Callable[[], None]) -> None:
        self.start = start
        self._first: tuple[float, int] | None = None  # the time, and the bytes that were there

    def follow(self, event: Event) -> None:
        if event.kind != "download" or event.total is None:
            return
        if self._first is None:
            self._first = time.monotonic(), event.done
        began, resumed_at = self._first
        if is_near_its_end(event.done - resumed_at, event.total - event.done, time.monotonic() - began):
            self.start()


def is_near_its_end(received: int, left: int, seconds: float) -> bool:
    """Whether what is left arrives within the lead, at the speed so far."""
    return received > 0 and left * seconds <= received * _LEAD
