"""The policy that gives a session the setting that `tune` saved for its model."""

from __future__ import annotations

import os

from . import identity, option_calls, reverting, tuned
from .interruptions import is_from_a_signal_handler
from .logs import Log
from .names import CPU
from .records import as_dict
from .sessions import Policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .decision import Decision
    from .sessions import Request


class ApplyTunedSetting(Policy):
    intercepts_calls = True

    def __init__(self, onnxruntime: Any, decision: Decision, entries: list[dict[str, Any]]) -> None:
        self._onnxruntime, self._decision, self._entries = onnxruntime, decision, entries
        self._log = Log(onnxruntime)
        self._fallback = reverting.Fallback(onnxruntime, self._log)
        self._process_with_gpu: int | None = None
        option_calls.start_noting(onnxruntime.SessionOptions)

    def make(self, request: Request, session: Any, make: Any) -> bool:
        reverting.release(session)
        entry = identity.matching(self._entries, request.source) if request.source else None
        if entry is None or request.is_malformed:
            return False
        request.why_not_tuned = vars(session).get(reverting.NEVER_TUNED) or self._why_not(entry, request)
        if request.why_not_tuned:
            return False
        provider = entry["provider"]
        if provider != CPU and self._process_with_gpu not in (None, os.getpid()):
            self._fallback.give_up(entry, request, reverting.AFTER_A_FORK)
            return False
        try:
            with reverting.lock_for(provider), self._log.quiet(request.options, from_now_on=provider != CPU):
                make(self._providers_for(entry, request), None, enable_fallback=0)
            if provider not in request.got:
                raise RuntimeError(f"{provider} did not load")
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            self._fallback.give_up(entry, request, reverting.cause_of(error))
            return False
        if provider != CPU:
            self._process_with_gpu = os.getpid()
        request.tuned = entry
        reverting.watch(session, self._fallback, request, entry)
        return True

    def _why_not(self, entry: dict[str, Any], request: Request) -> str | None:
        if entry in self._fallback.failed:
            return "it has failed in this process"
        unusable = tuned.why_unusable(entry, self._decision)
        return unusable or tuned.why_left_alone(request, self._onnxruntime, self._decision)

    def _providers_for(self, entry: dict[str, Any], request: Request) -> list[Any]:
        """The program's own options for that provider hold, such as its `device_id` or a limit on memory."""
        provider, own = entry["provider"], dict(request.providers)
        options = {**as_dict(own.get(provider)), **as_dict(entry.get("options"))}
        providers = [(provider, tuned.with_tested_device(provider, options, self._decision))]
        return providers if provider == CPU else [*providers, CPU]
