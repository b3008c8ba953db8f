"""Runs the checks and reports what happened. The parent decides what it means.

ONNX Runtime lists CUDA on a machine with no driver, and a cuDNN that lacks one file gives wrong numbers in silence.
So real operators run, with the fallback to the CPU forbidden.
"""

from __future__ import annotations

import glob
import io
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from . import drivers, graph
from .imprint_runtime import cuda, plugins
from .imprint_runtime.names import CPU, CUDA
from .protocol import reply
from .view import decide_for, import_runtime

if TYPE_CHECKING:
    from .smoke_checks import Check


def answer(
    view: dict[str, Any],
    provider: str,
    plugin: str | None,
    skipped: list[str],
    cudnn: bool,
    system_libraries: list[str],
) -> dict[str, Any]:
    if provider == CUDA:  # the driver takes as long to start as the runtime does to be imported
        threading.Thread(target=drivers.start, daemon=True).start()
    report: dict[str, Any] = {"provider": provider, "checks": {}, "stage": "import", "load_errors": {}}
    complaints = sys.stderr = io.StringIO()
    try:
        _run(report, view, plugin, skipped, cudnn)
    except Exception as error:
        report["error"] = f"{type(error).__name__}: {error}"
        if report["stage"] == "import":  # numpy explains a mismatch there, and the exception has no text
            report["error"] += " " + complaints.getvalue()[-2000:]
        report["free_memory"] = drivers.free_gpu_memory() if provider == CUDA else None
        report["load_errors"].update(drivers.unloadable(system_libraries))
        if provider == CUDA and "fallback to CPU EP" in str(error):
            _explain_loading(report)
    return {**report, "libraries": drivers.loaded(report.get("chosen", [])), "finished": True}


def _run(report: dict[str, Any], view: dict[str, Any], plugin: str | None, skipped: list[str], cudnn: bool) -> None:
    """`plugin` is the module that has the provider, unless the runtime does."""
    provider, decision = report["provider"], decide_for(view)
    report["chosen"] = [path for library in decision.libraries for path in library.files]
    report["foreign"] = cuda.foreign_copies(decision.libraries)
    reply(report)
    onnxruntime, errors = import_runtime(view, decision)
    from onnxruntime import InferenceSession  # noqa: F401  (a hollow package imports, but lacks it)

    from . import smoke_checks

    report["package"] = os.path.dirname(onnxruntime.__file__)
    report["version"] = str(getattr(onnxruntime, "__version__", ""))
    if not _passes(onnxruntime, smoke_checks.on_cpu(), CPU, report) or provider == CPU:
        return
    report["stage"] = "preload"
    reply(report)
    if plugin:
        plugins.register(onnxruntime, provider, plugin)
    elif provider == CUDA:
        # A library that is there and needs one that is not, such as the system's zlib.
        report["load_errors"] = {name: error for name, error in errors.items() if "shared object" in error}
        report["preload"] = cuda.preload_dlls(onnxruntime)
        report["providers"] = onnxruntime.get_available_providers()
    for check in smoke_checks.on_gpu():
        if check.name in skipped or (check.operator == "Conv" and not cudnn):
            report["checks"][check.name] = "skipped"
        elif check.operator == "AveragePool":  # a defect here spoils one operator, not the GPU
            try:
                _passes(onnxruntime, check, provider, report)
            except Exception:
                report["checks"][check.name] = "failed" if cudnn else "skipped"
        elif not _passes(onnxruntime, check, provider, report):
            return


def _passes(onnxruntime: Any, check: Check, provider: str, report: dict[str, Any]) -> bool:
    report["stage"] = check.name
    report["checks"][check.name] = "failed"
    reply(report)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if provider != CPU:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    model = graph.model(check.operator, check.inputs, check.expected, check.attributes)
    session = onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=0)
    if provider not in session.get_providers():  # older runtimes ignore both settings
        raise RuntimeError("the session made a silent fallback to CPU EP")
    [output] = session.run(None, check.inputs)
    expected = check.expected.astype("float64")
    error = float(abs(output - expected).max() / abs(expected).max())
    right = output.shape == expected.shape and error <= check.tolerance  # false for NaN too
    report["checks"][check.name] = "passed" if right else "wrong"
    if not right:
        shown = ", ".join(f"{value:.4g}" for value in output.flat) if output.size < 10 else None
        report.setdefault("wrong", {})[check.name] = f"[{shown}]" if shown else f"relative error {error:.2g}"
    return right


def _explain_loading(report: dict[str, Any]) -> None:
    """ONNX Runtime tells only stderr why its provider did not load. The loader tells us."""
    reply(report)  # loading a provider by hand can crash
    folder = glob.escape(os.path.join(report.get("package", os.devnull), "capi"))
    for name in ("shared", "cuda"):
        report["load_errors"].update(drivers.unloadable(glob.glob(f"{folder}/*onnxruntime_providers_{name}.*")))
