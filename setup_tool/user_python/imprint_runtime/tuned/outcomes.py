"""Finds out why a session has no tuned setting, notes what each has got, and raises if one must be tuned.

It also counts how often a model has been tuned in the background, with this runtime and GPU.
"""

from __future__ import annotations

import os
import time
from functools import partial
from typing import Any

from .. import option_calls, records
from ..decision import Decision
from ..interruptions import ignoring
from ..sessions import Policy, Request
from . import handlers, identity, session_options, store, thread_pool
from .identity import Source
from .session_options import LeftAloneError
from .setting import Setting

FILE, TRIES_FILE = "sessions.json", "tries.json"
MOST_TRIES = 2  # that succeed too. Otherwise a session that cannot take its setting would be tuned at every start
_MOST_NOTED, _MOST_TRIED = 64, 256  # models in those files
_TRIED = {"size": int, "sha256": str, "data_files": {str: {"size": int, "sha256": str}}, "count": int, "ended": str}
_CALLS = ("run", "run_async", "run_with_ort_values", "run_with_iobinding")

_noted: list[dict[str, Any]] = []  # by this process


class AccountForSessions(Policy):
    def __init__(self, onnxruntime: Any, decision: Decision, entries: list[dict[str, Any]], may_record: bool) -> None:
        super().__init__(onnxruntime, decision)
        self._entries, self._is_required = entries, records.is_tuning_required()
        self._folder, self._may_record = records.data_folder(records.HOME), may_record
        self._digests = identity.Digests(self._folder)
        # A note alone is not worth hashing a model at each start, nor waiting for the other workers.
        self._must_know = may_record or self._is_required or records.is_on("IMPRINT_TRACE")
        self._may_hash_files = self._must_know or os.access(self._folder, os.W_OK)
        option_calls.start(onnxruntime)
        if may_record:
            option_calls.start_for_handlers(onnxruntime)

    def after(self, request: Request, session: Any) -> None:
        source = handlers.source_of(request, session)
        if not source:
            return
        option_calls.inherit(session, request.options)
        if not request.tuned:
            request.why_not_tuned = self._why_not_tuned(request, session, source)
        is_unknown = request.entry.get("as_is") == store.NEVER_RUN
        if self._may_record and (is_unknown or not request.entry):
            tried = self._tries_of(source)
            request.is_worth_recording = tried["count"] < MOST_TRIES
            if tried.get("ended"):
                ended = f"the background has used {tried['count']} of {MOST_TRIES} tries (`{tried['ended']}`)"
                request.why_not_tuned = f"{request.why_not_tuned}, and {ended}"
        setting = request.tuned or Setting(request.provider, threads=request.default_threads)
        note(subject_of(request, source), setting, None if request.tuned else request.why_not_tuned)
        if not self._is_required:
            return
        refuse = partial(_refuse, request.name, request.why_not_tuned)
        if not request.entry or request.due not in (None, request.tuned):
            refuse()
        if is_unknown:  # a program may load it, as the tuned one did
            vars(session).update(dict.fromkeys(_CALLS, refuse))

    def _tries_of(self, source: Source) -> dict[str, Any]:
        """A model whose file was gone before the tuner came is known by its size alone."""
        alike = identity.of_this_size(_stored_tries(self._folder), source)
        alike = [each for each in alike if each.get("with") == _runtime_of(self._decision)]
        its_own = [each for each in alike if not each["sha256"]] or identity.matching(alike, source, self._digests)
        return its_own[0] if its_own else {"count": 0}

    def _why_not_tuned(self, request: Request, session: Any, source: Source) -> str:
        """If an entry says so, the request gets that."""
        if not (self._must_know or (source.path and self._may_hash_files)):
            return request.why_not_tuned or "it has none"
        as_is = [each for each in self._entries if each.get("as_is") and each["provider"] == request.provider]
        entry, why_not = self._entry_among(identity.of_this_size(as_is, source), request, session, source)
        if entry:
            request.entry = entry
            return request.why_not_tuned or store.why_as_is(entry)
        return request.why_not_tuned or why_not or self._why_it_has_no_entry(source)

    def _entry_among(
        self, entries: list[dict[str, Any]], request: Request, session: Any, source: Source
    ) -> tuple[dict[str, Any] | None, str | None]:
        if not entries:
            return None, None
        copy, why_none_fits = session_options.nothing(), None
        with ignoring(LeftAloneError):  # as it was recorded
            copy = session_options.copy_of(request, session, self._onnxruntime, self._decision)
        for_threads = [entry for entry in entries if entry.get("holds_for")]
        if for_threads and self._must_know:
            fitting, why_none_fits = thread_pool.fitting_this_process(for_threads, copy)
            entries = [entry for entry in entries if entry not in for_threads or entry in fitting]
        entries.sort(key=lambda entry: entry["as_is"] == store.NEVER_RUN)
        conditions = session_options.conditions_of(copy, request.copied_providers())
        found, why_not = store.entry_for(entries, source, conditions, self._decision, self._digests)
        return found, why_not if entries else why_none_fits

    def _why_it_has_no_entry(self, source: Source) -> str:
        if records.is_tuning_off():
            return "IMPRINT_TUNED is off"
        here = store.machine_of(self._decision)
        elsewhere = {entry.get("machine", here) for entry in identity.of_this_size(store.shared_entries(), source)}
        if elsewhere and here not in elsewhere:
            return f"it was tuned on {' and '.join(sorted(elsewhere))}, and this is {here}"
        by_path = [entry for entry in self._entries if entry["model"] == source.path]
        if by_path and not identity.matching(by_path, source, self._digests):
            return store.IS_REPLACED
        return "it has not been tuned with these providers" if by_path else "it has not been tuned"


def _refuse(name: str, why: str | None, *_: object, **__: object) -> None:
    message = f"--require-tuned was given, and {name} gets no tuned setting: {why}."
    raise RuntimeError(f"imprint-setup: {message} Run `imprint-setup tune -- COMMAND` with this very command.")


def subject_of(request: Request, source: Source) -> dict[str, str]:
    """What a note is about."""
    return {"model": source.path or f"a model in memory ({source.size:,} bytes)", "own_provider": request.provider}


def note(subject: dict[str, str], setting: Setting, why_not: str | None) -> None:
    """The file is written only when it has something else. Of two programs that write at once, one loses."""
    outcome = {**subject, **setting._asdict(), "tuned": why_not is None, "why_not": why_not}
    if outcome in _noted[-_MOST_NOTED:] or records.is_under_tune():
        return
    _noted[:] = [*(each for each in _noted[-_MOST_NOTED:] if not subject.items() <= each.items()), outcome]
    folder = records.data_folder(records.HOME)
    stored = list(map(records.as_dict, records.as_list(records.read(folder, FILE).get("sessions"))))
    if not any(each == {**outcome, "since": each.get("since")} for each in stored):
        others = [each for each in stored if not subject.items() <= each.items()]
        latest = {**outcome, "since": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
        identity.write(folder, FILE, sessions=[*others, latest][-_MOST_NOTED:])


def count_tries(folder: str, model: dict[str, Any], decision: Decision) -> int:
    """`model` is an identity."""
    subject = {**model, "with": _runtime_of(decision)}
    return sum(each["count"] for each in _stored_tries(folder) if subject.items() <= each.items())


def note_tries(folder: str, model: dict[str, Any], decision: Decision, count: int, ended: str) -> None:
    subject = {**model, "with": _runtime_of(decision)}
    others = [each for each in _stored_tries(folder) if not subject.items() <= each.items()]
    identity.write(folder, TRIES_FILE, models=[*others, {**subject, "count": count, "ended": ended}][-_MOST_TRIED:])


def _stored_tries(folder: str) -> list[dict[str, Any]]:
    stored = records.as_list(records.read(folder, TRIES_FILE).get("models"))
    return [each for each in stored if store.has_form(each, _TRIED)]


def _runtime_of(decision: Decision) -> list[str | None]:
    return [os.path.basename(decision.build or ""), store.proven_gpu(decision)]
