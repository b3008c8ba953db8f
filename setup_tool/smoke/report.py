"""What the smoke test's child reports."""

import os

import msgspec

# Libraries that no wheel brings, and how to get each.
_DRIVER = "Install the NVIDIA driver; in a container, start it with --gpus all."
_VISUAL_CPP = "Install the latest Microsoft Visual C++ Redistributable."
SYSTEM_LIBRARIES = {
    "libcuda.so.1": _DRIVER,
    "libz.so.1": "Install the system's zlib (`apt install zlib1g`, `dnf install zlib`).",
    "nvcuda.dll": _DRIVER,
    "vcruntime140.dll": _VISUAL_CPP,
    "vcruntime140_1.dll": _VISUAL_CPP,
    "msvcp140.dll": _VISUAL_CPP,
    "msvcp140_1.dll": _VISUAL_CPP,
}
SYSTEM_LIBRARIES_HERE = [name for name in SYSTEM_LIBRARIES if name.endswith(".dll") == (os.name == "nt")]


class Report(msgspec.Struct, frozen=True):
    finished: bool = False
    stage: str = "start"  # the last step or check that was begun
    checks: dict[str, str] = {}  # passed, wrong, failed or skipped
    wrong: dict[str, str] = {}  # what came out instead
    error: str = ""
    preload: str = ""  # what preload_dlls() printed
    load_errors: dict[str, str] = {}
    libraries: dict[str, str] = {}
    providers: list[str] | None = None
    free_memory: int | None = None
    package: str | None = None
