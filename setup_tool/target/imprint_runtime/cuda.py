"""Finds, checks and loads the CUDA libraries of NVIDIA's wheels.

A process can hold only one copy of each, and PyTorch needs its own. So the first folder that has one wins, and the
environment's folders come before an overlay.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ctypes
    from typing import Any, Collection

# In the order of loading: each can need those before it.
LIBRARIES = ("cuda-runtime", "nvjitlink", "cuda-nvrtc", "cublas", "cufft", "curand", "cudnn")
# One file name serves every CUDA major, so the build for an older one is used if it is there.
SHARED_BY_MAJORS = ("cudnn", "curand")

_INFO = re.compile(r"nvidia_(\w+?)(?:_cu(\d+))?-(\d+)[^-]*\.dist-info")
_BINARY = re.compile(r"[^,]+\.(?:dll|so[.\d]*)(?=,)")
if sys.platform == "win32":
    _ENTRY_POINT = re.compile(r"(?!cufftw|nvblas)[\w-]+\d\.dll")
else:  # cuDNN loads its other parts itself
    _ENTRY_POINT = re.compile(r"lib(cudart|nvJitLink|nvrtc|cublasLt|cublas|cufft|curand|cudnn)\.so\.\d+")


class Library:
    """One of NVIDIA's libraries, with the size that each of its files should have."""

    def __init__(self, name: str, cuda: int, files: dict[str, int | None]) -> None:
        self.name, self.cuda, self.files = name, cuda, files

    def damaged_file(self) -> str | None:
        for path, size in self.files.items():
            if not has_size(path, size):
                return path
        return None


def has_size(path: str, size: int | None) -> bool:
    try:
        return size in (os.stat(path).st_size, None)
    except OSError:
        return False


def major_of(package: str) -> int | None:
    """The CUDA major that the onnxruntime in this folder was built for; None for a build without CUDA."""
    stated = re.search(r"cuda_version\s*=\s*['\"](\d+)", _text(package, "capi", "build_and_package_info.py"))
    if stated:
        return int(stated[1])
    providers = ("libonnxruntime_providers_cuda.so", "onnxruntime_providers_cuda.dll")
    version = re.search(r"__version__ = \"1\.(\d+)", _text(package, "__init__.py"))
    if version and any(os.path.exists(os.path.join(package, "capi", name)) for name in providers):
        return 12 if int(version[1]) >= 19 else 11  # old builds do not state it
    return None


def cudnn_major_for(cuda: int) -> int:
    return 9 if cuda >= 12 else 8


def find(roots: list[str], major: int, ignoring: Collection[str] = ()) -> list[Library]:
    """The libraries for a build of this CUDA major, in the order of loading. `ignoring` has dist-info folders."""
    listings = [_wheels_in(root, ignoring) for root in roots]
    found = [_first(listings, name, major, name in SHARED_BY_MAJORS) for name in LIBRARIES]
    cudnn = found[-1]
    if cudnn and cudnn.cuda != major:  # it looks for its own CUDA's
        found[-1:-1] = [_first(listings, name, cudnn.cuda, False) for name in ("cuda-nvrtc", "cublas")]
    libraries = [library for library in found if library]
    return _preferring_pytorchs(libraries, roots, major) if sys.platform == "win32" else libraries


def fault(libraries: list[Library], needed: Collection[str]) -> str | None:
    """A cuDNN that lacks a part returns wrong numbers with no error, so CUDA must not run without all of them."""
    for library in libraries:
        path = library.damaged_file()
        if path:
            return f"{os.path.basename(path)} is missing or has the wrong size"
    for name in needed:
        if all(library.name != name for library in libraries):
            return f"NVIDIA's {name} package is no longer installed"
    return None


def load(libraries: list[Library]) -> dict[str, str]:
    """Returns the loader's complaints, by file name."""
    import ctypes

    errors = {}
    for library in libraries:
        paths = [path for path in library.files if _ENTRY_POINT.fullmatch(os.path.basename(path))]
        for path in sorted(paths, key=lambda path: "cublasLt" not in path):
            name = os.path.basename(path)
            try:
                if not _is_loaded(name):
                    ctypes.CDLL(path)
            except OSError as error:
                errors[name] = str(error)
    return errors


def preload_dlls(onnxruntime: Any) -> str:
    """Lets ONNX Runtime load what no wheel has, and returns what it printed: stdout may carry a protocol."""
    if not hasattr(onnxruntime, "preload_dlls"):  # before 1.21
        return ""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        # Given a folder without libraries it asks for each by name, and so cannot bring in a second copy.
        onnxruntime.preload_dlls(directory=os.path.dirname(onnxruntime.__file__))
    return printed.getvalue()


def driver_library() -> ctypes.CDLL:
    import ctypes

    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def devices(driver: ctypes.CDLL) -> list[str]:
    """The UUID of each visible GPU in CUDA's order, which is not nvidia-smi's."""
    import ctypes

    number, uuids = ctypes.c_int(), []
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(number))
    for device in range(number.value):
        raw = ctypes.create_string_buffer(16)
        driver.cuDeviceGetUuid(raw, device)
        text = raw.raw.hex()
        uuids.append(f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}")
    return uuids


def device_id(uuid: str | None) -> int:
    try:
        return devices(driver_library()).index(uuid) if uuid else 0
    except (OSError, ValueError):
        return 0


def _wheels_in(root: str, ignoring: Collection[str]) -> list[tuple[str, int, int, str]]:
    """Each NVIDIA wheel's library, CUDA major, own major and dist-info folder."""
    wheels = []
    for entry in sorted(os.listdir(root)) if os.path.isdir(root) else []:
        match = _INFO.fullmatch(entry) if entry.startswith("nvidia_") else None
        info = os.path.join(root, entry)
        if match and info not in ignoring:
            wheels.append((match[1].replace("_", "-"), int(match[2] or 13), int(match[3]), info))
    return wheels


def _first(listings: list[list[tuple[str, int, int, str]]], name: str, major: int, or_older: bool) -> Library | None:
    for wheels in listings:
        fitting = []
        for library, cuda, version, info in wheels:
            if library != name or (name == "cudnn" and version != cudnn_major_for(major)):
                continue
            if cuda == major or (or_older and cuda < major):
                fitting.append(Library(name, cuda, _binaries(info)))
        if len(fitting) > 1:  # of two that wrote the same files, the later one is whole
            fitting.sort(key=lambda each: (each.damaged_file() is not None, each.cuda))
        if fitting:
            return fitting[0]
    return None


def _binaries(info: str) -> dict[str, int | None]:
    files = {}
    for line in _text(info, "RECORD").splitlines():
        match, size = _BINARY.match(line), line.rpartition(",")[2]
        if match:
            files[os.path.normpath(os.path.join(os.path.dirname(info), match[0]))] = int(size) if size else None
    if _text(info, "INSTALLER").strip() == "conda":  # it patches what it installs
        return dict.fromkeys(files)
    return files


def _preferring_pytorchs(libraries: list[Library], roots: list[str], major: int) -> list[Library]:
    """On Windows PyTorch carries its own DLLs, and cannot be imported once others of those names are loaded."""
    folders = [os.path.join(root, "torch", "lib") for root in roots]
    folder = next(filter(os.path.isdir, folders), None)
    if folder is None:
        return libraries
    names = os.listdir(folder)
    for library in libraries:
        if any(os.path.basename(path) in names for path in library.files):
            shared = [os.path.basename(path) for path in library.files if os.path.basename(path) in names]
            library.files = {os.path.join(folder, name): None for name in shared}
    version = cudnn_major_for(major)
    if f"cudnn64_{version}.dll" not in names:
        return libraries
    parts = {name for name in names if name.startswith("cudnn")}
    if version >= 9:
        parts.add(f"cudnn_engines_precompiled64_{version}.dll")
    cudnn = Library("cudnn", major, {os.path.join(folder, name): None for name in sorted(parts)})
    return [library for library in libraries if library.name != "cudnn"] + [cudnn]


def _is_loaded(name: str) -> bool:
    import ctypes

    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").GetModuleHandleW(name))
    try:
        ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _text(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
