"""Lets a program use the ONNX Runtime that imprint-setup proved. It needs only the standard library.

session = onnxruntime.InferenceSession(path, providers=imprint_runtime.providers(path))
"""

from __future__ import annotations

import os

from . import cuda, importing, records
from .sessions import CPU, CUDA, WEBGPU

TYPE_CHECKING = False  # `typing` takes longer to import than all of this
if TYPE_CHECKING:
    from typing import Any

__all__ = ["CPU", "CUDA", "WEBGPU", "preload", "providers"]


def preload() -> None:
    """Load the libraries that the GPU needs, once. The start-up hook does this by itself."""
    importing.import_runtime()


def providers(model_path: str | os.PathLike[str] | None = None) -> list[Any]:
    """The `providers` argument for the proven device, or what `imprint-setup check --save` found for a model."""
    onnxruntime = importing.import_runtime()
    verdict = records.verdict_in_force()
    provider = _proven_provider(onnxruntime, verdict)
    if provider == CPU:
        return [CPU]
    options: dict[str, Any] = {}
    saved = records.saved_setting(model_path, verdict.get("key")) if model_path else None
    if saved:
        provider, options = saved
    if provider == CPU or (provider == WEBGPU and not importing.register_webgpu(onnxruntime)):
        return [CPU]
    if provider == CUDA:
        device = cuda.device_id(verdict.get("uuid"))
        if device:
            options["device_id"] = device
    return [(provider, options) if options else provider, CPU]


def _proven_provider(onnxruntime: Any, verdict: dict[str, Any]) -> str:
    if verdict.get("result") != "ok":
        return CPU
    is_webgpu = verdict.get("backend") == "webgpu"
    packages = records.as_dict(verdict.get("packages"))
    proven = packages.get("onnxruntime" if is_webgpu else "onnxruntime-gpu", onnxruntime.__version__)
    if str(proven).partition("+")[0] != onnxruntime.__version__.partition("+")[0]:
        return CPU
    if is_webgpu:
        return WEBGPU
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return CUDA if CUDA in onnxruntime.get_available_providers() and not hidden else CPU
