"""Notes the calls that fill a program's SessionOptions, since most of what those hold cannot be read back."""

from __future__ import annotations

from functools import wraps
from weakref import WeakKeyDictionary

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OWN_WEIGHTS = "add_initializer"
CUSTOM_OPERATORS = "register_custom_ops_library"
_NOTED = (
    OWN_WEIGHTS,
    CUSTOM_OPERATORS,
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "add_session_config_entry",
)

_calls: WeakKeyDictionary[Any, list[tuple[str, Any, Any]]] = WeakKeyDictionary()


def start_noting(options_class: Any) -> None:
    for name in _NOTED:
        method = getattr(options_class, name, None)
        if method and not getattr(method, "is_wrapped_by_imprint", False):
            setattr(options_class, name, _noting(name, method))


def made_on(options: Any) -> list[tuple[str, Any, Any]]:
    """Each call's name, arguments and keywords."""
    try:
        return _calls.get(options, [])
    except TypeError:  # there are no options
        return []


def _noting(name: str, method: Any) -> Any:
    @wraps(method)
    def noting(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        _calls.setdefault(self, []).append((name, arguments, keywords))
        return result

    vars(noting)["is_wrapped_by_imprint"] = True
    return noting
