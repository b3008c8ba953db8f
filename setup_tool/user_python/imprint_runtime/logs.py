"""Keeps out of ONNX Runtime's default log what only a tuned setting would write there.

A tuned session's own log is off. But some kernels, and a GPU that fails, write to the default log, so that is off too
while a tuned session is made or runs on a GPU.
"""

from __future__ import annotations

import _thread
import os
from contextlib import ExitStack, contextmanager

from .interruptions import ignoring

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

WARNING, FATAL = 2, 4  # ONNX Runtime's levels

level = WARNING  # the program's

_set_level: Any = None
_lock = _thread.RLock()
_silent: set[int] = set()  # the threads that are at a tuned session's work
_heard: set[int] = set()  # those that are making the program's sessions, which keep the level of that moment


def start(set_level: Any) -> None:
    global _set_level
    _set_level = set_level
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_other_threads)


def note_level(severity: int) -> None:
    global level
    level = int(severity)
    _apply()


def note_callback(callback: object, severity: int = WARNING) -> None:
    if callback is not None:
        note_level(severity)


def silently(function: Any, *arguments: Any, **named: Any) -> Any:
    """It is no context manager, since that would take as long again in each call."""
    thread = _thread.get_ident()
    try:
        _silent.add(thread)
        _apply()
        return function(*arguments, **named)
    finally:
        _silent.discard(thread)
        _apply()


@contextmanager
def at_the_programs_level() -> Iterator[None]:
    thread = _thread.get_ident()
    try:
        _heard.add(thread)
        if _silent:
            _apply()
        yield
    finally:
        _heard.discard(thread)


@contextmanager
def without_stderr() -> Iterator[None]:
    """A plugin's own libraries write there as they start. Where other threads may be writing too, nothing is hidden."""
    with ExitStack() as stack:
        if not _thread._count():
            with ignoring(OSError):
                stderr = os.dup(2)
                stack.callback(os.close, stderr)
                stack.callback(os.dup2, stderr, 2)
                os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 2)
        yield


def _apply() -> None:
    if _set_level:
        with _lock:
            _set_level(FATAL if _silent and not _heard else level)


def _forget_other_threads() -> None:
    global _lock
    _lock = _thread.RLock()
    _heard.clear()
    if _silent:
        _silent.clear()
        _apply()
