"""Gives a session its threads: those that `tune` found, or else as many as the process has cores.

Nothing else about the session changes, so it is the program's own, and needs no handler.
"""

from __future__ import annotations

import os
from functools import lru_cache, partial, wraps
from typing import Any

from .. import cores, option_calls, records, workers
from ..decision import Decision
from ..interruptions import ignoring
from ..names import CPU
from ..sessions import Policy, Request
from . import handlers, identity, session_options, store
from .session_options import ADD_ENTRY, LeftAloneError
from .setting import SPINNING, Setting

COUNT = "intra_op_num_threads"
UNCHANGEABLE = -1  # as a program's own count: threads are pinned, or its variable is no number
_PINS = "session.intra_op_thread_affinities"

_lent: dict[int, int] = {}  # by the `id` of a program's options that have our count for a moment: its own


def own_count(copy: dict[str, Any]) -> int:
    """The threads that a program has chosen, or 0. `copy` is of its options."""
    count, variable = copy["attributes"].get(COUNT, 0), os.environ.get("ORT_INTRA_OP_NUM_THREADS") or "0"
    if _PINS in copy["calls"].get(ADD_ENTRY, ()) or cores.is_bound_by_openmp():
        return UNCHANGEABLE
    if count > 0:
        return int(count)
    return int(variable) if variable.isdecimal() else UNCHANGEABLE


def default_for(copy: dict[str, Any]) -> Setting:
    """What a program says of its threads or of their spinning holds. Its variable is passed on, for old runtimes."""
    own = own_count(copy)
    if own == UNCHANGEABLE or copy["attributes"].get(COUNT, 0) > 0 or not cores.are_limited():
        return Setting(CPU)
    has_chosen = own or any("spin" in key for key in copy["calls"].get(ADD_ENTRY, ()))
    return Setting(CPU, threads=own or cores.threads_for(cores.usable()), spinning="" if has_chosen else "in_calls")


def options_with(onnxruntime: Any, copy: dict[str, Any], setting: Setting, programs: Any = None) -> Any:
    """New SessionOptions with the setting's threads, or the default's where it has no count.

    `programs` are the options that `copy` was made of, if the program is waiting for the load and can cancel it.
    """
    default = setting if setting.threads else default_for(copy)
    if default.threads:
        _keep_run_async(onnxruntime)
        copy = session_options.with_attributes(copy, **{COUNT: default.threads})
    if setting.spinning or default.spinning:
        copy = session_options.with_entry(copy, *SPINNING[setting.spinning or default.spinning])
    options = session_options.rebuilt(onnxruntime, copy)
    option_calls.cancel_with(programs, options)
    return options


def make_by_default(onnxruntime: Any, request: Request, session: Any) -> int:
    """Returns the threads that it gave the session, or 0 if it has not made it."""
    options = onnxruntime.SessionOptions() if request.options is None else request.options
    is_real = isinstance(onnxruntime.SessionOptions, type) and isinstance(getattr(options, COUNT, None), int)  # no mock
    has_own_pool = is_real and getattr(options, "use_per_session_threads", True)
    if not has_own_pool or session_options.why_not_its_own_options(request):
        return 0
    own = _lent.get(id(options), getattr(options, COUNT))
    default = default_for({"attributes": {COUNT: own}, "calls": option_calls.calls_on(options) or {}})
    if not default.threads:
        return 0
    copy = None
    with ignoring(LeftAloneError):
        copy = session_options.copy_of_options(onnxruntime, options)
    if copy:
        _make(onnxruntime, request, session, copy, default)
        return default.threads
    # As with custom operators. The count can be lent to the program's own object, but no entry can be taken back.
    _keep_run_async(onnxruntime)
    try:
        _lent[id(options)] = own
        setattr(options, COUNT, default.threads)
        request.make(options)
    finally:
        setattr(options, COUNT, own)
        _lent.pop(id(options), None)
    setattr(vars(session).get("_sess_options") or options, COUNT, own)
    return default.threads


def _make(onnxruntime: Any, request: Request, session: Any, copy: dict[str, Any], setting: Setting) -> None:
    try:
        request.make(options_with(onnxruntime, copy, setting, request.options))
    finally:
        vars(session)["_sess_options_initial"] = request.options
    vars(session)["_sess_options"] = session_options.rebuilt(onnxruntime, copy)


def fitting_this_process(entries: list[dict[str, Any]], copy: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
    """Of some entries with `holds_for`; and words for the case that none does."""
    if any(entry["holds_for"]["workers"] > 1 for entry in entries):
        workers.wait_for_the_others()
    counts = workers.possible_counts()
    here = {"cores": cores.usable(), "workers": counts[0], "own_threads": own_count(copy)}
    fitting = [entry for count in counts for entry in entries if entry["holds_for"] == {**here, "workers": count}]
    return fitting, f"it is for {store.in_words(entries[-1]['holds_for'])}, and not {store.in_words(here)}"


class ApplyTunedThreads(Policy):
    def __init__(self, onnxruntime: Any, decision: Decision, entries: list[dict[str, Any]]) -> None:
        super().__init__(onnxruntime, decision)
        self._entries, self._digests = entries, identity.Digests(records.data_folder(records.HOME))
        option_calls.start(onnxruntime)

    def make(self, request: Request, session: Any) -> bool:
        source = handlers.source_of(request, session)
        alike = identity.of_this_size(self._entries, source) if source else []
        if not (source and alike and session_options.is_on_the_cpu(request, self._onnxruntime)):
            return False
        try:
            copy = session_options.copy_of(request, session, self._onnxruntime, self._decision)
        except LeftAloneError as error:
            request.why_not_tuned = str(error)
            return False
        conditions = session_options.conditions_of(copy, request.copied_providers())
        fitting, why_none_fits = fitting_this_process(alike, copy)
        entry, why_not = store.entry_for(fitting, source, conditions, self._decision, self._digests)
        if not fitting and identity.matching(alike, source, self._digests):
            why_not = why_none_fits
        if not entry:
            request.why_not_tuned = request.why_not_tuned or why_not
            return False
        request.tuned, request.entry = Setting.of(entry), entry
        _make(self._onnxruntime, request, session, copy, request.tuned)
        return True


@lru_cache(maxsize=None)
def _keep_run_async(onnxruntime: Any) -> None:
    """A session with one thread has no pool for `run_async`. Where that was our choice, Python's threads stand in."""
    kind = onnxruntime.InferenceSession
    plain = getattr(kind, "run_async", None)
    if plain is None:  # before 1.16
        return

    @wraps(plain)
    def run_async(
        self: Any, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> Any:
        try:
            return plain(self, output_names, input_feed, callback, user_data, run_options)
        except Exception as error:
            own = self._sess_options.intra_op_num_threads or os.environ.get("ORT_INTRA_OP_NUM_THREADS")
            if own in (1, "1") or "at least one thread for RunAsync" not in str(error):
                raise
        run = partial(self._sess.run, output_names or [each.name for each in self._outputs_meta], dict(input_feed))
        _callers(os.getpid()).submit(_call_back, partial(run, run_options), callback, user_data)
        return None

    kind.run_async = run_async


@lru_cache(maxsize=None)
def _callers(process: int) -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor()


def _call_back(run: Any, callback: Any, user_data: Any) -> None:
    try:
        outputs, message = run(), ""
    except Exception as error:
        outputs, message = [], str(error).split(" : ", 3)[-1]  # without the code, as ONNX Runtime gives it
    callback(outputs, user_data, message)
