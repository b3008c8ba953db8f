"""Tells our own errors from those that a program's signal handler raises, as a time limit does, while our code runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


def is_from_a_signal_handler(error: BaseException) -> bool:
    """A handler is known by its argument: Python gives it the frame that it interrupts."""
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        interrupted, traceback = traceback.tb_frame, traceback.tb_next
        for value in list(traceback.tb_frame.f_locals.values()):
            arguments = value if type(value) is tuple else (value,)
            if any(argument is interrupted for argument in arguments):
                return True
    return False


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but the program gets what its handlers raise."""
    try:
        yield
    except kinds as error:
        if is_from_a_signal_handler(error):
            raise
