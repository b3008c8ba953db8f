"""Lets a program use the ONNX Runtime that imprint-setup proved. It needs only the standard library.

session = onnxruntime.InferenceSession(path, providers=imprint_runtime.providers(path))
"""

from __future__ import annotations

import os
from typing import Any

from . import importing
from .names import CPU, CUDA, WEBGPU

__all__ = ["CPU", "CUDA", "WEBGPU", "preload", "provider_of", "providers"]


def preload() -> None:
    """Load the libraries that the GPU needs, once. The start-up hook does this by itself."""
    importing.import_runtime()


def provider_of(session: Any) -> str:
    """The provider that a session really runs on. A tuned one's `get_providers()` gives what its program asked for."""
    from .tuned import handlers

    return handlers.provider_of(session)


def providers(model_path: str | os.PathLike[str] | None = None) -> list[Any]:
    """The `providers` argument for the proven device, or what `tune` or `check --save` found for a model."""
    from .recommend import recommended_providers

    return recommended_providers(model_path)
