"""Imports ONNX Runtime as programs will once a run has ended, before any program is given it."""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any

from .imprint_runtime import cuda
from .imprint_runtime.decision import Decision, Layout, decide
from .imprint_runtime.folders import PACKAGE


def decide_for(view: dict[str, Any]) -> Decision:
    """`view` is a `View` of `smoke/run.py`. It has no verdicts, since an earlier one must not decide a test."""
    layout = Layout(
        home="",
        record={"overlay": view["overlay"]},
        state={},
        python="{}.{}".format(*sys.version_info),
        sites=view["staged"] + view["sites"],
        found=view["found"],
        leaving=view["leaving"],
    )
    return decide(layout)


def import_runtime(view: dict[str, Any], decision: Decision) -> tuple[Any, dict[str, str]]:
    """onnxruntime, and the loader's complaints about its libraries."""
    # The installed hook follows runtime.json, which still names the runtime that this one may replace.
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != "imprint_autoload"]
    sys.path[:0] = filter(None, [*view["plugins"], decision.overlay, *view["staged"]])
    sys.path += [site for site in view["sites"] if site not in sys.path]  # an isolated child lacks the user's
    errors = cuda.load(decision.libraries)
    spec = PathFinder.find_spec(PACKAGE, [decision.root]) if decision.root else None
    if spec and spec.loader and PACKAGE not in sys.modules:
        sys.modules[PACKAGE] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[PACKAGE])
    return __import__(PACKAGE), errors
