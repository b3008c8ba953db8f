"""What NVIDIA's driver, the graphics drivers and the loader say. Asked in a child: a sick driver can crash it."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import struct
import sys
from contextlib import suppress
from typing import Any

from .imprint_runtime.devices import driver_library, names_and_uuids
from .protocol import reply

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_VULKAN_CPU, _VULKAN_DISCRETE = 4, 2
_DISPLAY_CLASS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_CUDA = re.compile(r"(lib)?(cublas|cudart|cudnn|cufft|curand|nvrtc|nvjitlink).*\.(so|dll)", re.IGNORECASE)


def nvidia_driver() -> dict[str, object]:
    try:
        library = driver_library()
    except OSError:
        return {"loaded": False}
    reply({"loaded": True})
    version = _integer(library, "cuDriverGetVersion")
    status = library.cuInit(0)
    gpus = []
    for device, (name, uuid) in enumerate([] if status else names_and_uuids(library)):
        major = _integer(library, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = _integer(library, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        capability = f"{major}.{minor}" if major else None
        gpus.append({"name": name, "uuid": uuid, "capability": capability})
    cuda = f"{version // 1000}.{version % 1000 // 10}" if version else None
    return {"loaded": True, "cuda": cuda, "status": status, "gpus": gpus}


def start() -> None:
    """Makes the context that CUDA's first call would make. A fault shows again at that call, and is reported there."""
    with suppress(OSError, AttributeError):
        library = driver_library()
        if library.cuInit(0) == 0:
            library.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


def free_gpu_memory() -> int | None:
    """The free bytes, if this process has a CUDA context."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    try:
        failed = driver_library().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    except (OSError, AttributeError):
        return None
    return None if failed else free.value


def _integer(library: ctypes.CDLL, function: str, *arguments: int) -> int:
    value = ctypes.c_int()
    library[function](ctypes.byref(value), *arguments)
    return value.value


def graphics_adapters() -> dict[str, Any]:
    if sys.platform == "darwin":
        return {"loader": True, "adapters": [{"name": "Apple GPU", "driver": platform.mac_ver()[0], "software": False}]}
    if sys.platform == "win32":
        return {"loader": True, "adapters": _from_the_registry()}
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return {"loader": False, "adapters": []}
    return {"loader": True, "adapters": _from_vulkan(vulkan)}


def _from_vulkan(vulkan: ctypes.CDLL) -> list[dict[str, Any]]:
    """Discrete GPUs first, as a provider prefers them."""
    create_info = ctypes.create_string_buffer(struct.pack("i", 1), 64)  # a VkInstanceCreateInfo with only its type
    instance, number, handles = ctypes.c_void_p(), ctypes.c_uint32(32), (ctypes.c_void_p * 32)()
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)):
        return []
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(number), handles) < 0:
        return []
    found = []
    for handle in handles[: number.value]:
        properties = ctypes.create_string_buffer(4096)
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        _, driver, _, _, kind, name = struct.unpack_from("5I256s", properties.raw)
        text = name.partition(b"\0")[0].decode(errors="replace")
        adapter = {"name": text, "driver": f"{driver:#x}", "software": kind == _VULKAN_CPU}
        found.append((kind != _VULKAN_DISCRETE, adapter))
    return [adapter for _, adapter in sorted(found, key=lambda pair: pair[0])]


def _from_the_registry() -> list[dict[str, Any]]:
    adapters: list[dict[str, Any]] = []
    if sys.platform == "win32":
        import winreg

        for number in range(16):
            try:
                with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, f"{_DISPLAY_CLASS}\\{number:04}") as key:
                    name, driver = (str(winreg.QueryValueEx(key, each)[0]) for each in ("DriverDesc", "DriverVersion"))
            except OSError:
                continue
            adapters.append({"name": name, "driver": driver, "software": name.startswith("Microsoft")})
    return adapters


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
    expected = set(map(os.path.realpath, chosen))
    paths: dict[str, str] = {}
    for path in _modules():
        name = os.path.basename(path)
        if _CUDA.match(name) and (name not in paths or os.path.realpath(path) not in expected):
            paths[name] = path
    return paths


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
