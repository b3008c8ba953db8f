"""Runs the checks and reports what happened. The parent decides what it means."""

from __future__ import annotations

import contextlib
import glob
import io
import os
from typing import TYPE_CHECKING, Any

from . import graph, libraries, lifeline
from .imprint_runtime import CPU, CUDA, load_libraries
from .protocol import reply

if TYPE_CHECKING:
    from .checks import Check


def answer(parent: int, cuda: bool, cudnn: bool, system_libraries: list[str]) -> dict[str, Any]:
    lifeline.follow(parent)
    report: dict[str, Any] = {"checks": {}, "stage": "import"}
    try:
        _run(report, cuda, cudnn)
    except Exception as error:
        report["error"] = f"{type(error).__name__}: {error}"
        report["free_memory"] = libraries.free_gpu_memory() if cuda else None
        report["load_errors"] = libraries.answer(system_libraries)
        if "fallback to CPU EP" in str(error):
            _explain_loading(report)
    return {**report, "libraries": libraries.loaded(), "finished": True}


def _run(report: dict[str, Any], cuda: bool, cudnn: bool) -> None:
    reply(report)
    import onnxruntime
    from onnxruntime import InferenceSession  # noqa: F401  (a hollow package imports, but lacks it)

    from . import checks

    report["package"] = os.path.dirname(onnxruntime.__file__)
    if not _passes(onnxruntime, checks.on_cpu(), CPU, report) or not cuda:
        return
    report["stage"] = "preload"
    reply(report)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        load_libraries(onnxruntime)
    report["preload"] = printed.getvalue()
    report["providers"] = onnxruntime.get_available_providers()
    for check in checks.on_cuda():
        if check.operator == "Conv" and not cudnn:
            report["checks"][check.name] = "skipped"
        elif check.operator == "AveragePool":  # a defect here spoils one operator, not the GPU
            try:
                _passes(onnxruntime, check, CUDA, report)
            except Exception:
                report["checks"][check.name] = "failed" if cudnn else "skipped"
        elif not _passes(onnxruntime, check, CUDA, report):
            return


def _passes(onnxruntime: Any, check: Check, provider: str, report: dict[str, Any]) -> bool:
    report["stage"] = check.name
    report["checks"][check.name] = "failed"
    reply(report)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if provider == CUDA:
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
        report["load_errors"].update(libraries.answer(glob.glob(f"{folder}/*onnxruntime_providers_{name}.*")))
