"""The machine's GPUs. Asking the driver starts CUDA, and a process that forks after that has a child without it.

So a program never asks by itself: it runs nvidia-smi, or this file as a script.
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
import sys


def driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def names_and_uuids(driver: ctypes.CDLL) -> list[tuple[str, str]]:
    """The visible GPUs in CUDA's order, which is not nvidia-smi's."""
    number, gpus = ctypes.c_int(), []
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(number))
    for device in range(number.value):
        name, raw = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetUuid(raw, device)
        text = raw.raw.hex()
        uuid = f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"
        gpus.append((name.value.decode(errors="replace"), uuid))
    return gpus


def device_id(tested_uuid: object) -> int:
    """The number of the first visible GPU that is like the tested one."""
    gpus = _ask_a_child(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
    names = [name for name, _ in gpus]
    for name, uuid in gpus:
        if uuid == tested_uuid:
            return names.index(name)
    return 0


@functools.lru_cache(maxsize=None)
def installed_gpus() -> set[str]:
    """The GPUs' names, as a verdict's key has them."""
    listing = output_of(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"])
    return {field.strip() for line in listing.splitlines() for field in line.split(",")}


@functools.lru_cache(maxsize=None)
def _ask_a_child(*variables_that_decide: str | None) -> list[list[str]]:
    if not os.path.basename(sys.executable or "").lower().startswith("python"):  # an application that embeds it
        return []
    try:
        return list(json.loads(output_of([sys.executable, "-I", "-S", __file__])))
    except ValueError:
        return []


def output_of(command: list[str]) -> str:
    import subprocess

    try:
        return subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=30,
            errors="replace",
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except (OSError, subprocess.SubprocessError):
        return ""


if __name__ == "__main__":
    sys.stdout.write(json.dumps(names_and_uuids(driver_library())))
