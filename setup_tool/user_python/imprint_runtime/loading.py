"""Loads the chosen NVIDIA libraries by their full paths, so that the loader's search brings in no other copy."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import folders
from .cuda import STEMS, Library

HOW_TO_CLEAR = "Take its folder out of LD_LIBRARY_PATH (on Windows, PATH), or the file out of LD_PRELOAD."
_FIRST = ("cublasLt", "cudnn_graph", "cudnn_ops")  # in this order; the other files of their library need them


def load(libraries: list[Library]) -> dict[str, str]:
    """Returns the loader's complaints, by file name."""
    import ctypes

    errors = {}
    for library in libraries:
        paths = _files_to_load(library)
        first = [path for part in _FIRST for path in paths if part in os.path.basename(path)]
        for path in dict.fromkeys([*first, *paths]):
            try:
                if not is_loaded(os.path.basename(path)):
                    ctypes.CDLL(path)
            except OSError as error:
                errors[os.path.basename(path)] = str(error)
    return errors


def preload_dlls(onnxruntime: Any) -> str:
    """Lets ONNX Runtime load what no wheel has, and returns what it would have printed."""
    if not hasattr(onnxruntime, "preload_dlls"):  # before 1.21
        return ""
    lines: list[str] = []
    # Replacing sys.stdout instead would swallow what the program's other threads print meanwhile.
    onnxruntime.print = lambda *values, **_: lines.append(" ".join(map(str, values)))
    try:
        # Given a folder without libraries it asks for each by name, and so cannot bring in a second copy.
        onnxruntime.preload_dlls(directory=os.path.dirname(onnxruntime.__file__))
    finally:
        del onnxruntime.print
    return "\n".join(lines)


def foreign_copies(libraries: list[Library]) -> list[str]:
    """Other copies of these libraries' files, on the library path or in LD_PRELOAD."""
    chosen = {os.path.basename(path): path for library in libraries for path in library.files}
    candidates = []
    for folder in _library_path():
        candidates += [os.path.join(folder, name) for name in chosen]
    candidates += preloaded()
    foreign = []
    for path in filter(os.path.isfile, candidates):
        for name, own in chosen.items():  # a preloaded file can have a longer or shorter version in its name
            if stem_of(name) == stem_of(path) and os.path.realpath(path) != os.path.realpath(own):
                foreign.append(os.path.abspath(path))
    return list(dict.fromkeys(foreign))


def preloaded() -> list[str]:
    """The entries of LD_PRELOAD that are NVIDIA's libraries. They win over any that we load."""
    prefixes = tuple(f"lib{stem}" for stems in STEMS.values() for stem in stems)
    entries = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    return [entry for entry in entries if os.path.basename(entry).startswith(prefixes)]


def stem_of(path: str) -> str:
    """`libcudnn` for any version of it."""
    return os.path.basename(path).partition(".")[0]


def is_loaded(name_or_path: str) -> bool:
    """Given a name, whether any copy is. Given a path, whether that very file is."""
    if sys.platform == "win32":
        import ctypes

        return bool(ctypes.WinDLL("kernel32").GetModuleHandleW(name_or_path))
    return can_load(name_or_path, os.RTLD_NOLOAD)


def can_load(name_or_path: str, mode: int = 0) -> bool:
    import ctypes

    try:
        ctypes.CDLL(name_or_path, mode, winmode=0)  # which on Windows searches PATH, as ONNX Runtime does
    except OSError:
        return False
    return True


def _files_to_load(library: Library) -> list[str]:
    if sys.platform == "win32":
        return [path for path in library.files if _is_needed_on_windows(os.path.basename(path))]
    main_files = []
    for path in library.files:
        stem, _, version = os.path.basename(path).partition(".so.")
        if stem[len("lib") :] in STEMS[library.name] and version.isdecimal():
            main_files.append(path)
    if library.name == "cudnn" and _would_mix_with_another(library, main_files):
        return list(library.files)
    # NVRTC opens its builtins by name, and 13.0 has no RPATH to find them by. CuPy, for one, compiles with this copy.
    builtins = [path for path in library.files if os.path.basename(path).startswith("libnvrtc-builtins.so.")]
    return [*main_files, *builtins]


def _would_mix_with_another(cudnn: Library, main_files: list[str]) -> bool:
    """cuDNN loads its parts when it needs them, and they look for each other on LD_LIBRARY_PATH first.

    With another cuDNN there, Conv fails. Loading every part first prevents that, at the cost of 64 ms and 181 MB.
    """
    for path in main_files:
        if is_loaded(os.path.basename(path)) and not is_loaded(path):
            return False  # the program has loaded the other one, and our parts would not fit it
    return bool(foreign_copies([cudnn]))


def _is_needed_on_windows(name: str) -> bool:
    is_versioned = name.endswith(".dll") and name[: -len(".dll")][-1:].isdecimal()
    return is_versioned and not name.startswith(("cufftw", "nvblas"))


def _library_path() -> list[str]:
    """The loader goes by the value that the process started with, which the program may have changed since."""
    if sys.platform == "win32":
        return [folder for folder in os.environ.get("PATH", "").split(";") if folder]
    values = [os.environ.get("LD_LIBRARY_PATH", "")]
    for entry in folders.text_of("/proc/self/environ").split("\0"):
        if entry.startswith("LD_LIBRARY_PATH="):
            values.append(entry.partition("=")[2])
    path: list[str] = []
    for value in filter(None, values):
        path += value.replace(";", ":").split(":")
    return list(dict.fromkeys(path))
