"""The policy that records a program's sessions for `tune`. Whatever goes wrong here, the program does not notice."""

from __future__ import annotations

import _thread
import atexit
import json
import math
import os
import time
from functools import partial, wraps
from typing import Any, Callable

from .. import cores, option_calls, records, workers
from ..decision import Decision
from ..interruptions import ignoring, is_from_a_signal_handler
from ..names import CUDA
from ..sessions import NEVER_TUNED, Request
from ..tuned import gpu_use, handlers, identity, session_options, store, thread_pool
from ..tuned.session_options import LeftAloneError
from ..tuned.setting import Setting
from . import tallies
from .copies import BoundReachedError, Copies, plain
from .tallies import Tally

AFTER_A_FORK = "it is used after a fork, and a forked process has neither its parent's threads nor its GPU"
_MOST_TALLIES = 4096  # in one process
_WRITTEN_AT_ONCE = 2000  # changes to a tally. After those, it is written at intervals and at exit
_INTERVAL = 0.1  # seconds
_LONGEST_PAUSE = 0.05  # seconds. A longer wait for the next call says no more about threads
# For a program that tunes itself:
_SHARE = 0.01  # of the program's time, that noting and copying calls may take
_CREDIT = 0.6  # seconds, whose share it may take at once
_LEAST_NOTED = 4  # of a model's calls, whatever that takes
_MOST_OUTLINES = 10_000
_FRUGAL_INTERVAL = 1.0


class _Process:
    """A forked child counts for itself, and may have inherited a lock that another thread held."""

    def __init__(self, folder: str, has_forked: bool) -> None:
        self.id = os.getpid()
        self.lock = _thread.RLock()
        self.copies = Copies(folder)
        self.tallies: dict[str, Tally] = {}
        self.has_forked = has_forked  # from a process that had loaded a model
        self.latest: Tally | None = None  # of its latest call
        self.latest_end = math.inf  # of that call, and of recording it
        self.worked: dict[int, float] = {}  # by the thread that made it: its processor time then


class Record(handlers.HandlingPolicy):
    _leaves_files = False  # whether a model's file is neither hashed nor copied, but left for the tuner

    def __init__(self, onnxruntime: Any, decision: Decision, folder: str) -> None:
        super().__init__(onnxruntime, decision)
        self._folder, self._session_class = folder, onnxruntime.InferenceSession
        self._process = _Process(folder, has_forked=False)
        tallies.is_varied({})  # which imports what calls need. During one, an import would swallow a TimeoutError
        self._see_model_packages()
        atexit.register(self._write_all)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._note_fork)

    def after(self, request: Request, session: Any) -> None:
        started = time.perf_counter()
        with ignoring(Exception):
            option_calls.inherit(session, request.options)
            source = handlers.source_of(request, session)
            if source and (source.content or os.path.isfile(source.path or "")):
                self._begin(request, session, source, started)

    def note(self, use: dict[str, Any], change: Callable[[Tally], None]) -> None:
        """Makes a change to this process's tally, and writes it."""
        started, process = time.perf_counter(), self._this_process()
        with ignoring(Exception), process.lock:
            tally = self._tally(process, use)
            flags = tally.flags
            try:
                change(tally)
            except LeftAloneError as error:
                tally.leave_alone(str(error))
            except Exception as error:
                if is_from_a_signal_handler(error):
                    raise
                tally.left_alone = f"it could not be recorded ({error!r:.200})"
            tally.seconds["recording"] += time.perf_counter() - started
            if flags == tally.flags:
                self._write_if_due(tally)
            else:
                tally.write()

    def _write_if_due(self, tally: Tally) -> None:
        tally.changes += 1
        if tally.changes <= _WRITTEN_AT_ONCE or time.monotonic() - tally.written > _INTERVAL:
            tally.write()

    def note_call(self, use: dict[str, Any], times: dict[str, float], add: Callable[[Tally], None]) -> None:
        """With what came before it in this process: a pause, in which the program worked or was idle."""
        process, thread = self._this_process(), _thread.get_ident()
        pause = max(0.0, times["started"] - process.latest_end)
        worked = max(0.0, times["worked"] - process.worked.get(thread, math.inf))

        def change(tally: Tally) -> None:
            tally.seconds["pauses"] += min(pause, _LONGEST_PAUSE)
            tally.seconds["idle"] += min(max(0.0, pause - worked), _LONGEST_PAUSE)
            if process.latest and process.latest.sessions_alive:
                tally.follows.add(process.latest.use["use"])
            process.latest = tally
            add(tally)
            # With the time for recording it, in which a busy worker would otherwise have gone on to its next call.
            tally.add_span(times["started"], time.perf_counter() - times["started"])

        self.note(use, change)
        process.latest_end, process.worked = time.perf_counter(), {thread: time.thread_time()}

    def is_due(self, tally: Tally) -> bool:
        """Whether the next call is to be noted in full. Any other goes to `count_call`, which may decline it."""
        return True

    def count_call(self, tally: Tally, feeds: Any, seconds: float) -> bool:
        return False

    def keep_call(self, tally: Tally, output_names: Any, feeds: Any, facts: dict[str, Any]) -> None:
        """Copies it if it is one of the first, which are timed, or if the sample of the whole run takes it."""
        copies, use, sample = self._this_process().copies, tally.use["use"], tally.sample
        sizes, is_varied = tallies.sizes_of(feeds), tallies.is_varied(feeds)
        tally.calls_by_size[tallies.size_class(sizes)] += 1
        extremes = sample.extremes_of(sizes, is_varied)
        places = extremes + sample.draw() if is_varied else extremes
        is_timed = not tally.bound and copies.wants_first_calls(use)
        if not (places or is_timed):
            return
        facts = {**facts, "sizes": sizes, "is_varied": is_varied}
        try:
            line = copies.keep_call(use, plain([output_names, feeds]), facts, is_timed, is_needed=bool(extremes))
        except (BoundReachedError, OSError) as error:
            _note_bound(tally, error)
            tally.lacks_extremes |= bool(extremes)
            return
        for loser in sample.give(places, line):
            if not loser["is_timed"]:
                with ignoring(OSError):
                    copies.drop_call(loser)

    def _begin(self, request: Request, session: Any, source: identity.Source, started: float) -> None:
        left_alone, copy = None, session_options.nothing()
        try:
            copy = session_options.copy_of(request, session, self._onnxruntime, self._decision)
        except LeftAloneError as error:
            left_alone = str(error)
        use = self._use_of(request, source, copy)
        left_alone = self._why_left_alone(request, session, use) or left_alone

        def add_session(tally: Tally) -> None:
            tally.seconds["recording"] += time.perf_counter() - started
            tally.add_session(request.seconds)
            tally.leave_alone(left_alone)
            if tally.counts["sessions"] == 1:
                tally.workers = workers.possible_counts()[0]
            inner = self._session_class.__new__(self._session_class)
            vars(inner).update({**vars(session), NEVER_TUNED: True})
            vars(session)[handlers.HANDLER] = _RecordedSession(self, tally, inner, request.tuned)
            if not (tally.left_alone or (source.path and self._leaves_files)):
                try:
                    self._this_process().copies.keep_model(use["model"], source, use["identity"]["data_files"])
                except (BoundReachedError, OSError) as error:
                    _note_bound(tally, error)

        self.note(use, add_session)

    def _why_left_alone(self, request: Request, session: Any, use: dict[str, Any]) -> str | None:
        if not self._decision.is_recorded:
            return "its program imports another copy of onnxruntime than the proven one"
        has_fallen_back = request.may_fall_back and not vars(session).get("_enable_fallback")
        if session_options.lacks_a_provider(request, self._onnxruntime):
            return "a provider that it names did not load"
        if has_fallen_back and not records.is_on("IMPRINT_STRICT"):
            return session_options.IS_REFUSED
        if not all(map(store.is_inside, use["identity"]["data_files"])):
            return session_options.DATA_IS_ELSEWHERE
        return None

    def _use_of(self, request: Request, source: identity.Source, copy: dict[str, Any]) -> dict[str, Any]:
        """Describes one way of making sessions of a model."""
        provider, options = request.provider, dict(request.granted())[request.provider]
        # A replay has the model's copy in another folder.
        copy["calls"].setdefault(session_options.ADD_ENTRY, {}).pop(session_options.DATA_FOLDER, None)
        if source.path and self._leaves_files:
            its_identity = {"size": source.size, "sha256": "", "data_files": {}, "path": source.path}
        else:
            its_identity = identity.identity_of(source, self._digests)
        use = {
            "model": _name_for(its_identity),
            "conditions": session_options.conditions_of(copy, request.copied_providers()),
            "home": records.HOME,
            "provider": provider,
            "options": {name: value for name, value in options.items() if name != "device_id"},
            "session_options": copy,
            "is_seeded": option_calls.SET_SEED in option_calls.functions_called,
            "fork_signs": gpu_use.fork_signs(),
            "cores": cores.usable(),
            "own_threads": thread_pool.own_count(copy),
        }
        return {**use, "use": _name_for(use), "identity": its_identity, "path": source.path}

    def _see_model_packages(self) -> None:
        """Their sessions are made in native code, and then wrapped."""
        wrap = getattr(self._session_class, "_from_initialized_c_session", None)
        if wrap is None:
            return
        use: dict[str, Any] = {"model": "package", "use": "package", "path": "a model package", "home": records.HOME}
        use.update(identity={"size": 0, "sha256": "", "data_files": {}}, conditions={}, options={}, session_options={})
        use.update(is_seeded=False, fork_signs=[], cores=0, own_threads=0)

        @wraps(wrap)
        def wrap_and_note(native: Any) -> Any:
            session = wrap(native)
            its_use = {**use, "provider": session.get_providers()[0]}
            self.note(its_use, lambda tally: tally.leave_alone("a model package chooses its own providers"))
            return session

        self._session_class._from_initialized_c_session = staticmethod(wrap_and_note)

    def _this_process(self) -> _Process:
        if self._process.id != os.getpid():
            parent = self._process
            self._process = _Process(self._folder, parent.has_forked or bool(parent.tallies))
        return self._process

    def _tally(self, process: _Process, use: dict[str, Any]) -> Tally:
        """Once a parent has started the GPU for any model, its forked children cannot use the GPU at all."""
        if use["use"] not in process.tallies:
            if len(process.tallies) >= _MOST_TALLIES:
                raise BoundReachedError("models")
            tally = process.tallies[use["use"]] = Tally(self._folder, use)
            tally.has_forked = process.has_forked
            tally.write()
        return process.tallies[use["use"]]

    def _note_fork(self) -> None:
        with ignoring(Exception):
            for tally in list(self._this_process().tallies.values()):
                if not tally.has_forked:
                    self.note(tally.use, lambda its_tally: setattr(its_tally, "has_forked", True))

    def _write_all(self) -> None:
        with ignoring(Exception):
            for tally in list(self._this_process().tallies.values()):
                tally.write()


class FrugalRecord(Record):
    """For a program that nobody has asked to tune, and that must hardly be slower for it."""

    _leaves_files = True

    def __init__(self, onnxruntime: Any, decision: Decision, file: str, token: bytes) -> None:
        """It records into the folder of that file, for as long as the file has the token."""
        super().__init__(onnxruntime, decision, os.path.dirname(file))
        self._file, self._token, self._is_over = file, token, False
        self._next_due = -math.inf
        self._ordinary: dict[object, tuple[int, int]] = {}  # the shapes and size class of calls that are no extreme

    def after(self, request: Request, session: Any) -> None:
        if self._is_open():
            super().after(request, session)

    def note(self, use: dict[str, Any], change: Callable[[Tally], None]) -> None:
        started = time.perf_counter()
        if self._is_open():
            super().note(use, change)
        self._next_due = max(self._next_due, started - _CREDIT) + (time.perf_counter() - started) / _SHARE

    def is_due(self, tally: Tally) -> bool:
        is_early = tally.counts["later_calls"] < _LEAST_NOTED
        return not self._is_over and (is_early or time.perf_counter() > self._next_due)

    def count_call(self, tally: Tally, feeds: Any, seconds: float) -> bool:
        """It declines the largest and smallest so far, in shape or values. With no lock, threads can lose a count."""
        if self._is_over or tally.left_alone:
            return True
        try:  # `ignoring` would take as long as all the rest
            outline = tally, tallies.outline_of(feeds)
            known = self._ordinary.get(outline)
            if known is None:
                sizes = tallies.sizes_of(feeds)
                if tally.sample.places_for(sizes, is_varied=True):
                    return False
                known = _shapes_of(feeds), tallies.size_class(sizes)
                if len(self._ordinary) < _MOST_OUTLINES:
                    self._ordinary[outline] = known
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            return False
        shapes, size_class = known
        tally.add_call(seconds, shapes, is_first=False)
        tally.calls_by_size[size_class] += 1
        tally.unspanned += seconds
        self._process.latest_end += seconds  # so that the next pause has only what lay between the calls
        return True

    def _write_if_due(self, tally: Tally) -> None:
        """After 1, 2, 4, 8 and so on changes too, so that at most half of them are lost to a kill."""
        tally.changes += 1
        is_due = tally.changes & (tally.changes - 1) == 0 or time.monotonic() - tally.written > _FRUGAL_INTERVAL
        if is_due:
            tally.write()

    def _write_all(self) -> None:
        if self._is_open():
            super()._write_all()

    def _is_open(self) -> bool:
        """Once it is not, the folder may be a later recording's."""
        if not self._is_over:
            token = None
            with ignoring(OSError), open(self._file, "rb", buffering=0) as file:
                token = file.read(len(self._token))
            self._is_over = token != self._token
        return not self._is_over


class _RecordedSession(handlers.Handler):
    """`inner` is the session as it was made, tuned under --verify. A call that fails is not recorded."""

    def __init__(self, policy: Record, tally: Tally, inner: Any, tuned: Setting | None) -> None:
        self._policy, self._tally, self._inner = policy, tally, inner
        self._maker, self._has_tuned_threads = os.getpid(), bool(tuned and tuned.has_threads)
        self._initializers = {each.name for each in inner.get_overridable_initializers()}
        self._has_run = False
        self._process: int | None = None  # in which a call has begun

    def __del__(self) -> None:
        self._tally.sessions_alive -= 1

    @property
    def provider(self) -> str:
        return handlers.provider_of(self._inner)

    def run(self, method: Any, session: Any, output_names: Any, feeds: Any, run_options: Any) -> Any:
        if self._process != os.getpid():  # before the call, which may hang
            self._process = os.getpid()
            self._policy.note(self._tally.use, self._begin)
        inner = self._inner
        inner._enable_fallback = vars(session).get("_enable_fallback")
        is_due = not self._has_run or self._policy.is_due(self._tally)
        times = {"worked": time.thread_time() if is_due else math.inf, "started": time.perf_counter()}
        result = handlers.call(method, inner, output_names, feeds, run_options)
        times["seconds"] = time.perf_counter() - times["started"]
        if inner._providers != vars(session).get("_providers"):  # ONNX Runtime has fallen back to the CPU
            self.hand_over(session, "its own provider failed")
        if is_due or not self._policy.count_call(self._tally, feeds, times["seconds"]):
            self._policy.note_call(self._tally.use, times, partial(self._add, times, output_names, feeds, run_options))
        return result

    def hand_over(self, session: Any, why: str) -> None:
        """It stays the session's handler, and goes on counting."""
        if not self._tally.left_alone:
            self._policy.note(self._tally.use, lambda tally: tally.leave_alone(why))
        tuned_handler = handlers.handler_of(self._inner)
        if tuned_handler:
            tuned_handler.hand_over(self._inner, why)
        for name, value in list(vars(self._inner).items()):
            if name != NEVER_TUNED and (name not in vars(session) or name in handlers.OF_ITS_PROVIDERS):
                vars(session)[name] = value

    def _begin(self, tally: Tally) -> None:
        tally.has_begun = True
        if self._maker != os.getpid():
            tally.leave_alone(AFTER_A_FORK)

    def _add(self, times: dict[str, float], output_names: Any, feeds: Any, run_options: Any, tally: Tally) -> None:
        is_first, self._has_run = not self._has_run, True
        is_new = tally.add_call(times["seconds"], _shapes_of(feeds), is_first)
        tally.counts["untuned_calls"] += not (self._has_tuned_threads or handlers.handler_of(self._inner))
        why = handlers.why_not_plain(feeds, run_options, self._initializers, CUDA in self._inner.get_providers())
        tally.leave_alone(why)
        if not tally.left_alone:
            facts = {"started": times["started"], "seconds": times["seconds"], "process": os.getpid(), "is_new": is_new}
            self._policy.keep_call(tally, output_names, feeds, facts)


def _note_bound(tally: Tally, error: Exception) -> None:
    if is_from_a_signal_handler(error):  # a TimeoutError is an OSError
        raise error
    tally.bound = "disk" if isinstance(error, OSError) else str(error)


def _shapes_of(feeds: Any) -> int:
    return hash(tuple(map(_shape_of, feeds.values())))


def _shape_of(value: Any) -> object:
    shape = getattr(value, "shape", None)
    if shape is None:
        return len(value) if isinstance(value, (list, tuple)) else None
    return tuple(shape() if callable(shape) else shape)


def _name_for(description: object) -> str:
    return identity.digest_of([json.dumps(description, sort_keys=True).encode()])[:16]
