"""A copy of what a program asks of a session, made when it asks, or why there can be none.

It is plain data, which a replay can read too, so nothing of the program's stays alive for our sake.
"""

from __future__ import annotations

import os
from typing import Any

from .. import logs
from ..decision import Decision
from ..names import CPU, CUDA, TAKES_NO_NODES
from ..option_calls import CANCEL_LOAD, SET_THREAD_POOL, calls_on, functions_called, is_load_cancelled, snapshot
from ..sessions import Request

DATA_FOLDER = "session.model_external_initializers_file_folder_path"  # for a model in memory
RECORD_PLACEMENT = "session.record_ep_graph_assignment_info"
ADD_ENTRY = "add_session_config_entry"
IS_REFUSED = "ONNX Runtime does not grant its `providers`, which must be a list of names or of (name, options) tuples"
DATA_IS_ELSEWHERE = "its external data is not beside its file"

_TIED_TO_THE_DEVICE = ("user_compute_stream", "enable_cuda_graph", "gpu_external_alloc", "enableGraphCapture")
_SESSIONS_OWN_STEPS = ("_create_inference_session", "_reset_session", "_bind_session", "_validate_input")
_REPEATABLE = (ADD_ENTRY, "add_free_dimension_override_by_name", "add_free_dimension_override_by_denotation")
_WHY_NOT_WITH = {  # an attribute
    "optimized_model_filepath": "it writes an optimised model, which would fit only the new provider",
    "enable_profiling": "it writes a profile of its own providers",
    "use_per_session_threads": "it uses a global thread pool",
}
_ENTRIES_ABOUT_ITS_PROVIDER = (
    *("ep.", "session.disable_cpu_ep_fallback", RECORD_PLACEMENT, "session.collect_node"),
    *("session.layer_assignment", "session.name_based_layer", "session.node_partition", "session.resource_cuda"),
)
# By how their names start, the options that change only speed, memory or the log. Any other may change an answer.
_HARMLESS = (
    *("intra_op", "inter_op", "execution_", "enable_cpu_mem_arena", "enable_mem_", "log", "profile_file_prefix"),
    *("session.intra_op", "session.inter_op", "session.force_spinning_stop", "session.dynamic_block_base"),
    *("session.use_env_allocators", DATA_FOLDER, "enable_fallback"),
    *("device_id", "gpu_mem_limit", "arena_extend_strategy", "do_copy_in_default_stream"),
)


class LeftAloneError(Exception):
    """Its argument says why a session must stay as its program made it."""


def nothing() -> dict[str, Any]:
    """The copy of no options."""
    return {"attributes": {}, "calls": {}, "named": {}}


def copy_of(request: Request, session: Any, onnxruntime: Any, decision: Decision) -> dict[str, Any]:
    """Raises LeftAloneError if the session cannot be made again elsewhere. `tune` and programs both go by this."""
    if request.model and data_folder_of(request.options):
        raise LeftAloneError(DATA_IS_ELSEWHERE)
    _check_providers(request, onnxruntime, decision)
    for kind in type(session).__mro__:
        if not kind.__module__.startswith("onnxruntime.capi") and vars(kind).keys() & _SESSIONS_OWN_STEPS:
            raise LeftAloneError(f"its class, {kind.__name__}, makes or checks it in a way of its own")
    why_not = why_not_its_own_options(request)
    if why_not:
        raise LeftAloneError(why_not)
    copy = nothing() if request.options is None else copy_of_options(onnxruntime, request.options)
    for name, value in request.named.items():
        if type(value) in (str, int, bool):
            copy["named"][name] = value
        elif isinstance(value, (list, tuple, set, frozenset)) and set(map(type, value)) <= {str}:
            copy["named"][name] = sorted(value)
        elif value is not None:
            raise LeftAloneError(f"its argument {name} cannot be copied")
    level = copy["attributes"].get("log_severity_level", logs.level)
    if min(level, logs.level) < logs.WARNING:
        raise LeftAloneError("it asks for a detailed log of its own providers")
    return copy


def copy_of_options(onnxruntime: Any, options: Any) -> dict[str, Any]:
    """Raises LeftAloneError if they have what cannot be copied."""
    calls = calls_on(options)
    if calls is None:
        raise LeftAloneError("its SessionOptions were not made in Python, and cannot be read")
    calls = snapshot(calls)
    if not is_load_cancelled(options):  # a copy follows that flag from now on
        calls.pop(CANCEL_LOAD, None)
    for method in calls:
        if method not in _REPEATABLE:
            usual = "custom operators, weights in memory or devices"
            raise LeftAloneError(f"its SessionOptions were given what cannot be copied, such as {usual} ({method})")
    for key in calls.get(ADD_ENTRY, ()):
        if key.startswith(_ENTRIES_ABOUT_ITS_PROVIDER):
            raise LeftAloneError(f"its SessionOptions have {key}")
    return {**nothing(), "calls": calls, "attributes": _changed_attributes(options, onnxruntime.SessionOptions())}


def why_not_its_own_options(request: Request) -> str | None:
    if SET_THREAD_POOL in functions_called:
        return _WHY_NOT_WITH["use_per_session_threads"]
    if request.named.get("read_config_from_model") or os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1":
        return "it takes its options from the model"
    return None


def is_on_the_cpu(request: Request, onnxruntime: Any) -> bool:
    """As its program asks for it."""
    available = onnxruntime.get_available_providers()
    names = [name for name, _ in request.providers if name in available and name != TAKES_NO_NODES]
    return names[:1] in ([], [CPU])


def lacks_a_provider(request: Request, onnxruntime: Any) -> bool:
    """Whether one that it named, and that is on offer, did not load."""
    available = onnxruntime.get_available_providers()
    return any(name in available and name not in request.got for name, _ in request.providers)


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


def with_attributes(copy: dict[str, Any], **attributes: int | str) -> dict[str, Any]:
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


def _check_providers(request: Request, onnxruntime: Any, decision: Decision) -> None:
    if request.is_malformed:
        raise LeftAloneError(IS_REFUSED)
    ours = [CPU, CUDA, TAKES_NO_NODES, *(plugin.name for plugin in decision.plugins)]
    for name, options in request.copied_providers():
        if name not in ours and name in onnxruntime.get_available_providers():
            raise LeftAloneError(f"it runs on {name}, which imprint-setup does not provide")
        for option in _TIED_TO_THE_DEVICE:
            if options.get(option, "0").lower() not in ("0", "false"):
                raise LeftAloneError(f"its provider has the option {option}")
        if name == CUDA and "device_id" in options:
            tested = decision.tested_device()
            if tested is not None and options["device_id"] != str(tested):
                raise LeftAloneError("it names another GPU than the tested one")


def _changed_attributes(options: Any, defaults: Any) -> dict[str, Any]:
    changed = {}
    for name in dir(defaults):
        if not isinstance(getattr(type(defaults), name, None), property):
            continue
        value = getattr(options, name)
        if value == getattr(defaults, name):
            continue
        if name in _WHY_NOT_WITH:
            raise LeftAloneError(_WHY_NOT_WITH[name])
        changed[name] = value if isinstance(value, str) else int(value)
    return changed
