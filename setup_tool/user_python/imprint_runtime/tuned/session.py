"""Makes a session's calls with its tuned setting, and has the program's own session make those that it cannot."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from .. import logs
from ..interruptions import is_from_a_signal_handler
from ..names import CPU, CUDA
from ..sessions import NEVER_TUNED
from . import gpu_use, session_options
from .handlers import HANDLER, Handler
from .setting import RefusedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Collection

    from .own_session import OwnSession
    from .setting import Setting

# The checks of inputs and outputs come before any node runs, and a cancelled call ends alike on every provider.
_SAME_ON_EVERY_PROVIDER = (
    *("INVALID_ARGUMENT : Got invalid dimensions", "INVALID_ARGUMENT : Invalid rank"),
    *("INVALID_ARGUMENT : Invalid input", "INVALID_ARGUMENT : Invalid output", "INVALID_ARGUMENT : Unexpected input"),
    *("Required inputs (", "Exiting due to terminate flag"),
)
_ABOUT_AN_INDEX = ("out of data bounds", "invalid indice", "invalid index", "in index tensor", "division by zero")
_ADD_ENTRY = "add_run_config_entry"
_SHRINK = "memory.enable_memory_arena_shrinkage"  # fastembed asks for it, of each arena that it expects

_followers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by RunOptions of ours: the program's that they copy


class TunedSession(Handler):
    def __init__(self, setting: Setting, inner: Any, own: OwnSession, has_cuda: bool, on_end: Callable[..., None]):
        """`inner` has the setting. `has_cuda` is about the program's providers. `on_end` is told why it gives way."""
        self._setting, self._inner, self._own, self._on_end = setting, inner, own, on_end
        self._initializers = {each.name for each in inner.get_overridable_initializers()}
        self._has_cuda = has_cuda
        self._why_ended = ""
        self._free_unused = gpu_use.free_unused if gpu_use.is_plugin(setting.provider) else None

    def __del__(self) -> None:
        self._inner = None
        if self._free_unused:
            self._free_unused()

    @property
    def provider(self) -> str:
        if self._inner is None or gpu_use.why_out_of_reach(self._setting.provider):
            return self._own.provider
        return self._setting.provider

    def run(self, method: Any, session: Any, output_names: Any, feeds: Any, run_options: Any) -> Any:
        inner = self._inner
        why = self._why_ended or gpu_use.why_out_of_reach(self._setting.provider)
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

    def _run_tuned(self, method: Any, inner: Any, output_names: Any, feeds: Any, run_options: Any) -> Any:
        setting = self._setting
        if setting.provider == CUDA:
            return logs.silently(setting.run, method, inner, output_names, feeds, run_options)
        run_options = _without_gpu_arenas(run_options)
        if setting.provider == CPU:
            return setting.run(method, inner, output_names, feeds, run_options)
        with gpu_use.plugin_lock:
            why = gpu_use.why_out_of_reach(setting.provider)  # which can change while a call waits for its turn
            if why:
                raise RuntimeError(why)
            return logs.silently(setting.run, method, inner, output_names, feeds, run_options)


def _says(error: Exception, phrases: tuple[str, ...]) -> bool:
    return any(phrase in str(error) for phrase in phrases)


def _without_gpu_arenas(run_options: Any) -> Any:
    return run_options and without_gpu_arenas(run_options)


def cause_of(error: Exception) -> str:
    """ONNX Runtime's own text has C++ signatures and the host's name."""
    import re

    text = " ".join(str(error).split())
    known = re.search(r"\bCU\w* failure[^;]*|Failed to allocate memory[\w ]*", text)
    cause = known[0] if known else re.sub(r".*(::\S*|was false\.)", "", text)
    return cause[:200].strip(" .") or type(error).__name__


def why_not_plain(feeds: Any, run_options: Any, initializers: Collection[str], has_cuda: bool) -> str | None:
    """Why only the program's own providers can make this call. `has_cuda` is about those."""
    for name, value in feeds.items() if hasattr(feeds, "items") else ():
        if name in initializers:
            return "a call overrides the model's weights"
        if not (hasattr(value, "shape") or isinstance(value, (list, dict))):  # None, for one, crashes a GPU's provider
            return f"a call has {type(value).__name__} as an input"
        if hasattr(value, "device_name") and value.device_name() != "cpu":
            return "a call has values in a GPU's memory"
    if run_options is None:
        return None
    calls = session_options.calls_on(run_options)
    if calls is None or calls.keys() - {_ADD_ENTRY} or _entries_of(run_options).keys() - {_SHRINK}:
        return "a call's RunOptions have an adapter or an entry that was not measured"
    if 0 <= run_options.log_severity_level < logs.WARNING:
        return "a call asks for a detailed log"
    if "gpu" in _entries_of(run_options).get(_SHRINK, "") and not has_cuda:
        return "a call asks to free the memory of a GPU that it does not have"
    return None


def without_gpu_arenas(run_options: Any) -> Any:
    """RunOptions for a session that is not on CUDA, although its program's is. ONNX Runtime would fail the call."""
    arenas = _entries_of(run_options).get(_SHRINK, "").split(";")
    others = [arena for arena in arenas if not arena.startswith("gpu")]
    if others == arenas:
        return run_options
    ours = type(run_options)()
    if others:
        ours.add_run_config_entry(_SHRINK, ";".join(others))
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


def _entries_of(run_options: Any) -> dict[str, str]:
    return (session_options.calls_on(run_options) or {}).get(_ADD_ENTRY, {})
