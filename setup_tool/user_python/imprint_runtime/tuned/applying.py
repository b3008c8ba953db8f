"""The policy that gives a session the setting that `tune` saved for its model."""

from __future__ import annotations

from functools import partial
from typing import Any

from .. import logs, output, records
from ..decision import Decision
from ..interruptions import ignoring, is_from_a_signal_handler
from ..names import CUDA
from ..sessions import NEVER_TUNED, Policy, Request
from . import gpu_use, handlers, identity, session_options, store
from .guarded_session import GuardedSession
from .identity import Source
from .own_session import ModelFiles, OwnSession, what_its_providers_tell
from .session import TunedSession, cause_of, pass_on_cancellation
from .session_options import NotCopiedError
from .setting import Setting


class _NotTunedError(Exception):
    """Its argument says why, although the model has an entry."""


class ApplyTunedSetting(Policy):
    def __init__(self, onnxruntime: Any, decision: Decision, entries: list[dict[str, Any]], home: str) -> None:
        self._onnxruntime, self._decision, self._entries = onnxruntime, decision, entries
        self._digests = identity.Digests(records.data_folder(home))
        self._failed: list[dict[str, Any]] = []  # entries, which later sessions of this process do not try again
        session_options.start(onnxruntime)
        handlers.install(onnxruntime)
        pass_on_cancellation(onnxruntime.RunOptions)

    def before(self, request: Request) -> None:
        chooses_devices = hasattr(request.options, "has_providers") and request.options.has_providers()
        if chooses_devices or any(name in request.asked for name in store.plugins_of(self._decision)):
            gpu_use.leave_plugins_to_the_program()

    def make(self, request: Request, session: Any) -> bool:
        source = store.source_of(request)
        if source is None or vars(session).get(NEVER_TUNED):
            return False
        alike = identity.of_this_size(self._entries, source)
        if not alike:
            return False
        try:
            self._tune(request, session, source, alike)
        except (_NotTunedError, NotCopiedError) as error:
            request.why_not_tuned = str(error)
        return request.tuned is not None

    def after(self, request: Request, session: Any) -> None:
        session_options.inherit(session, request.options)

    def _tune(self, request: Request, session: Any, source: Source, alike: list[dict[str, Any]]) -> None:
        copy = store.copy_of(request, session, self._onnxruntime, self._decision)
        conditions = session_options.conditions_of(copy, request.copied_providers())
        files = None
        with ignoring(OSError):  # the session that the program asked for will say what is wrong with its file
            # Their stamps are taken before their digests, and checked again after they are loaded.
            files = ModelFiles(source, {name for entry in alike for name in entry.get("data_files", ())})
        entry, why_not = store.entry_for(alike, source, conditions, self._decision, self._digests)
        if why_not:
            raise _NotTunedError(why_not)
        if entry and files:
            self._give_setting(request, session, entry, copy, files)

    def _give_setting(
        self, request: Request, session: Any, entry: dict[str, Any], copy: dict[str, Any], files: ModelFiles
    ) -> None:
        why_not = self._why_not(entry, request)
        if why_not:
            raise _NotTunedError(why_not)
        told = self._ask_its_providers(request)
        request.providers = list(request.granted())  # ONNX Runtime has warned of any others, and must not do so twice
        setting = Setting.of(entry)
        setting = setting.over(Setting(setting.provider, dict(request.granted()).get(setting.provider, {})))
        try:
            inner = self._session_with(store.on_tested_gpu(setting, self._decision), entry, files.source, copy)
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            self._failed.append(entry)
            raise _NotTunedError(cause_of(error)) from None
        if not files.are_in_place():
            raise _NotTunedError("its files changed while they were read")

        own = OwnSession(self._onnxruntime, request, copy, files, entry)
        on_end = partial(self._on_end, entry, request.name)
        attributes = {**vars(inner.session), **told, **self._as_the_program_gave(request, copy)}
        del attributes[NEVER_TUNED]
        vars(session).update(attributes)
        vars(session)[handlers.HANDLER] = TunedSession(inner, own, CUDA in request.got, on_end)
        request.tuned = Setting.of(entry)

    def _why_not(self, entry: dict[str, Any], request: Request) -> str | None:
        if entry in self._failed:
            return "it has failed in this process"
        if entry["is_random"] and session_options.SET_SEED in session_options.functions_called:
            return store.IS_SEEDED
        is_a_move = entry["provider"] not in [name for name, _ in request.providers]
        if is_a_move and not entry["moves"]:
            return f"it is only for sessions that name {entry['provider']}"
        if is_a_move and entry["provider"] == CUDA:
            for sign in gpu_use.fork_signs():
                if sign not in entry["fork_signs"]:
                    return f"this program uses {sign}, and a child that it forks would lose CUDA. Tune it too"
        return gpu_use.why_out_of_reach(entry["provider"])

    def _ask_its_providers(self, request: Request) -> dict[str, Any]:
        """A session is tuned only if ONNX Runtime would have granted the program's providers."""
        try:
            told = what_its_providers_tell(self._onnxruntime, request)
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            raise _NotTunedError(store.IS_REFUSED) from None
        request.got = list(told["_providers"])
        if store.lacks_a_provider(request, self._onnxruntime):
            raise _NotTunedError(store.IS_REFUSED)
        return told

    def _session_with(
        self, setting: Setting, entry: dict[str, Any], source: Source, copy: dict[str, Any]
    ) -> GuardedSession:
        silent = session_options.with_attributes(copy, log_severity_level=logs.FATAL)
        arguments = self._onnxruntime, setting, entry["guards"], source, silent
        with gpu_use.turn_on(setting.provider):
            inner: GuardedSession = logs.silently(GuardedSession, *arguments)
            gpu_use.keep(vars(inner.session)["_sess"], setting.provider)
        return inner

    def _as_the_program_gave(self, request: Request, copy: dict[str, Any]) -> dict[str, Any]:
        """What ONNX Runtime keeps of a session's arguments. Its `set_providers` reads them again."""
        return {
            "_model_path": request.model,
            "_model_bytes": request.content,
            "_sess_options": session_options.rebuilt(self._onnxruntime, copy),
            "_sess_options_initial": request.options,
            "_enable_fallback": request.may_fall_back,
        }

    def _on_end(self, entry: dict[str, Any], name: str, why: str, has_failed: bool) -> None:
        if has_failed:
            self._failed.append(entry)
        if records.is_on("IMPRINT_TRACE"):
            output.warn(f"{name} now runs as the program asked, and not with its tuned setting: {why}.")
