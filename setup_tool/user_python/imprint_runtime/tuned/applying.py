"""The policy that gives a session the setting that `tune` saved for its model."""

from __future__ import annotations

from functools import partial
from typing import Any

from .. import logs, option_calls, records
from ..decision import Decision
from ..interruptions import ignoring, is_from_a_signal_handler
from ..names import CPU, CUDA
from ..sessions import NEVER_TUNED, Request, plain_session
from . import gpu_use, handlers, identity, outcomes, protobuf, session_options, store
from .guarded_session import GuardedSession
from .identity import Source
from .session import ModelFiles, OwnSession, TunedSession, cause_of
from .session_options import LeftAloneError
from .setting import Setting

_ABOUT_PROVIDERS = ("_providers", "_provider_options", "_fallback_providers")  # attributes of a session


class ApplyTunedSetting(handlers.HandlingPolicy):
    def __init__(self, onnxruntime: Any, decision: Decision, entries: list[dict[str, Any]]) -> None:
        super().__init__(onnxruntime, decision)
        self._entries, of_threads = store.by_kind(entries)
        self._with_threads = {entry.get("sha256") for entry in of_threads}
        self._failed: list[dict[str, Any]] = []  # entries, which later sessions of this process do not try again
        if any(entry.get("cuda_graphs") for entry in entries):
            from . import captures

            captures.watch(onnxruntime)

    def before(self, request: Request) -> None:
        chooses_devices = hasattr(request.options, "has_providers") and request.options.has_providers()
        if chooses_devices or any(plugin.name in request.asked for plugin in self._decision.plugins):
            gpu_use.leave_plugins_to_the_program()

    def make(self, request: Request, session: Any) -> bool:
        source = handlers.source_of(request, session)
        try:
            if source:
                self._tune(request, session, source)
        except LeftAloneError as error:
            request.why_not_tuned = str(error)
        return request.tuned is not None

    def _tune(self, request: Request, session: Any, source: Source) -> None:
        alike = identity.of_this_size(self._entries, source)
        if not alike:
            return
        copy = session_options.copy_of(request, session, self._onnxruntime, self._decision)
        conditions = session_options.conditions_of(copy, request.copied_providers())
        files = None
        with ignoring(OSError):  # the session that the program asked for will say what is wrong with its file
            # Their stamps are taken before their digests, and checked again after they are loaded.
            files = ModelFiles(source, {name for entry in alike for name in entry.get("data_files", ())})
        entry, request.why_not_tuned = store.entry_for(alike, source, conditions, self._decision, self._digests)
        if not (entry and files):
            return
        has_threads = entry["provider"] == CPU and entry["sha256"] in self._with_threads
        if has_threads and session_options.is_on_the_cpu(request, self._onnxruntime):
            return  # there is nothing to move, and the next policy gives it those
        if entry["moves"] or entry["provider"] in dict(request.copied_providers()):
            request.due = Setting.of(entry)
        request.why_not_tuned = self._why_not(entry, request)
        if request.why_not_tuned:
            return
        told = self._ask_its_providers(request)
        rewritten = self._copy_of(entry) if entry.get("rewrites") else files
        inner = self._session_with(entry, request, rewritten.source, copy)
        if not (files.are_in_place() and rewritten.are_in_place()):
            raise LeftAloneError("its files changed while they were read")

        own = OwnSession(self._onnxruntime, request, copy, files, entry)
        attributes = {**vars(inner.session), **told}
        del attributes[NEVER_TUNED]
        vars(session).update(
            attributes,  # with what ONNX Runtime keeps of a session's arguments, which its `set_providers` reads again
            _model_path=request.model,
            _model_bytes=request.content,
            _sess_options=session_options.rebuilt(self._onnxruntime, copy),
            _sess_options_initial=request.options,
            _enable_fallback=request.may_fall_back,
        )
        on_end = partial(self._on_end, entry, request.name, outcomes.subject_of(request, source))
        vars(session)[handlers.HANDLER] = TunedSession(inner, own, on_end)
        request.tuned, request.entry = request.due, entry

    def _why_not(self, entry: dict[str, Any], request: Request) -> str | None:
        if entry in self._failed:
            return "it has failed in this process"
        if entry["is_random"] and option_calls.SET_SEED in option_calls.functions_called:
            return store.IS_SEEDED
        is_a_move = entry["provider"] not in dict(request.copied_providers())
        if not request.due:
            return f"it is only for sessions that name {entry['provider']}"
        if is_a_move and entry["provider"] == CUDA:
            for sign in gpu_use.fork_signs():
                if sign not in entry["fork_signs"]:
                    return f"this program uses {sign}, and a child that it forks would lose CUDA. Tune it too"
        return gpu_use.why_out_of_reach(entry["provider"])

    def _copy_of(self, entry: dict[str, Any]) -> ModelFiles:
        """The copies of settings on trial lie with those settings."""
        data = records.data_folder(records.HOME)
        for folder in filter(None, [records.folder_of_settings(), data, *records.shared_folders(records.HOME, data)]):
            with ignoring(OSError):
                files = ModelFiles(Source(store.copy_path(folder, entry["copy_sha256"])), ())
                if store.has_its_copy(entry, folder, self._digests):
                    return files
        raise LeftAloneError(store.NO_COPY)

    def _ask_its_providers(self, request: Request) -> dict[str, Any]:
        """The attributes that they give any session. One is tuned only if ONNX Runtime would have granted them."""
        options = self._onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, logs.FATAL
        arguments = protobuf.SMALLEST_MODEL, options, *request.arguments()
        with ignoring(Exception):
            probe = vars(logs.silently(plain_session, self._onnxruntime, *arguments, enable_fallback=0))
            request.got = list(probe["_providers"])
            if not session_options.lacks_a_provider(request, self._onnxruntime):
                request.providers = list(request.granted())  # it has warned of any others, and must not do so twice
                return {name: probe[name] for name in _ABOUT_PROVIDERS}
        raise LeftAloneError(session_options.IS_REFUSED)

    def _session_with(self, entry: dict[str, Any], request: Request, source: Source, copy: dict[str, Any]) -> Any:
        setting = Setting.of(entry)
        setting = setting.over(Setting(setting.provider, dict(request.granted()).get(setting.provider, {})))
        silent = session_options.with_attributes(copy, log_severity_level=logs.FATAL)
        try:
            setting = store.on_tested_gpu(setting, self._decision)
            arguments = self._onnxruntime, setting, entry["guards"], source, silent, request.options
            return gpu_use.make_on(setting.provider, partial(logs.silently, GuardedSession, *arguments))
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            # A cancelled load is no fault of the setting. The program's own load follows, and raises the usual error.
            if not option_calls.is_load_cancelled(request.options):
                self._failed.append(entry)
            raise LeftAloneError(cause_of(error)) from None

    def _on_end(self, entry: dict[str, Any], name: str, subject: dict[str, str], why: str, has_failed: bool) -> None:
        outcomes.note(subject, Setting(subject["own_provider"]), f"its setting has given way: {why}")
        if has_failed:
            self._failed.append(entry)
        if records.is_on("IMPRINT_TRACE"):
            logs.warn(f"{name} now runs as the program asked, and not with its tuned setting: {why}.")
