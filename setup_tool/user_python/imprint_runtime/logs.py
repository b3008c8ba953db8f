"""What a program's stderr gets because of us. Its stdout gets nothing, since that may carry a protocol.

It gets our own lines, and nothing that only a tuned setting would make ONNX Runtime write. A tuned session's own log is
off. But some kernels, and a GPU that fails, write to the default log, so that is off too while one is made or runs.
"""

from __future__ import annotations

import _thread
import os
import sys
from contextlib import contextmanager
from typing import Any, Iterator

from .records import HOME, SITE

WARNING, FATAL = 2, 4  # ONNX Runtime's levels

level = WARNING  # the program's

_set_level: Any = None
_lock = _thread.RLock()
_silent: set[int] = set()  # the threads that are at a tuned session's work
_heard: set[int] = set()  # those that are making the program's sessions, which keep the level of that moment


def print_to_stderr(*values: object, **_: object) -> None:
    """Has the signature of `print`, so that it can stand in for it in one of ONNX Runtime's modules."""
    try:
        sys.stderr.write(" ".join(map(str, values)) + "\n")
    except (AttributeError, OSError, ValueError):  # a program may have no stderr
        return


def warn(message: str) -> None:
    """A model's name can hold anything, and must not steer a terminal."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)
    print_to_stderr(f"imprint-setup: {text}")


def command(words: str) -> str:
    """One of our commands, for our environment. Under `uv run --with`, the program's own is a temporary one."""
    environment, python = os.path.dirname(HOME), sys.executable
    if os.path.isfile(os.path.join(environment, "pyvenv.cfg")):
        python = os.path.join(environment, "Scripts\\python.exe" if sys.platform == "win32" else "bin/python")
    if " " in python:
        python = f'"{python}"'
    if os.path.isdir(os.path.join(SITE, "setup_tool")):  # an application's install does not put the command on PATH
        return f"`{python} -m setup_tool {words} --python {python}`"
    return f"`imprint-setup {words} --python {python}`"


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
