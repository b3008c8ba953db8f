"""Imports ONNX Runtime as programs would with a given set of folders, before any program is given them."""

from __future__ import annotations

import os
import site
import sys
from importlib.machinery import PathFinder
from typing import Any

from .imprint_runtime import cuda


def import_runtime(staged: list[str], overlay: str | None, leaving: list[str]) -> tuple[Any, dict[str, str]]:
    """onnxruntime, and the loader's complaints about its libraries.

    `staged` folders hold what is about to go into site-packages, and `leaving` the dist-info folders that go out.
    """
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != "imprint_autoload"]
    if sys.prefix == sys.base_prefix:  # programs see the user's packages, and an isolated child does not
        sys.path.append(site.getusersitepackages())
    sites = staged + [path for path in sys.path if path.endswith("-packages")]
    overlays = [overlay] if overlay else []
    sys.path[:0] = overlays + staged
    spec = PathFinder.find_spec("onnxruntime")
    major = cuda.major_of(os.path.dirname(spec.origin)) if spec and spec.origin else None
    errors = cuda.load(cuda.find(sites + overlays, major, leaving)) if major else {}
    import onnxruntime

    return onnxruntime, errors
