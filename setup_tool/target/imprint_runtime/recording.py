"""The policy that records a program's sessions for `tune`. Whatever goes wrong here, the program does not notice."""

from __future__ import annotations

import _thread
import atexit
import json
import os
import time
import zlib

from . import identity, option_calls, session_options, tuned
from .copies import BoundReachedError, Copies, NotCopiedError, plain
from .interruptions import ignoring, is_from_a_signal_handler
from .records import as_dict
from .sessions import LISTINGS, OWN_MEMORY, Policy, intercept
from .tallies import Tally

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .decision import Decision
    from .sessions import Request

_AFTER_A_FORK = "it is used after a fork, and a forked process cannot use its parent's GPU"
_MOST_TALLIES = 256  # in one process


class _Process:
    """A forked child counts for itself, and may have inherited a lock that another thread held."""

    def __init__(self, inherited: list[dict[str, Any]]) -> None:
        self.id = os.getpid()
        self.lock = _thread.RLock()
        self.tallies: dict[str, Tally] = {}
        self.inherited = inherited  # the uses that its parents had begun


class Record(Policy):
    intercepts_calls = True

    def __init__(self, onnxruntime: Any, decision: Decision, folder: str, home: str) -> None:
        self._onnxruntime, self._decision, self._folder, self._home = onnxruntime, decision, folder, home
        self._copies = Copies(folder)
        self._process = _Process([])
        option_calls.start_noting(onnxruntime.SessionOptions)
        atexit.register(self._write_all)

    def after(self, request: Request, session: Any) -> None:
        with ignoring(Exception):
            self._begin(request, session)

    def note(self, use: dict[str, Any], change: Callable[[Tally], None]) -> None:
        """Makes a change to this process's tally, and writes it."""
        started, process = time.perf_counter(), self._this_process()
        with ignoring(Exception), process.lock:
            tally = self._tally(process, use)
            state = tally.left_alone, tally.bound
            try:
                change(tally)
            except NotCopiedError as error:
                tally.left_alone = f"it uses {error}"
            except BoundReachedError as error:
                tally.bound = str(error)
            except Exception as error:
                if is_from_a_signal_handler(error):
                    raise
                if isinstance(error, OSError):
                    tally.bound = "disk"
                else:
                    tally.left_alone = f"it could not be recorded ({error!r:.200})"
            tally.seconds["recording"] += time.perf_counter() - started
            if state == (tally.left_alone, tally.bound):
                tally.write_if_due()
            else:
                tally.write()

    def keep_call(self, tally: Tally, outputs: Any, feeds: Any, facts: dict[str, Any]) -> None:
        self._copies.keep_call(tally.use["use"], plain([outputs, feeds]), facts)

    def _begin(self, request: Request, session: Any) -> None:
        left_alone, options = self._why_left_alone(request), None
        try:
            options = session_options.described(request.options, request.named)
        except NotCopiedError as error:
            left_alone = left_alone or f"it uses {error}"
        use = self._use_of(request, options)

        def add_session(tally: Tally) -> None:
            tally.add_session(request.seconds)
            intercept(session, _RecordedSession(self, tally))
            tally.left_alone = tally.left_alone or left_alone
            if tally.is_copying and tally.counts["sessions"] == 1:
                self._copies.keep_use(use["use"], use["model"], request.source, options)

        self.note(use, add_session)

    def _why_left_alone(self, request: Request) -> str | None:
        if not self._decision.is_recorded:
            return "its program imports another copy of onnxruntime than the proven one"
        return tuned.why_left_alone(request, self._onnxruntime, self._decision)

    def _use_of(self, request: Request, options: dict[str, Any] | None) -> dict[str, Any]:
        """Describes one way of making sessions of a model."""
        provider = next(name for name in request.got if name != tuned.TAKES_NO_NODES)
        own_options = as_dict(dict(request.providers).get(provider))
        its_identity = identity.identity_of(request.source)
        use = {
            "model": _name_for(its_identity),
            "home": self._home,
            "provider": provider,
            "is_tuned": request.tuned is not None,
            "options": {str(name): str(value) for name, value in own_options.items() if name != "device_id"},
        }
        name = _name_for([use, options and session_options.summary_of(options)])
        path = request.source if isinstance(request.source, str) else None
        return {**use, "use": name, "identity": its_identity, "path": path, "folder": os.getcwd()}

    def _this_process(self) -> _Process:
        if self._process.id != os.getpid():
            parent = self._process
            self._process = _Process([*parent.inherited, *(tally.use for tally in parent.tallies.values())])
        return self._process

    def _tally(self, process: _Process, use: dict[str, Any]) -> Tally:
        """A forked process also marks every model that its parents had loaded as one to leave alone.

        Once a parent has started the GPU for any model, its forked children cannot use the GPU at all.
        """
        if use["use"] in process.tallies:
            return process.tallies[use["use"]]
        if len(process.tallies) >= _MOST_TALLIES:
            raise BoundReachedError("models")
        for each in (use, *process.inherited):
            if each["use"] not in process.tallies:
                tally = process.tallies[each["use"]] = Tally(self._folder, each)
                tally.left_alone = _AFTER_A_FORK if process.inherited else None
                tally.write()
        return process.tallies[use["use"]]

    def _write_all(self) -> None:
        process = self._this_process()
        with ignoring(Exception):
            for tally in list(process.tallies.values()):
                tally.write()


class _RecordedSession:
    """Intercepts the calls of one session. A call that fails is not recorded."""

    def __init__(self, policy: Record, tally: Tally) -> None:
        self._policy, self._tally = policy, tally
        self._has_run = False

    def __del__(self) -> None:
        self._tally.sessions_alive -= 1

    def __call__(self, name: str, proceed: Any, session: Any, *arguments: Any, **named: Any) -> Any:
        started = time.perf_counter()
        result = proceed(session, *arguments, **named)
        seconds = time.perf_counter() - started
        if name not in LISTINGS:
            self._policy.note(self._tally.use, lambda tally: self._add(tally, name, seconds, arguments, named))
        return result

    def _add(self, tally: Tally, name: str, seconds: float, arguments: Any, named: dict[str, Any]) -> None:
        if name in OWN_MEMORY:
            if name != "IOBinding":
                self._count(tally, seconds, {})
            raise NotCopiedError("I/O binding" if "binding" in name.lower() else name)
        given = {**dict(zip(("output_names", "input_feed"), arguments)), **named}
        feeds = given.get("input_feed") or given.get("input_dict_ort_values") or {}
        facts = self._count(tally, seconds, feeds)
        if tally.is_copying:
            self._policy.keep_call(tally, given["output_names"], feeds, facts)

    def _count(self, tally: Tally, seconds: float, feeds: Any) -> dict[str, Any]:
        is_first, self._has_run = not self._has_run, True
        shapes = hash(tuple(map(_shape_of, feeds.values())))
        return {"seconds": seconds, "is_first": is_first, "is_new": tally.add_call(seconds, shapes, is_first)}


def _shape_of(value: Any) -> object:
    shape = getattr(value, "shape", None)
    if shape is None:
        return len(value) if isinstance(value, (list, tuple)) else None
    return tuple(shape() if callable(shape) else shape)


def _name_for(description: object) -> str:
    return f"{zlib.crc32(json.dumps(description, sort_keys=True).encode()):08x}"
