"""A copy of what a program asks of a session, made when it asks. It is plain data, which a replay can read too.

Only names, text and numbers are kept, so nothing of the program's stays alive for our sake.
"""

from __future__ import annotations

import os
import sys
from functools import wraps
from typing import Any, Callable
from weakref import WeakKeyDictionary

from .. import logs
from ..sessions import named_like

DATA_FOLDER = "session.model_external_initializers_file_folder_path"  # for a model in memory
ADD_ENTRY = "add_session_config_entry"

_REPEATABLE = (ADD_ENTRY, "add_free_dimension_override_by_name", "add_free_dimension_override_by_denotation")
_WHY_NOT_REPEATABLE = {  # by how a method's name starts
    "register_custom_ops": "it uses custom operators",
    "add_initializer": "it sets weights with add_initializer",
    "add_external_initializers": "it is given weights in memory",
    "add_provider": "its SessionOptions choose its devices",
    "set_provider": "its SessionOptions choose its devices",
}
_WHY_NOT_WITH = {  # an attribute
    "optimized_model_filepath": "it writes an optimised model, which would fit only the new provider",
    "enable_profiling": "it writes a profile of its own providers",
    "use_per_session_threads": "it uses a global thread pool",
}
_ENTRIES_ABOUT_ITS_PROVIDER = (
    *("ep.", "session.disable_cpu_ep_fallback", "session.record_ep_graph_assignment_info", "session.collect_node"),
    *("session.layer_assignment", "session.name_based_layer", "session.node_partition", "session.resource_cuda"),
)
# By how their names start, the options that change only speed, memory or the log. Any other may change an answer.
_HARMLESS = (
    *("intra_op", "inter_op", "execution_", "enable_cpu_mem_arena", "enable_mem_", "log", "profile_file_prefix"),
    *("session.intra_op", "session.inter_op", "session.force_spinning_stop", "session.dynamic_block_base"),
    *("session.use_env_allocators", DATA_FOLDER, "enable_fallback"),
    *("device_id", "gpu_mem_limit", "arena_extend_strategy", "do_copy_in_default_stream"),
)
SET_SEED, SET_THREAD_POOL = "set_seed", "set_global_thread_pool_sizes"

functions_called: set[str] = set()  # of those two
originals: dict[str, Any] = {}  # the functions that were replaced, by name

_calls: WeakKeyDictionary[Any, dict[str, dict[str, Any]]] = WeakKeyDictionary()


class NotCopiedError(Exception):
    """Its argument says why the session, or the call, cannot be made again elsewhere."""


def nothing() -> dict[str, Any]:
    """The copy of no options."""
    return {"attributes": {}, "calls": {}, "named": {}}


def copy_of(onnxruntime: Any, options: Any, named: dict[str, Any]) -> dict[str, Any]:
    """`options` is the program's SessionOptions, and `named` has the session's other arguments."""
    if SET_THREAD_POOL in functions_called:
        raise NotCopiedError(_WHY_NOT_WITH["use_per_session_threads"])
    if named.get("read_config_from_model") or os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1":
        raise NotCopiedError("it takes its options from the model")
    copy = nothing()
    if options is not None:
        copy["calls"] = _calls_on(options)
        copy["attributes"] = _changed_attributes(options, onnxruntime.SessionOptions())
    copy["named"] = {name: _plain_argument(name, value) for name, value in named.items() if value is not None}
    level = copy["attributes"].get("log_severity_level", logs.level)
    if min(level, logs.level) < logs.WARNING:
        raise NotCopiedError("it asks for a detailed log of its own providers")
    return copy


def rebuilt(onnxruntime: Any, copy: dict[str, Any]) -> Any:
    options = onnxruntime.SessionOptions()
    for name, value in copy["attributes"].items():
        setattr(options, name, type(getattr(options, name))(value))
    for method, values in copy["calls"].items():
        for key, value in values.items():
            getattr(options, method)(key, value)
    return options


def data_folder_of(options: Any) -> str | None:
    """`options` is the program's SessionOptions."""
    return (calls_on(options) or {}).get(ADD_ENTRY, {}).get(DATA_FOLDER)


def with_entry(copy: dict[str, Any], key: str, value: str) -> dict[str, Any]:
    entries = {**copy["calls"].get(ADD_ENTRY, {}), key: value}
    return {**copy, "calls": {**copy["calls"], ADD_ENTRY: entries}}


def without_data_folder(copy: dict[str, Any]) -> dict[str, Any]:
    entries = {key: value for key, value in copy["calls"].get(ADD_ENTRY, {}).items() if key != DATA_FOLDER}
    return {**copy, "calls": {**copy["calls"], ADD_ENTRY: entries}}


def with_attributes(copy: dict[str, Any], **attributes: int) -> dict[str, Any]:
    return {**copy, "attributes": {**copy["attributes"], **attributes}}


def conditions_of(copy: dict[str, Any], providers: list[tuple[str, dict[str, str]]]) -> dict[str, str]:
    """The options that can change an answer. A setting reaches only the sessions that have the same."""
    groups = [("", copy["attributes"]), ("", copy["named"]), *copy["calls"].items(), *providers]
    conditions = {}
    for group, values in groups:
        is_a_dimension = group.startswith("add_free_dimension")  # whose name is the model's own
        for name, value in values.items():
            if is_a_dimension or not name.startswith(_HARMLESS):
                conditions[f"{group} {name}".strip()] = str(value)
    return conditions


def _calls_on(options: Any) -> dict[str, dict[str, Any]]:
    calls = calls_on(options)
    if calls is None:
        raise NotCopiedError("its SessionOptions were not made in Python, and cannot be read")
    for method in calls:
        if method not in _REPEATABLE:
            known = [why for start, why in _WHY_NOT_REPEATABLE.items() if method.startswith(start)]
            raise NotCopiedError(known[0] if known else f"its SessionOptions were given {method}")
    for key in calls.get(ADD_ENTRY, ()):
        if key.startswith(_ENTRIES_ABOUT_ITS_PROVIDER):
            raise NotCopiedError(f"its SessionOptions have {key}")
    return {method: dict(values) for method, values in calls.items()}


def _changed_attributes(options: Any, defaults: Any) -> dict[str, Any]:
    changed = {}
    for name in dir(defaults):
        if not isinstance(getattr(type(defaults), name, None), property):
            continue
        value = getattr(options, name)
        if value == getattr(defaults, name):
            continue
        if name in _WHY_NOT_WITH:
            raise NotCopiedError(_WHY_NOT_WITH[name])
        changed[name] = value if isinstance(value, str) else int(value)
    return changed


def _plain_argument(name: str, value: Any) -> Any:
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, (list, tuple, set, frozenset)) and all(type(item) is str for item in value):
        return sorted(value)
    raise NotCopiedError(f"its argument {name} cannot be copied")


def start(onnxruntime: Any) -> None:
    if originals:
        return
    _note_methods(onnxruntime.SessionOptions)
    _note_methods(onnxruntime.RunOptions)
    _note_function(onnxruntime, SET_SEED, lambda *_, **__: functions_called.add(SET_SEED))
    _note_function(onnxruntime, SET_THREAD_POOL, lambda *_, **__: functions_called.add(SET_THREAD_POOL))
    _note_function(onnxruntime, "set_default_logger_severity", logs.note_level)
    _note_function(onnxruntime, "set_default_logger_callback", logs.note_callback)
    logs.start(originals["set_default_logger_severity"])


def calls_on(options: Any) -> dict[str, dict[str, Any]] | None:
    """For each method that was called, the values that it set by key. None for options that we did not see made."""
    try:
        return _calls.get(options)
    except TypeError:  # it is not even an options object
        return None


def inherit(session: Any, options: Any) -> None:
    """A session's own copy of its options has all that the program's had. insightface makes more sessions with it."""
    its_own, calls = vars(session).get("_sess_options"), {} if options is None else calls_on(options)
    if its_own is not None and calls is not None and calls_on(its_own) is None:
        _calls[its_own] = {method: dict(values) for method, values in calls.items()}


def _note_methods(kind: Any) -> None:
    for name in dir(kind):
        is_a_change = not name.startswith(("_", "get_", "has_")) and callable(getattr(kind, name))
        if is_a_change or name == "__init__":
            setattr(kind, name, _noting(name, getattr(kind, name)))


def _noting(name: str, method: Any) -> Any:
    @wraps(method)
    def noting(self: Any, *arguments: Any, **named: Any) -> Any:
        result = method(self, *arguments, **named)
        if name == "__init__":
            _calls[self] = {}
        elif self in _calls:
            values = _calls[self].setdefault(name, {})
            if len(arguments) == 2 and _is_plain(*arguments):
                values[arguments[0]] = arguments[1]
            else:
                _calls[self].setdefault(f"{name}(...)", {})  # which nothing can repeat
        return result

    return noting


def _is_plain(key: object, value: object) -> bool:
    return type(key) is str and type(value) in (str, int)


def _note_function(onnxruntime: Any, name: str, note: Callable[..., None]) -> None:
    original = originals[name] = getattr(onnxruntime, name, None)
    if original is None:  # an older release
        return

    def noting(*arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        note(*arguments, **named)
        return result

    noting.__name__ = name
    for module in (onnxruntime, sys.modules.get("onnxruntime.capi._pybind_state")):
        if getattr(module, name, None) is original:
            setattr(module, name, named_like(original, noting))
