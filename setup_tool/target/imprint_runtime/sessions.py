"""What the hook does to a program's sessions: it offers WebGPU, withholds a damaged CUDA, and traces on request."""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
_ON_CUDA = (CUDA, "TensorrtExecutionProvider")


def write_error(line: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # a program may have no stderr
        sys.stderr.write(f"{line}\n")


def warn(message: str) -> None:
    write_error(f"imprint-setup: {message}")


def register_webgpu(onnxruntime: Any) -> None:
    """Under a name of our own, since a program may register the plugin as `webgpu` itself."""
    import onnxruntime_ep_webgpu

    if all(device.ep_name != WEBGPU for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library("imprint-webgpu", onnxruntime_ep_webgpu.get_library_path())


def withhold_cuda(onnxruntime: Any) -> None:
    """For this library alone. Hiding the GPU with a variable would take it from PyTorch too."""
    available = [name for name in onnxruntime.get_available_providers() if name not in _ON_CUDA]
    onnxruntime.get_available_providers = available.copy
    session = onnxruntime.InferenceSession
    create, change = session.__init__, session.set_providers

    def init(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **more: Any,
    ) -> None:
        self._imprint_asked_for = providers
        create(self, path_or_bytes, sess_options, *_without_cuda(providers, provider_options), **more)

    def set_providers(self: Any, providers: Any = None, provider_options: Any = None) -> None:
        change(self, *_without_cuda(providers, provider_options))

    session.__init__, session.set_providers = init, set_providers


def trace(onnxruntime: Any, fault: str | None) -> None:
    """`fault` is why the guard has turned CUDA off."""
    session = onnxruntime.InferenceSession
    create = session.__init__

    def init(
        self: Any, path_or_bytes: Any, sess_options: Any = None, providers: Any = None, *more: Any, **named: Any
    ) -> None:
        create(self, path_or_bytes, sess_options, providers, *more, **named)
        is_path = isinstance(path_or_bytes, (str, os.PathLike))
        model = os.fspath(path_or_bytes) if is_path else "a model in memory"
        got = self.get_providers()[0]
        asked = [_name(each) for each in getattr(self, "_imprint_asked_for", providers) or ()]
        why = f": {_why_on_cpu(onnxruntime, asked, fault)}" if got == CPU else ""
        warn(f"{model} runs on {got}{why}.")

    session.__init__ = init


def _why_on_cpu(onnxruntime: Any, asked: list[str], fault: str | None) -> str:
    if not asked:
        return "the program named no providers (pass providers=imprint_runtime.providers())"
    if asked[0] == CPU:
        return f"CUDA is off, because {fault}" if fault else "the program asked for the CPU"
    if CUDA not in asked:
        return f"{asked[0]} failed to load"
    if fault:
        return f"CUDA is off, because {fault}"
    if CUDA not in onnxruntime.get_available_providers():
        return "this build has no CUDA (`imprint-setup status` says why)"
    return "CUDA failed to load (`imprint-setup doctor` says why)"


def _name(provider: Any) -> str:
    return str(provider if isinstance(provider, str) else provider[0])


def _without_cuda(providers: Any, options: Any) -> tuple[Any, Any]:
    if not providers:
        return providers, options
    kept = [number for number, provider in enumerate(providers) if _name(provider) not in _ON_CUDA]
    if not kept:
        return [CPU], None
    return [providers[number] for number in kept], options and [options[number] for number in kept]
