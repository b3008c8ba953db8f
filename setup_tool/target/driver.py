"""What NVIDIA's driver library says. Asked in a child, because a sick driver hangs or crashes its caller."""

from __future__ import annotations

import ctypes

from .imprint_runtime.cuda import devices, driver_library
from .protocol import reply

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def answer() -> dict[str, object]:
    try:
        library = driver_library()
    except OSError:
        return {"loaded": False}
    reply({"loaded": True})
    version = _integer(library, "cuDriverGetVersion")
    status = library.cuInit(0)
    gpus = []
    for device, uuid in enumerate([] if status else devices(library)):
        name = ctypes.create_string_buffer(256)
        library.cuDeviceGetName(name, len(name), device)
        major = _integer(library, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = _integer(library, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        capability = f"{major}.{minor}" if major else None
        gpus.append({"name": name.value.decode(errors="replace"), "uuid": uuid, "capability": capability})
    cuda = f"{version // 1000}.{version % 1000 // 10}" if version else None
    return {"loaded": True, "cuda": cuda, "status": status, "gpus": gpus}


def _integer(library: ctypes.CDLL, function: str, *arguments: int) -> int:
    value = ctypes.c_int()
    library[function](ctypes.byref(value), *arguments)
    return value.value
