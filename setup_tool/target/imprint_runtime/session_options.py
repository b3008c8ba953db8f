"""Describes a program's SessionOptions, so that a replay can make the same."""

from __future__ import annotations

from . import option_calls
from .copies import Value, plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Not those for profiling and logs, which would write files.
_ATTRIBUTES = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "execution_mode",
    "execution_order",
    "graph_optimization_level",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "use_deterministic_compute",
)


def described(options: Any, named: dict[str, Any]) -> dict[str, Any]:
    """`named` has the session's other arguments. Raises NotCopiedError for options that no replay can have."""
    attributes = {name: int(getattr(options, name)) for name in _ATTRIBUTES if hasattr(options, name)}
    calls = []
    for name, arguments, keywords in option_calls.made_on(options):
        calls.append([name, plain(arguments), plain(keywords)])
    disabled = sorted(named.get("disabled_optimizers") or ())
    return {"attributes": attributes, "calls": calls, "disabled_optimizers": disabled}


def summary_of(description: dict[str, Any]) -> list[Any]:
    """What tells one set of options from another, without the weights that they may hold."""
    calls = []
    for name, arguments, _ in description["calls"]:
        calls.append([name, [argument for argument in arguments if isinstance(argument, (str, int))]])
    return [description["attributes"], calls, description["disabled_optimizers"]]


def rebuilt(onnxruntime: Any, description: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The options, and the values that must live as long as they do."""
    options, values = onnxruntime.SessionOptions(), []
    for name, value in description["attributes"].items():
        setattr(options, name, type(getattr(options, name))(value))
    for name, arguments, keywords in description["calls"]:
        values.append(with_values(onnxruntime, arguments))
        getattr(options, name)(*values[-1], **keywords)
    return options, values


def with_values(onnxruntime: Any, unpickled: Any) -> Any:
    """Makes an OrtValue of each `Value` again."""
    if isinstance(unpickled, list):
        return [with_values(onnxruntime, item) for item in unpickled]
    if not isinstance(unpickled, dict):
        return unpickled
    if list(unpickled) == [Value.__name__]:
        return onnxruntime.OrtValue.ortvalue_from_numpy(unpickled[Value.__name__])
    return {key: with_values(onnxruntime, item) for key, item in unpickled.items()}
