"""Gives a session its threads: those that `tune` found, or else as many as the process has cores.

Nothing else about the session changes, so it is the program's own, and needs no handler.
"""

from __future__ import annotations

import os
from typing import Any

from .. import cores, option_calls, records, workers
from ..decision import Decision
from ..names import CPU
from ..sessions import Policy, Request
from . import handlers, identity, session_options, store
from .session_options import ADD_ENTRY, LeftAloneError
from .setting import SPINNING, Setting

COUNT = "intra_op_num_threads"
UNCHANGEABLE = -1  # as a program's own count: it has pinned each thread, or its variable is no number
_PINS = "session.intra_op_thread_affinities"


def own_count(copy: dict[str, Any]) -> int:
    """The threads that a program has chosen, or 0. `copy` is of its options."""
    count, variable = copy["attributes"].get(COUNT, 0), os.environ.get("ORT_INTRA_OP_NUM_THREADS") or "0"
    if _PINS in copy["calls"].get(ADD_ENTRY, ()):
        return UNCHANGEABLE
    if count > 0:
        return int(count)
    return int(variable) if variable.isdecimal() else UNCHANGEABLE


def with_threads(copy: dict[str, Any], setting: Setting) -> dict[str, Any]:
    """The options with the setting's threads, or else the default's. What the program says of spinning holds."""
    count, spinning = setting.threads, setting.spinning
    if not (count or own_count(copy)) and cores.are_limited():
        count, spinning = cores.threads_for(cores.usable()), spinning or "in_calls"
    if count:
        copy = session_options.with_attributes(copy, **{COUNT: count})
    if spinning and SPINNING[spinning][0] not in copy["calls"].get(ADD_ENTRY, ()):
        copy = session_options.with_entry(copy, *SPINNING[spinning])
    return copy


def make_by_default(onnxruntime: Any, request: Request, session: Any) -> int:
    """Returns the threads that it gave the session, or 0 if it has not made it."""
    options = onnxruntime.SessionOptions() if request.options is None else request.options
    if not hasattr(options, COUNT) or session_options.why_not_its_own_options(request):
        return 0
    own = {"attributes": {COUNT: getattr(options, COUNT)}, "calls": option_calls.calls_on(options) or {}}
    if own_count(own) or not (getattr(options, "use_per_session_threads", True) and cores.are_limited()):
        return 0
    count = cores.threads_for(cores.usable())
    try:
        copy = session_options.copy_of_options(onnxruntime, options)
    except LeftAloneError:
        copy = None
    if copy:
        _make(onnxruntime, request, session, copy, Setting(CPU))
        return count
    # As with custom operators. The count can be lent to the program's own object, but no entry can be taken back.
    setattr(options, COUNT, count)
    try:
        request.make(options)
    finally:
        setattr(options, COUNT, own["attributes"][COUNT])
    setattr(vars(session).get("_sess_options") or options, COUNT, own["attributes"][COUNT])
    return count


def _make(onnxruntime: Any, request: Request, session: Any, copy: dict[str, Any], setting: Setting) -> None:
    options = session_options.rebuilt(onnxruntime, with_threads(copy, setting))
    try:
        with option_calls.cancelled_with(request.options, options):
            request.make(options)
    finally:
        vars(session)["_sess_options_initial"] = request.options
    vars(session)["_sess_options"] = session_options.rebuilt(onnxruntime, copy)


class ApplyTunedThreads(Policy):
    def __init__(self, onnxruntime: Any, decision: Decision, entries: list[dict[str, Any]]) -> None:
        super().__init__(onnxruntime, decision)
        self._entries, self._digests = entries, identity.Digests(records.data_folder(records.HOME))
        option_calls.start(onnxruntime)

    def make(self, request: Request, session: Any) -> bool:
        source = handlers.source_of(request, session)
        alike = identity.of_this_size(self._entries, source) if source else []
        if not (source and alike and self._is_on_the_cpu(request)):
            return False
        try:
            copy = session_options.copy_of(request, session, self._onnxruntime, self._decision)
        except LeftAloneError as error:
            request.why_not_tuned = str(error)
            return False
        is_for_workers = any(entry["holds_for"]["workers"] > 1 for entry in alike)
        count = workers.count_once_started() if is_for_workers else workers.count()
        here = {"cores": cores.usable(), "workers": count, "own_threads": own_count(copy)}
        fitting = [entry for entry in alike if entry["holds_for"] == here]
        conditions = session_options.conditions_of(copy, request.copied_providers())
        entry, why_not = store.entry_for(fitting, source, conditions, self._decision, self._digests)
        if not fitting:
            why_not = f"it is for {store.in_words(alike[-1]['holds_for'])}, and not {store.in_words(here)}"
        if not entry:
            request.why_not_tuned = request.why_not_tuned or why_not
            return False
        request.tuned = Setting.of(entry)
        _make(self._onnxruntime, request, session, copy, request.tuned)
        return True

    def _is_on_the_cpu(self, request: Request) -> bool:
        available = self._onnxruntime.get_available_providers()
        names = [name for name, _ in request.providers if name in available and name != session_options.TAKES_NO_NODES]
        return names[:1] in ([], [CPU])
