"""Lets a program use the ONNX Runtime that imprint-setup proved. It needs only the standard library.

session = onnxruntime.InferenceSession(path, providers=imprint_runtime.providers())
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all of this
if TYPE_CHECKING:
    from typing import Any

__all__ = ["preload", "providers"]

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

_preloaded = False


def preload() -> None:
    """Load the CUDA libraries of NVIDIA's wheels, once. Messages go to stderr: stdout may carry a protocol."""
    global _preloaded
    import onnxruntime

    if not _preloaded:
        _preloaded = True
        with contextlib.redirect_stdout(sys.stderr):
            load_libraries(onnxruntime)


def providers() -> list[Any]:
    """The `providers` argument for the proven device: CUDA and then CPU, or CPU alone."""
    import onnxruntime

    verdict = _verdict()
    proven = verdict.get("packages", {}).get("onnxruntime-gpu", onnxruntime.__version__)
    if (
        verdict.get("result") != "ok"
        or proven.partition("+")[0] != onnxruntime.__version__.partition("+")[0]
        or CUDA not in onnxruntime.get_available_providers()
        or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    ):
        return [CPU]
    preload()
    device = _device_id(verdict.get("uuid"))
    return [(CUDA, {"device_id": device}) if device else CUDA, CPU]


def load_libraries(onnxruntime: Any) -> None:
    if not hasattr(onnxruntime, "preload_dlls"):  # before 1.21
        return
    # From CUDA 13 the wheels share one folder. Unless it is told, `preload_dlls()` misses that folder in 1.27, and in
    # any version if a base environment's PyTorch brought the wheels. It would then take the system's CUDA in silence.
    major = str(getattr(onnxruntime, "cuda_version", "")).partition(".")[0]
    for site in sys.path if sys.platform == "linux" else []:
        cuda, cudnn = (os.path.join(site, "nvidia", name, "lib") for name in (f"cu{major}", "cudnn"))
        if site.endswith("-packages") and os.path.isdir(cuda):
            onnxruntime.preload_dlls(cudnn=False, directory=cuda)
            if os.path.isdir(cudnn):
                onnxruntime.preload_dlls(cuda=False, directory=cudnn)
            return
    onnxruntime.preload_dlls()
    if sys.platform == "win32":
        # Its list omits these two. They must match the cuDNN that it chose, which may be PyTorch's.
        kernel, path = ctypes.WinDLL("kernel32"), ctypes.create_unicode_buffer(32768)
        kernel.GetModuleHandleW.restype = ctypes.c_void_p
        cudnn = kernel.GetModuleHandleW("cudnn64_9.dll")
        if cudnn and kernel.GetModuleFileNameW(ctypes.c_void_p(cudnn), path, len(path)):
            for name in ("cudnn_cnn64_9.dll", "cudnn_ext64_9.dll"):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(os.path.join(os.path.dirname(path.value), name))


def load_named_in(complaint: str) -> bool:
    """Load the library that the loader's complaint begins with, if one of NVIDIA's wheels has it."""
    import glob

    name = glob.escape(complaint.partition(":")[0])
    for site in sys.path:
        for path in glob.glob(os.path.join(glob.escape(site), "nvidia", "*", "lib", name)) if ".so" in name else []:
            ctypes.CDLL(path)
            return True
    return False


def driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def cuda_devices(library: ctypes.CDLL) -> list[str]:
    """The UUID of each visible GPU in CUDA's order, which is not nvidia-smi's."""
    number, uuids = ctypes.c_int(), []
    library.cuInit(0)
    library.cuDeviceGetCount(ctypes.byref(number))
    for device in range(number.value):
        raw = ctypes.create_string_buffer(16)
        library.cuDeviceGetUuid(raw, device)
        text = raw.raw.hex()
        uuids.append(f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}")
    return uuids


def _device_id(uuid: str | None) -> int:
    try:
        return cuda_devices(driver_library()).index(uuid) if uuid else 0
    except (OSError, ValueError):
        return 0


def _verdict() -> dict[str, Any]:
    """The verdict in force, from the data folder that the environment remembers."""
    import sysconfig

    name = ".imprint" if sys.prefix != sys.base_prefix else ".imprint-{}.{}".format(*sys.version_info)
    home = os.path.join(sysconfig.get_path("data"), name)
    folder = os.environ.get("IMPRINT_DATA_DIR") or _read(home, "environment.json").get("data_dir") or home
    state = _read(folder, "gpu_state.json")
    history = state.get("verdicts")
    for verdict in reversed(history if isinstance(history, list) else []):
        if isinstance(verdict, dict) and verdict.get("key") == state.get("ort_gpu_env"):
            return verdict
    return {"result": state.get("ort_gpu")}


def _read(folder: str, name: str) -> dict[str, Any]:
    import json

    try:
        with open(os.path.join(folder, name), "rb") as file:
            content = json.load(file)
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
