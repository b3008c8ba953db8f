"""Watches a session that has a tuned setting, and gives it the program's own providers if the setting fails."""

from __future__ import annotations

import _thread
import os
from contextlib import nullcontext

from . import identity
from .arenas import SkipGpuArenas
from .interruptions import is_from_a_signal_handler
from .names import CPU, CUDA, ON_CUDA
from .output import warn
from .records import as_dict
from .sessions import LISTINGS, OWN_MEMORY, NotPickled, intercept

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .logs import Log
    from .sessions import Request

AFTER_A_FORK = "a forked process cannot use its parent's GPU"
NEVER_TUNED = "_imprint_never_tuned"  # an attribute of a session, which says why
_OWNER = "_imprint_owner"  # another
_BAD_ARGUMENTS = ("Got invalid dimensions", "Invalid rank", "Invalid input", "Invalid output", "Unexpected input")

# A plugin's sessions can share one command queue, and crash the process if two threads use it at once.
_plugin_lock = _thread.RLock()
_reverting_locks: dict[int, Any] = {}  # by process, since a fork can copy a lock that another thread holds


class Fallback:
    """The way back from a tuned setting, for all sessions of a process."""

    def __init__(self, onnxruntime: Any, log: Log) -> None:
        self._onnxruntime, self._class = onnxruntime, onnxruntime.InferenceSession
        self.skip_gpu_arenas = SkipGpuArenas(log)
        self.failed: list[dict[str, Any]] = []  # entries

    def give_up(self, entry: dict[str, Any], request: Request, cause: str) -> None:
        """Later sessions of that model in this process do not try again."""
        request.why_not_tuned, request.tuned = cause, None
        if entry not in self.failed:
            self.failed.append(entry)
            warn(f"{request.name} runs as the program asked, and not with its tuned setting: {cause}.")

    def session_as_asked(self, request: Request, cause: str) -> Any:
        """A second session, as the program would have had it untuned. The other policies apply to it."""
        session = self._class.__new__(self._class)
        vars(session)[NEVER_TUNED] = cause
        session.__init__(request.source, request.options, *request.arguments(), **request.named)
        intercept(session, self.skip_gpu_arenas)  # the program may have seen the tuned session's GPU
        return session

    def available(self, names: list[str]) -> list[str]:
        return [name for name in names if name in (CPU, CUDA) or name in self._onnxruntime.get_available_providers()]


def lock_for(provider: str) -> Any:
    """To hold while a session on that provider is made, run or freed."""
    return nullcontext() if provider in (CPU, CUDA) else _plugin_lock


def watch(session: Any, fallback: Fallback, request: Request, entry: dict[str, Any]) -> None:
    vars(session)[_OWNER] = _Owner(session, entry["provider"])
    intercept(session, fallback.skip_gpu_arenas)
    intercept(session, _Watcher(fallback, request, entry))


def release(session: Any) -> None:
    """For a session that no longer has the setting that it was watched for."""
    vars(session).pop(_OWNER, None)


class _Owner(NotPickled):
    """Has the last references to a session's native objects, being its last attribute. So it decides how they go."""

    def __init__(self, session: Any, provider: str) -> None:
        self._attributes = list(vars(session).values())
        self._lock, self._process = lock_for(provider), os.getpid()
        # `__del__` can run so late that it finds no module.
        self._getpid = os.getpid
        self._keep_for_ever = None if provider == CPU else _increment_of_references()

    def __del__(self) -> None:
        if self._getpid() == self._process:
            with self._lock:
                self._attributes.clear()
        elif self._keep_for_ever:  # freeing them would call the parent process's driver
            self._keep_for_ever(self._attributes)


class _Watcher:
    """Intercepts the calls of one session."""

    def __init__(self, fallback: Fallback, request: Request, entry: dict[str, Any]) -> None:
        self._fallback, self._request, self._entry = fallback, request, entry
        self._lock, self._process = lock_for(entry["provider"]), os.getpid()
        self._as_asked: dict[int, Any] = {}  # by process: a session with the program's own providers
        self._has_shown_cuda = False  # to a program that did not ask for it

    def __call__(self, name: str, proceed: Any, session: Any, *arguments: Any, **named: Any) -> Any:
        if name in LISTINGS:
            self._has_shown_cuda = self._entry["provider"] == CUDA and CUDA not in self._request.asked
            return self._with_those_asked_for(proceed(session))
        if self._process != os.getpid() and self._entry["provider"] != CPU:
            self._revert(session, AFTER_A_FORK)
        elif name in OWN_MEMORY:
            if self._has_shown_cuda:  # the program may bind the GPU's memory, which its own providers cannot reach
                return proceed(session, *arguments, **named)
            self._revert(session, f"the program calls {name}")
        if not self._request.tuned:
            return proceed(session, *arguments, **named)

        try:
            with self._lock:
                return proceed(session, *arguments, **named)
        except Exception as error:
            cause = cause_of(error)
            if is_from_a_signal_handler(error) or _is_from_checking_arguments(error) or not self._can_load_again():
                raise
        # If this fails too, the inputs are at fault: the program gets its usual error, and the setting stays.
        outputs = proceed(self._session_as_asked(cause), *arguments, **named)
        self._revert(session, cause)
        return outputs

    def _with_those_asked_for(self, listing: Any) -> Any:
        """Libraries warn, or fail, if a provider that they named is missing. After the CPU it takes no node."""
        asked = self._fallback.available([provider for provider, _ in self._request.providers])
        missing = [provider for provider in asked if provider not in listing]
        if isinstance(listing, dict):
            return {**listing, **{provider: self._options_asked_for(provider) for provider in missing}}
        return [*listing, *missing]

    def _options_asked_for(self, provider: str) -> dict[str, str]:
        """The program's options for a provider, as text, and the `device_id` that libraries expect to find."""
        options = {}
        if provider in ON_CUDA:
            options["device_id"] = "0"
        for name, value in as_dict(dict(self._request.providers)[provider]).items():
            options[name] = str(int(value) if isinstance(value, bool) else value)
        return options

    def _can_load_again(self) -> bool:
        """The program may have deleted the model's file, or put another model in its place."""
        return identity.matching([self._entry], self._request.source) is not None

    def _session_as_asked(self, cause: str) -> Any:
        with _reverting_lock():
            if os.getpid() not in self._as_asked:
                self._as_asked[os.getpid()] = self._fallback.session_as_asked(self._request, cause)
            return self._as_asked[os.getpid()]

    def _revert(self, session: Any, cause: str) -> None:
        """Copies the attributes of an untuned session into this one, in one step.

        `set_providers` would first empty them, and a call from another thread would fail meanwhile.
        """
        with _reverting_lock():
            if self._request.tuned and self._can_load_again():
                vars(session).update(vars(self._session_as_asked(cause)))
                release(session)
                self._fallback.give_up(self._entry, self._request, cause)


def _reverting_lock() -> Any:
    return _reverting_locks.setdefault(os.getpid(), _thread.RLock())


def _increment_of_references() -> Any:
    import ctypes

    return ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def _is_from_checking_arguments(error: Exception) -> bool:
    """The checks of inputs and outputs come before any node runs, and are the same on every provider."""
    if type(error).__name__ == "InvalidArgument":
        return any(f"INVALID_ARGUMENT : {start}" in str(error) for start in _BAD_ARGUMENTS)
    return isinstance(error, (ValueError, TypeError))


def cause_of(error: Exception) -> str:
    """ONNX Runtime's own text has C++ signatures and the host's name."""
    import re

    text = " ".join(str(error).split())
    known = re.search(r"\bCU\w* failure[^;]*|Failed to allocate memory[\w ]*", text)
    cause = known[0] if known else re.sub(r".*(::\S*|was false\.)", "", text)
    return cause[:200].strip(" .") or type(error).__name__
