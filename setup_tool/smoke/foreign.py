"""Finds out whether another copy of an NVIDIA library is what made a smoke test fail."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .._plumbing.redaction import anonymous
from .._plumbing.words import listed
from ..target.imprint_runtime.loading import HOW_TO_CLEAR
from .causes import Cause
from .run import SmokeResult

_CAUSED_BY_LIBRARIES = ("wrong_results", "smoke_error", "smoke_crashed", "library_missing", "import_failed")


def judged_without_foreign_copies(result: SmokeResult, test: Callable[[Mapping[str, str]], SmokeResult]) -> SmokeResult:
    """Repeats a failed test with variables that leave those copies out. Only that says something of the runtime."""
    failure, foreign = result.failure, result.foreign
    if not (failure and foreign and failure.code in _CAUSED_BY_LIBRARIES):
        return result
    control = test(_variables_without(foreign))
    if not control.failure:
        return replace(control, foreign=foreign, fails_with=foreign)
    if not control.foreign and control.failure.code in (failure.code, "wrong_results"):
        return replace(control, foreign=foreign)
    return replace(result, failure=blaming(foreign, failure.message), fails_with=foreign)


def blaming(foreign: Sequence[str], what_happened: str) -> Cause:
    files = listed([anonymous(path) for path in foreign[:3]])
    message = f"{what_happened} It had another copy of NVIDIA's libraries within reach: {files}."
    return Cause("foreign_library", message, HOW_TO_CLEAR, lasting=False)


def _variables_without(foreign: Sequence[str]) -> dict[str, str]:
    folders = {os.path.dirname(path) for path in foreign}
    name = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
    path = [each for each in os.environ.get(name, "").split(os.pathsep) if os.path.abspath(each) not in folders]
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    names = {os.path.basename(path) for path in foreign}
    kept = [each for each in preloaded if os.path.basename(each) not in names]
    return {name: os.pathsep.join(path), "LD_PRELOAD": " ".join(kept)}
