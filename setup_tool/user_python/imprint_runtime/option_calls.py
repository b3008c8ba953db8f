"""Notes the calls that a program makes on its options, since ONNX Runtime cannot list all that they were given."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import wraps
from typing import Any, Callable
from weakref import WeakKeyDictionary

from . import logs
from .sessions import named_like

SET_SEED, SET_THREAD_POOL = "set_seed", "set_global_thread_pool_sizes"
CANCEL_LOAD = "set_load_cancellation_flag"  # a method of SessionOptions, whose flag cannot be read

functions_called: set[str] = set()  # of those two
originals: dict[str, Any] = {}  # the functions that were replaced, by name

_calls: WeakKeyDictionary[Any, dict[str, dict[str, Any]]] = WeakKeyDictionary()
_followers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by options of ours: the program's that they copy


def start(onnxruntime: Any) -> None:
    """For all that decides a session's threads."""
    if SET_THREAD_POOL not in originals:
        _note_methods(onnxruntime.SessionOptions)
        _note_function(onnxruntime, SET_THREAD_POOL, lambda *_, **__: functions_called.add(SET_THREAD_POOL))


def start_for_handlers(onnxruntime: Any) -> None:
    """Also for what a session on another provider has to follow: a call's options, the seed and the log."""
    start(onnxruntime)
    if SET_SEED in originals:
        return
    _note_methods(onnxruntime.RunOptions)
    _pass_on_terminate(onnxruntime.RunOptions)
    _note_function(onnxruntime, SET_SEED, lambda *_, **__: functions_called.add(SET_SEED))
    _note_function(onnxruntime, "set_default_logger_severity", logs.note_level)
    _note_function(onnxruntime, "set_default_logger_callback", logs.note_callback)
    logs.start(originals["set_default_logger_severity"])


def calls_on(options: Any) -> dict[str, dict[str, Any]] | None:
    """For each method that was called, the values that it set by key. None for options that we did not see made."""
    try:
        return _calls.get(options)
    except TypeError:  # it is not even an options object
        return None


def inherit(session: Any, options: Any) -> None:
    """A session's own copy of its options has all that the program's had. insightface makes more sessions with it."""
    its_own, calls = vars(session).get("_sess_options"), {} if options is None else calls_on(options)
    if its_own is not None and calls is not None and calls_on(its_own) is None:
        _calls[its_own] = snapshot(calls)


def snapshot(calls: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Another thread may add a call meanwhile, as when it cancels a load."""
    return {method: dict(values) for method, values in dict(calls).items()}


def is_load_cancelled(options: Any) -> bool:
    return bool((calls_on(options) or {}).get(CANCEL_LOAD, {}).get("flag"))


def cancel_with(programs: Any, ours: Any) -> None:
    """Another thread cancels a load or a call through the program's options, and may have since they were copied."""
    _followers[ours] = programs
    if hasattr(programs, "terminate"):
        ours.terminate = programs.terminate
    elif is_load_cancelled(programs):
        ours.set_load_cancellation_flag(True)


def _followers_of(programs: Any) -> list[Any]:
    alive = filter(None, (reference() for reference in _followers.keyrefs()))
    return [ours for ours in alive if _followers.get(ours) is programs]


def _pass_on_terminate(kind: Any) -> None:
    terminate = kind.terminate

    def set_terminate(self: Any, value: bool) -> None:
        terminate.fset(self, value)
        for ours in _followers_of(self):
            terminate.fset(ours, value)

    kind.terminate = property(terminate.fget, set_terminate, doc=terminate.__doc__)


def _note_methods(kind: Any) -> None:
    for name in dir(kind):
        is_a_change = not name.startswith(("_", "get_", "has_")) and callable(getattr(kind, name))
        if is_a_change or name == "__init__":
            setattr(kind, name, _noting(name, getattr(kind, name)))


def _noting(name: str, method: Any) -> Any:
    @wraps(method)
    def noting(self: Any, *arguments: Any, **named: Any) -> Any:
        result = method(self, *arguments, **named)
        if name == "__init__":
            with suppress(TypeError):  # a subclass need not be hashable
                _calls[self] = {}
        elif calls_on(self) is not None:
            values = _calls[self].setdefault(name, {})
            if name == CANCEL_LOAD:
                values["flag"] = any([*arguments, *named.values()])
                for ours in _followers_of(self):
                    method(ours, *arguments, **named)
            elif list(map(type, arguments)) in ([str, str], [str, int]):
                values[arguments[0]] = arguments[1]
            else:
                _calls[self].setdefault(f"{name}(...)", {})  # which nothing can repeat
        return result

    return noting


def _note_function(onnxruntime: Any, name: str, note: Callable[..., None]) -> None:
    original = originals[name] = getattr(onnxruntime, name, None)
    if original is None:  # an older release
        return

    def noting(*arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        note(*arguments, **named)
        return result

    noting.__name__ = name
    for module in (onnxruntime, sys.modules.get("onnxruntime.capi._pybind_state")):
        if getattr(module, name, None) is original:
            setattr(module, name, named_like(original, noting))
