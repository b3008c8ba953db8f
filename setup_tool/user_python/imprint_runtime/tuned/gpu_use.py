"""Whether this process can run a tuned setting on a GPU now, given its forks and its program's own sessions.

A forked process cannot use its parent's GPU, nor free what lies there. A plugin's sessions can share one command
queue, and crash the process if two threads use it at once. So tuned ones take turns, and give way for good once the
program makes a session of its own there.
"""

from __future__ import annotations

import _thread
import os
import weakref
from contextlib import contextmanager, nullcontext

from ..names import CPU, CUDA

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

plugin_lock = _thread.RLock()  # held while a tuned session on a plugin is made, run or freed

_starter: int | None = None  # the process that started a GPU for a tuned session
_is_plugin_the_programs = False
_natives: weakref.WeakSet[Any] = weakref.WeakSet()  # of tuned sessions on a GPU
_natives_on_plugins: list[Any] = []  # held here, so that they are freed only under the lock


def is_plugin(provider: str) -> bool:
    return provider not in (CPU, CUDA)


def why_out_of_reach(provider: str) -> str | None:
    if provider == CPU:
        return None
    if _starter is not None and _starter != os.getpid():
        return "a forked process cannot use its parent's GPU"
    if _is_plugin_the_programs and provider != CUDA:
        return f"the program uses {provider} itself"
    return None


@contextmanager
def turn_on(provider: str) -> Iterator[None]:
    """For the making of a session on a GPU. One that fails may have started the GPU too."""
    global _starter
    with plugin_lock if is_plugin(provider) else nullcontext():
        why = why_out_of_reach(provider)
        if why:
            raise RuntimeError(why)
        _starter = os.getpid()
        if is_plugin(provider):
            free_unused()
        yield


def keep(native: Any, provider: str) -> None:
    _natives.add(native)
    if is_plugin(provider):
        _natives_on_plugins.append(native)


def leave_plugins_to_the_program() -> None:
    """Waits for a tuned call that is under way."""
    global _is_plugin_the_programs
    with plugin_lock:
        _is_plugin_the_programs = True


def free_unused() -> None:
    """Frees the natives on plugins that nothing else holds. An input's description, for one, holds its session."""
    with plugin_lock:
        if _is_plugin_the_programs:
            return
        references = list(map(weakref.ref, _natives_on_plugins))
        _natives_on_plugins.clear()
        _natives_on_plugins.extend(filter(None, (reference() for reference in references)))


def _after_a_fork() -> None:
    global plugin_lock
    plugin_lock = _thread.RLock()
    natives = list(_natives)
    if natives:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(natives))  # so that not even the process's end frees them


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_a_fork)
