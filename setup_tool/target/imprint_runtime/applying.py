"""The policy that gives a session the setting that `tune` saved for its model, and takes it back if it fails."""

from __future__ import annotations

import _thread
import os
from contextlib import contextmanager, nullcontext

from . import identity, tuned
from .names import CPU, CUDA
from .output import warn
from .records import as_dict
from .sessions import OWN_MEMORY, Policy, intercept

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

    from .decision import Decision
    from .sessions import Request

_WARNING, _ERROR, _FATAL = 2, 3, 4  # ONNX Runtime's levels of logging

# A plugin's sessions can share one command queue, and crash the process if two threads use it at once.
_plugin_lock = _thread.RLock()
_inherited: list[object] = []  # a parent process's sessions: freeing them would call its driver


class ApplyTunedSetting(Policy):
    intercepts_calls = True

    def __init__(self, onnxruntime: Any, decision: Decision, entries: list[dict[str, Any]]) -> None:
        self._onnxruntime, self._decision, self._entries = onnxruntime, decision, entries
        self._class, self._create = onnxruntime.InferenceSession, onnxruntime.InferenceSession.__init__
        self._log = _Log(onnxruntime)
        self._failed: list[dict[str, Any]] = []  # entries
        self._process_with_gpu: int | None = None

    def make(self, request: Request, session: Any, make: Any) -> bool:
        entry = identity.matching(self._entries, request.source) if request.source else None
        if entry is None or request.is_malformed:
            return False
        request.why_not_tuned = self._why_not(entry, request)
        if request.why_not_tuned:
            return False
        provider = entry["provider"]
        if provider != CPU and self._process_with_gpu not in (None, os.getpid()):
            self.give_up(entry, request, "a forked process cannot use its parent's GPU")
            return False
        lock = nullcontext() if provider in (CPU, CUDA) else _plugin_lock
        try:
            with lock, self._log.quiet(request.options, from_now_on=provider != CPU):
                make(self._providers_for(entry, request), None, enable_fallback=0)
            if provider not in request.got:
                raise RuntimeError(f"{provider} did not load")
        except Exception as error:
            self.give_up(entry, request, _cause_of(error))
            return False
        if provider != CPU:
            self._process_with_gpu = os.getpid()
        request.tuned = entry
        intercept(session, _TunedSession(self, request, session, lock))
        return True

    def give_up(self, entry: dict[str, Any], request: Request, cause: str) -> None:
        """Later sessions of that model in this process do not try again."""
        request.why_not_tuned, request.tuned = cause, None
        if entry not in self._failed:
            self._failed.append(entry)
            warn(f"{request.name} runs as the program asked, and not with its tuned setting: {cause}.")

    def session_as_asked(self, request: Request) -> Any:
        session = self._class.__new__(self._class)
        self._create(session, request.source, request.options, *request.arguments(), **request.named)
        return session

    def available(self, names: list[str]) -> list[str]:
        return [name for name in names if name in (CPU, CUDA) or name in self._onnxruntime.get_available_providers()]

    def _why_not(self, entry: dict[str, Any], request: Request) -> str | None:
        if entry in self._failed:
            return "it has failed in this process"
        unusable = tuned.why_unusable(entry, self._decision)
        return unusable or tuned.why_left_alone(request, self._onnxruntime, self._decision)

    def _providers_for(self, entry: dict[str, Any], request: Request) -> list[Any]:
        """The program's own options for that provider hold, such as its `device_id` or a limit on memory."""
        provider, own = entry["provider"], dict(request.providers)
        options = {**as_dict(own.get(provider)), **as_dict(entry.get("options"))}
        providers = [(provider, tuned.with_tested_device(provider, options, self._decision))]
        return providers if provider == CPU else [*providers, CPU]


class _TunedSession:
    """Intercepts the calls of one session that has a tuned setting."""

    def __init__(self, policy: ApplyTunedSetting, request: Request, session: Any, lock: Any) -> None:
        self._policy, self._request, self._lock = policy, request, lock
        self._entry = request.tuned or {}
        self._process = os.getpid()
        self._as_asked: Any = None  # a session with the program's own providers, once one was needed
        self._is_tuned = True
        # Held so that it is freed under the lock.
        self._native = getattr(session, "_sess", None) if lock is _plugin_lock else None

    def __del__(self) -> None:
        self._free_native()

    def __call__(self, name: str, proceed: Any, session: Any, *arguments: Any, **named: Any) -> Any:
        if self._is_tuned and name == "get_providers":
            # Libraries warn, or raise an error, if one that they named is not listed. After the CPU it takes no node.
            asked = self._policy.available([provider for provider, _ in self._request.providers])
            return list(dict.fromkeys([*proceed(session), *asked]))
        if self._is_tuned:
            self._revert_if_unfit(name, session)
        if not self._is_tuned:
            return proceed(session, *arguments, **named)
        try:
            with self._lock:
                return proceed(session, *arguments, **named)
        except (ValueError, TypeError):  # from the checks of the arguments
            raise
        except Exception as error:
            cause = _cause_of(error)
        # If this fails too, the inputs are at fault: the program gets its usual error, and the setting stays.
        outputs = proceed(self._session_as_asked(), *arguments, **named)
        self._revert(session, cause)
        return outputs

    def _revert_if_unfit(self, name: str, session: Any) -> None:
        if self._process != os.getpid() and self._entry["provider"] != CPU:
            _inherited.append(dict(vars(session)))
            self._as_asked = None
            self._revert(session, "a forked process cannot use its parent's GPU")
        elif name in OWN_MEMORY:
            self._revert(session, f"the program calls {name}")

    def _session_as_asked(self) -> Any:
        if self._as_asked is None:
            self._as_asked = self._policy.session_as_asked(self._request)
        return self._as_asked

    def _revert(self, session: Any, cause: str) -> None:
        """The session takes over the other's insides. `set_providers` would leave other threads without any."""
        vars(session).update(vars(self._session_as_asked()))
        self._is_tuned = False
        self._free_native()
        self._policy.give_up(self._entry, self._request, cause)

    def _free_native(self) -> None:
        if self._native is not None and self._process == os.getpid():
            with self._lock:
                self._native = None


class _Log:
    """Keeps out of a program's stderr what only the tuned setting makes ONNX Runtime log."""

    def __init__(self, onnxruntime: Any) -> None:
        self._set_level = getattr(onnxruntime, "set_default_logger_severity", lambda level: None)
        self._level = _WARNING  # ONNX Runtime does not tell it, so the program's changes are noted

        def set_default_logger_severity(level: int) -> None:
            self._set_level(level)
            self._level = level

        onnxruntime.set_default_logger_severity = set_default_logger_severity

    @contextmanager
    def quiet(self, options: Any, *, from_now_on: bool) -> Iterator[None]:
        """A session keeps the level that it is made with. Some kernels warn of each new shape in the default log."""
        if self._level < _WARNING:  # the program wants details
            yield
            return
        has_own_level = getattr(options, "log_severity_level", None) == _WARNING
        self._set_level(_FATAL)
        if has_own_level:
            options.log_severity_level = _FATAL
        try:
            yield
            if from_now_on:
                self._level = max(self._level, _ERROR)
        finally:
            self._set_level(self._level)
            if has_own_level:
                options.log_severity_level = _WARNING


def _cause_of(error: Exception) -> str:
    """ONNX Runtime's own text has C++ signatures and the host's name."""
    import re

    text = " ".join(str(error).split())
    known = re.search(r"\bCU\w* failure[^;]*|Failed to allocate memory[\w ]*", text)
    return (known[0] if known else text[-200:]).strip(" .") or type(error).__name__
