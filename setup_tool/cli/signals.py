"""Turns a request to stop into an exception, so that the run undoes itself on the way out."""

import signal
from types import FrameType

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class Interrupted(BaseException):
    """Not KeyboardInterrupt, which click would catch."""


class Terminated(Interrupted):
    """By SIGTERM, which is how a service is asked to stop."""


def install() -> None:
    for number in _STOPS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
            signal.signal(number, _stop)


def _stop(number: int, frame: FrameType | None) -> None:
    for each in _STOPS:  # a second Ctrl-C must not cut the undoing short
        signal.signal(each, signal.SIG_IGN)
    raise Terminated if number == signal.SIGTERM else Interrupted
