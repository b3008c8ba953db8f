"""Makes a session's calls with its tuned setting, and has the program's own session make those that it cannot."""

from __future__ import annotations

from typing import Any, Callable
from weakref import WeakKeyDictionary

from .. import logs
from ..interruptions import is_from_a_signal_handler
from ..names import CPU, CUDA
from ..sessions import NEVER_TUNED
from . import gpu_use
from .guarded_session import GuardedSession, RefusedError
from .handlers import HANDLER, SHRINK, Handler, arenas_to_shrink, why_not_plain
from .own_session import OwnSession

# The checks of inputs and outputs come before any node runs, and a cancelled call ends alike on every provider.
_SAME_ON_EVERY_PROVIDER = (
    *("INVALID_ARGUMENT : Got invalid dimensions", "INVALID_ARGUMENT : Invalid rank"),
    *("INVALID_ARGUMENT : Invalid input", "INVALID_ARGUMENT : Invalid output", "INVALID_ARGUMENT : Unexpected input"),
    *("Required inputs (", "Exiting due to terminate flag"),
)
_ABOUT_AN_INDEX = ("out of data bounds", "invalid indice", "invalid index", "in index tensor", "division by zero")
_followers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by RunOptions of ours: the program's that they copy


class TunedSession(Handler):
    def __init__(self, inner: GuardedSession, own: OwnSession, has_cuda: bool, on_end: Callable[..., None]):
        """`has_cuda` is about the program's providers. `on_end` is told why it gives way."""
        self._inner: GuardedSession | None = inner
        self._provider, self._own, self._on_end = inner.setting.provider, own, on_end
        self._initializers = {each.name for each in inner.session.get_overridable_initializers()}
        self._has_cuda = has_cuda
        self._why_ended = ""
        self._free_unused = gpu_use.free_unused if gpu_use.is_plugin(self._provider) else None

    def __del__(self) -> None:
        self._inner = None
        if self._free_unused:
            self._free_unused()

    @property
    def provider(self) -> str:
        if self._inner is None or gpu_use.why_out_of_reach(self._provider):
            return self._own.provider
        return self._provider

    def run(self, method: Any, session: Any, output_names: Any, feeds: Any, run_options: Any) -> Any:
        inner = self._inner
        why = self._why_ended or gpu_use.why_out_of_reach(self._provider)
        why = why or why_not_plain(feeds, run_options, self._initializers, self._has_cuda)
        if why or inner is None:
            self.hand_over(session, why or self._why_ended)
            return method(session, output_names, feeds, run_options)

        try:
            return self._run_tuned(method, inner, output_names, feeds, run_options)
        except RefusedError as refusal:
            is_refused, why = True, str(refusal)
        except Exception as error:
            if is_from_a_signal_handler(error) or _says(error, _SAME_ON_EVERY_PROVIDER):
                raise
            is_refused, why = _says(error, _ABOUT_AN_INDEX), cause_of(error)
        if is_refused:  # the program's own providers may be on a GPU, which would answer
            return method(self._own.on_the_cpu(why), output_names, feeds, _without_gpu_arenas(run_options))
        # If this fails too, the call is at fault: the program gets its usual error, and the setting stays.
        outputs = method(self._as_asked(session, why), output_names, feeds, run_options)
        self.hand_over(session, why, has_failed=True)
        return outputs

    def hand_over(self, session: Any, why: str, has_failed: bool = False) -> None:
        """In one step, since another thread may be calling it."""
        attributes = dict(vars(self._as_asked(session, why)))
        for name in (NEVER_TUNED, "_sess_options", "_sess_options_initial"):  # the session has the program's
            del attributes[name]
        vars(session).update(attributes)
        vars(session).pop(HANDLER, None)
        if not self._why_ended:
            self._why_ended = why
            self._inner = None
            self._on_end(why, has_failed)
        if self._free_unused:
            self._free_unused()

    def _as_asked(self, session: Any, why: str) -> Any:
        return self._own.as_asked(why, vars(session).get("_enable_fallback", True))

    def _run_tuned(self, method: Any, inner: GuardedSession, output_names: Any, feeds: Any, run_options: Any) -> Any:
        if self._provider == CUDA:
            return logs.silently(inner.run, method, output_names, feeds, run_options)
        run_options = _without_gpu_arenas(run_options)
        if self._provider == CPU:
            return inner.run(method, output_names, feeds, run_options)
        with gpu_use.plugin_lock:
            why = gpu_use.why_out_of_reach(self._provider)  # which can change while a call waits for its turn
            if why:
                raise RuntimeError(why)
            return logs.silently(inner.run, method, output_names, feeds, run_options)


def _says(error: Exception, phrases: tuple[str, ...]) -> bool:
    return any(phrase in str(error) for phrase in phrases)


def cause_of(error: Exception) -> str:
    """ONNX Runtime's own text has C++ signatures and the host's name."""
    import re

    text = " ".join(str(error).split())
    known = re.search(r"\bCU\w* failure[^;]*|Failed to allocate memory[\w ]*", text)
    cause = known[0] if known else re.sub(r".*(::\S*|was false\.)", "", text)
    return cause[:200].strip(" .") or type(error).__name__


def _without_gpu_arenas(run_options: Any) -> Any:
    """RunOptions for a session that is not on CUDA, although its program's is. ONNX Runtime would fail the call."""
    if run_options is None:
        return None
    arenas = arenas_to_shrink(run_options).split(";")
    others = [arena for arena in arenas if not arena.startswith("gpu")]
    if others == arenas:
        return run_options
    ours = type(run_options)()
    if others:
        ours.add_run_config_entry(SHRINK, ";".join(others))
    ours.only_execute_path_to_fetches = run_options.only_execute_path_to_fetches
    _followers[ours] = run_options
    ours.terminate = run_options.terminate
    return ours


def pass_on_cancellation(kind: Any) -> None:
    """Has `terminate` reach a call that runs with our copy of the RunOptions."""
    terminate = kind.terminate

    def set_terminate(self: Any, value: bool) -> None:
        terminate.fset(self, value)
        for reference in _followers.keyrefs():
            ours = reference()
            if ours is not None and _followers.get(ours) is self:
                terminate.fset(ours, value)

    kind.terminate = property(terminate.fget, set_terminate, doc=terminate.__doc__)
