"""What NVIDIA's driver library says. Asked in a child, because a sick driver hangs or crashes its caller."""

from __future__ import annotations

import ctypes

from .imprint_runtime.devices import driver_library, names_and_uuids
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
    for device, (name, uuid) in enumerate([] if status else names_and_uuids(library)):
        major = _integer(library, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = _integer(library, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        capability = f"{major}.{minor}" if major else None
        gpus.append({"name": name, "uuid": uuid, "capability": capability})
    cuda = f"{version // 1000}.{version % 1000 // 10}" if version else None
    return {"loaded": True, "cuda": cuda, "status": status, "gpus": gpus}


def start() -> None:
    """Makes the context that CUDA's first call would make. A fault shows again at that call, and is reported there."""
    try:
        library = driver_library()
        if library.cuInit(0) == 0:
            library.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    except (OSError, AttributeError):
        return


def _integer(library: ctypes.CDLL, function: str, *arguments: int) -> int:
    value = ctypes.c_int()
    library[function](ctypes.byref(value), *arguments)
    return value.value
