"""The start-up hook: when a program imports onnxruntime, load the CUDA libraries of NVIDIA's wheels.

Every program in the environment imports this file, so it imports nothing until then.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "onnxruntime":
            return None
        try:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    _preload_after(spec.loader)
                    return spec
        except Exception:  # the import goes on as if we were not here
            pass
        return None


def _preload_after(loader: "Any") -> None:
    execute = loader.exec_module

    def exec_module(module: "ModuleType") -> None:
        if module.__name__ != "onnxruntime":
            execute(module)
            return
        try:
            execute(module)
        except ImportError as error:  # some builds (1.27) link the CUDA runtime, so they need it before any preload
            if not _call("load_named_in", str(error)):
                raise
            execute(module)
        _call("preload")

    loader.exec_module = exec_module


def _call(function: str, *arguments: str) -> object:
    try:
        return getattr(__import__("imprint_runtime"), function)(*arguments)
    except Exception as error:
        if sys.stderr is not None and not getattr(sys.stderr, "closed", False):
            sys.stderr.write(f"imprint_runtime could not preload CUDA: {error!r}\n")
        return None


sys.meta_path.insert(0, _Finder())
