"""Which of a session's calls can run with a tuned setting, and with which RunOptions."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from . import logs, noting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Collection

_ADD_ENTRY = "add_run_config_entry"
_SHRINK = "memory.enable_memory_arena_shrinkage"  # fastembed asks for it, of each arena that it expects

_followers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by RunOptions of ours: the program's that they copy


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
    calls = noting.calls_on(run_options)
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
    return (noting.calls_on(run_options) or {}).get(_ADD_ENTRY, {})
