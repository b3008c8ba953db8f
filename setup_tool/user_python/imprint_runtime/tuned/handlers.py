"""Lets a handler make a session's plain calls, and nothing else.

All else that a session does goes through its native objects, whichever method the program calls. To touch one of
those makes the handler hand the session over first, so the program only ever holds natives that it asked for.
"""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any, Collection

from .. import logs, option_calls, records
from ..decision import Decision
from ..interruptions import ignoring
from ..sessions import NEVER_TUNED, Policy, Request
from . import session_options
from .identity import Digests, Source

SHRINK = "memory.enable_memory_arena_shrinkage"  # fastembed asks for it, of each arena that it expects
_ADD_ENTRY = "add_run_config_entry"
HANDLER = "_imprint_handler"  # an attribute of a session. `copy.copy` gives the copy the same handler
_NATIVES = ("_sess", "_input_meminfos", "_output_meminfos", "_input_epdevices")
OF_ITS_PROVIDERS = (*_NATIVES, "_providers", "_provider_options", "_enable_fallback")
_UNBOUND = "_imprint_unbound"  # an attribute of an IOBinding


class Handler:
    def run(self, method: Any, session: Any, output_names: Any, feeds: Any, run_options: Any) -> Any:
        """`method` is ONNX Runtime's `run` or `run_with_ort_values`."""
        raise NotImplementedError

    def hand_over(self, session: Any, why: str) -> None:
        """Gives the session the natives that the program asked for."""
        raise NotImplementedError

    @property
    def provider(self) -> str:
        """Where its calls run."""
        raise NotImplementedError

    def __reduce__(self) -> Any:
        """A subclass of the session may pickle its `__dict__`, and then gets an empty tuple for this."""
        return tuple, ()


class HandlingPolicy(Policy):
    """One that gives sessions handlers: to apply a tuned setting, or to record them."""

    def __init__(self, onnxruntime: Any, decision: Decision) -> None:
        super().__init__(onnxruntime, decision)
        self._digests = Digests(records.data_folder(records.HOME))
        option_calls.start_for_handlers(onnxruntime)
        base = next(kind for kind in onnxruntime.InferenceSession.__mro__ if "run" in vars(kind))
        if not isinstance(vars(base).get(_NATIVES[0]), property):  # as after the other policy, or a reload
            for name in _NATIVES:
                setattr(base, name, _native(name))
            _wrap_runs(base)
            _bind_on_first_use(onnxruntime.IOBinding, onnxruntime.InferenceSession)


def source_of(request: Request, session: Any) -> Source | None:
    """None for what is no model, and for a session of our own."""
    if vars(session).get(NEVER_TUNED):
        return None
    with ignoring(OSError):  # the working folder has been deleted
        if isinstance(request.model, str):
            return Source(request.model)
        if request.content:
            return Source(request.content, session_options.data_folder_of(request.options))
    return None


def handler_of(session: Any) -> Handler | None:
    return getattr(session, "__dict__", {}).get(HANDLER) or None


def provider_of(session: Any) -> str:
    handler = handler_of(session)
    return handler.provider if handler else str(session.get_providers()[0])


def call(method: Any, session: Any, output_names: Any, feeds: Any, run_options: Any) -> Any:
    handler = session.__dict__.get(HANDLER)
    if handler:
        return handler.run(method, session, output_names, feeds, run_options)
    return method(session, output_names, feeds, run_options)


def why_not_plain(feeds: Any, run_options: Any, initializers: Collection[str], has_cuda: bool) -> str | None:
    """Why only the program's own providers can make this call. `has_cuda` is about those."""
    for name, value in feeds.items() if hasattr(feeds, "items") else ():
        if name in initializers:
            return "a call overrides the model's weights"
        if not (hasattr(value, "shape") or isinstance(value, (list, dict))):  # None, for one, crashes a GPU's provider
            return f"a call has {type(value).__name__} as an input"
        if hasattr(value, "device_name") and value.device_name() != "cpu":
            return "a call has values in a GPU's memory"
    if run_options is None:
        return None
    calls = option_calls.calls_on(run_options)
    if calls is None or calls.keys() - {_ADD_ENTRY} or calls.get(_ADD_ENTRY, {}).keys() - {SHRINK}:
        return "a call's RunOptions have an adapter or an entry that was not measured"
    if 0 <= run_options.log_severity_level < logs.WARNING:
        return "a call asks for a detailed log"
    if "gpu" in arenas_to_shrink(run_options) and not has_cuda:
        return "a call asks to free the memory of a GPU that it does not have"
    return None


def arenas_to_shrink(run_options: Any) -> str:
    return str((option_calls.calls_on(run_options) or {}).get(_ADD_ENTRY, {}).get(SHRINK, ""))


def _native(name: str) -> property:
    def get(session: Any) -> Any:
        handler = session.__dict__.get(HANDLER)
        if handler:
            user = sys._getframe(1).f_code.co_name
            if user.startswith("_validate"):  # a step of the method that the program has called
                user = sys._getframe(2).f_code.co_name
            handler.hand_over(session, "it uses I/O binding" if "binding" in user else f"it uses {user}")
        try:
            return session.__dict__[name]
        except KeyError:
            raise AttributeError(f"{type(session).__name__!r} object has no attribute {name!r}") from None

    def assign(session: Any, value: Any) -> None:
        session.__dict__.pop(HANDLER, None)
        session.__dict__[name] = value

    def delete(session: Any) -> None:
        session.__dict__.pop(HANDLER, None)
        del session.__dict__[name]

    return property(get, assign, delete)


def _wrap_runs(base: Any) -> None:
    plain_run, plain_run_with_ort_values = base.run, base.run_with_ort_values

    @wraps(plain_run)
    def run(self: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        return call(plain_run, self, output_names, input_feed, run_options)

    @wraps(plain_run_with_ort_values)
    def run_with_ort_values(self: Any, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        return call(plain_run_with_ort_values, self, output_names, input_dict_ort_values, run_options)

    base.run, base.run_with_ort_values = run, run_with_ort_values


def _bind_on_first_use(binding_class: Any, session_class: Any) -> None:
    """optimum makes an IOBinding for each session, used or not."""
    bind = binding_class.__init__

    @wraps(bind)
    def init(self: Any, session: Any) -> None:
        handler = handler_of(session)
        if handler:
            vars(self)[_UNBOUND] = handler  # and not the session, which may get other providers meanwhile
        else:
            bind(self, session)

    def get_missing(self: Any, name: str) -> Any:
        handler = vars(self).get(_UNBOUND)
        if handler and not name.startswith("__"):
            session, bound = session_class.__new__(session_class), binding_class.__new__(binding_class)
            handler.hand_over(session, "it uses I/O binding")
            vars(session).pop(HANDLER, None)
            bind(bound, session)
            vars(self).update(vars(bound))
            vars(self).pop(_UNBOUND, None)
        return object.__getattribute__(self, name)

    binding_class.__init__, binding_class.__getattr__ = init, get_missing
