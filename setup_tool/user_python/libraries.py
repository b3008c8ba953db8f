"""Which shared libraries this process has loaded, and why others don't load."""

from __future__ import annotations

import ctypes
import os
import re
import sys

from .imprint_runtime.devices import driver_library

_CUDA = re.compile(r"(lib)?(cublas|cudart|cudnn|cufft|curand|nvrtc|nvjitlink).*\.(so|dll)", re.IGNORECASE)


def unloadable(names: list[str]) -> dict[str, str]:
    """The loader's complaint about each library that does not load."""
    errors = {}
    for name in names:
        try:
            ctypes.CDLL(name)
        except OSError as error:
            errors[name] = str(error)
    return errors


def loaded(chosen: list[str]) -> dict[str, str]:
    """The path of each CUDA library in this process, by file name. Of two copies, the one that we did not choose."""
    expected = {os.path.realpath(path) for path in chosen}
    paths: dict[str, str] = {}
    for path in _modules():
        name = os.path.basename(path)
        if _CUDA.match(name) and (name not in paths or os.path.realpath(path) not in expected):
            paths[name] = path
    return paths


def free_gpu_memory() -> int | None:
    """The free bytes, if this process has a CUDA context."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    try:
        failed = driver_library().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    except (OSError, AttributeError):
        return None
    return None if failed else free.value


def _modules() -> list[str]:
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        handles, size = (ctypes.c_void_p * 4096)(), ctypes.c_ulong()
        kernel.K32EnumProcessModules(ctypes.c_void_p(-1), handles, ctypes.sizeof(handles), ctypes.byref(size))
        name = ctypes.create_unicode_buffer(32768)
        return [
            name.value
            for handle in filter(None, handles)
            if kernel.GetModuleFileNameW(ctypes.c_void_p(handle), name, len(name))
        ]
    try:
        with open("/proc/self/maps", "rb") as maps:
            return [os.fsdecode(line[line.index(b"/") :].rstrip(b"\n")) for line in maps if b"/" in line]
    except OSError:
        return []
