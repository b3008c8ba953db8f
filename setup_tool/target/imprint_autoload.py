"""The start-up hook: sends `import onnxruntime` to the runtime that imprint-setup proved, and loads its libraries.

Every program in the environment imports this file, so it imports nothing until onnxruntime is asked for.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MODULES = ("onnxruntime", "onnxruntime_ep_webgpu")
_DISTRIBUTIONS = ("onnxruntime-gpu", "onnxruntime-ep-webgpu")


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _MODULES:
            return None
        return _call("find_spec", name, sys.meta_path[sys.meta_path.index(self) + 1 :])

    def find_distributions(self, context: "Any" = None) -> "Any":
        """Only by name. A listing that showed the overlay would make pip uninstall from it."""
        name = str(getattr(context, "name", "")).lower().replace("_", "-")
        if name not in _DISTRIBUTIONS:
            return []
        return _call("find_distributions", name) or []


def _call(function: str, *arguments: object) -> "Any":
    try:
        __import__("imprint_runtime.importing")
        return getattr(sys.modules["imprint_runtime.importing"], function)(*arguments)
    except Exception as error:  # the import goes on as if we were not here
        if sys.stderr is not None and not getattr(sys.stderr, "closed", False):
            sys.stderr.write(f"imprint-setup's start-up hook failed ({error!r}). Run `imprint-setup update`.\n")
        return None


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
