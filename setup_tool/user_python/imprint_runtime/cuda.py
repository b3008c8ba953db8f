"""Chooses the NVIDIA libraries for a CUDA build, checks that they are whole, and loads them.

A process can hold only one copy of each, and a framework such as PyTorch needs its own. So the environment's copy
comes before one that we installed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable
from typing import Any

from . import folders

# The stems of each library's main files. Both are in the order of loading: each can need those before it.
STEMS = {
    "cuda-runtime": ("cudart",),
    "nvjitlink": ("nvJitLink",),
    "cuda-nvrtc": ("nvrtc",),
    "cublas": ("cublasLt", "cublas"),
    "cufft": ("cufft",),
    "curand": ("curand",),
    "cudnn": ("cudnn",),
}
LIBRARIES = tuple(STEMS)
INSTALLER = "imprint-setup"
# One file name serves every CUDA major, so the build for an older one is used if it is there.
_SHARED_BY_MAJORS = ("cudnn", "curand")
_KNOWN_MAJORS = (13, 12, 11)
HOW_TO_CLEAR = "Take its folder out of LD_LIBRARY_PATH (on Windows, PATH), or the file out of LD_PRELOAD."
_FIRST = ("cublasLt", "cudnn_graph", "cudnn_ops")  # in this order; the other files of their library need them


class Library:
    """One of NVIDIA's libraries, with the size that each of its files should have, where that is known."""

    def __init__(self, name: str, cuda: int, source: str, files: dict[str, int | None]) -> None:
        self.name = name
        self.cuda = cuda  # the major that it was built for
        self.source = source  # its wheel's dist-info folder, or the plain folder that it lies in
        self.files = files

    def damaged_file(self) -> str | None:
        for path, size in self.files.items():
            if not folders.has_size(path, size):
                return path
        return None


def cudnn_major_for(cuda: int) -> int:
    return 9 if cuda >= 12 else 8


def find(roots: Iterable[str], major: int, leaving: Collection[str] = ()) -> list[Library]:
    """The libraries for a build of this CUDA major, in the order of loading.

    `roots` are folders of packages, the first foremost. `leaving` has dist-info folders that are about to be removed.
    """
    sources = Sources(roots)

    def choose(name: str, cuda: int) -> Library | None:
        return sources.copies(name, cuda).choose(leaving)

    found = [choose(name, major) for name in LIBRARIES if name != "cudnn"]
    cudnn = choose("cudnn", major)
    if cudnn and cudnn.cuda != major:  # it looks for its own CUDA's
        found += [choose("cuda-nvrtc", cudnn.cuda), choose("cublas", cudnn.cuda)]
    return list(filter(None, [*found, cudnn]))


def by_name(libraries: list[Library], major: int) -> dict[str, Library]:
    """The libraries that the build itself uses, without those that only an older cuDNN does."""
    return {each.name: each for each in libraries if each.cuda == major or each.name in _SHARED_BY_MAJORS}


def fault(libraries: list[Library], major: int, needed: Iterable[str]) -> str | None:
    """A cuDNN that lacks a part returns wrong numbers with no error, so CUDA must not run without all of them."""
    for library in libraries:
        path = library.damaged_file()
        if path:
            return f"{os.path.basename(path)} is missing or has the wrong size"
    for name in needed:
        if name not in by_name(libraries, major):
            return f"NVIDIA's {name} package is no longer installed"
    return None


class Copies:
    """The copies of one library that a build could load. Choosing among them opens no file."""

    def __init__(self, of_pytorch: Library | None, in_wheels: list[Library], of_conda: Library | None) -> None:
        self.of_pytorch = of_pytorch
        self.of_conda = of_conda
        self._in_wheels = in_wheels  # the foremost first
        self._ours = [library for library in in_wheels if folders.installer_of(library.source) == INSTALLER]

    def choose(self, leaving: Collection[str] = ()) -> Library | None:
        if self.of_pytorch:
            return self.of_pytorch
        wheel = next((library for library in self._in_wheels if library.source not in leaving), None)
        if wheel and wheel not in self._ours:
            return wheel
        return self.of_conda or wheel


class Sources:
    """The places that can have NVIDIA's libraries."""

    def __init__(self, roots: Iterable[str]) -> None:
        self._wheels: list[list[str]] = []  # the dist-info folders in each root
        self._pytorch: list[str] = []  # on Windows it carries its own, and cannot be imported beside others
        self._prefixes: list[str] = []  # where conda puts a framework's
        for root in roots:
            self._wheels.append(folders.infos_in(root, "nvidia_"))
            self._pytorch += filter(os.path.isdir, [os.path.join(root, "torch", "lib")])
            self._prefixes += _library_folders_of_environment(root)
        self.plain_folders = [*self._pytorch, *self._prefixes]

    def copies(self, name: str, major: int) -> Copies:
        in_wheels = []
        for infos in self._wheels:
            fitting = []
            for info in infos:
                library = _from_wheel(info, name, major)
                if library:
                    fitting.append(library)
            if len(fitting) > 1:  # of two that wrote the same files, the later one is whole
                fitting.sort(key=lambda each: (each.damaged_file() is not None, each.cuda))
            in_wheels += fitting
        return Copies(_from_folders(self._pytorch, name, major), in_wheels, _from_folders(self._prefixes, name, major))


def _from_wheel(info: str, name: str, major: int) -> Library | None:
    package, version = folders.name_and_version(info)
    if package == f"nvidia-{name}":
        cuda = 13  # most names lost their suffix then
    elif package.startswith(f"nvidia-{name}-cu") and package.rpartition("-cu")[2].isdecimal():
        cuda = int(package.rpartition("-cu")[2])
    else:
        return None
    if cuda > major or (cuda < major and name not in _SHARED_BY_MAJORS):
        return None
    if name == "cudnn" and version.partition(".")[0] != str(cudnn_major_for(major)):
        return None
    files = folders.recorded_binaries(info)
    if not files:  # NVIDIA publishes empty placeholders
        return None
    return Library(name, cuda, info, files)


def _library_folders_of_environment(site: str) -> list[str]:
    """The `lib` of a conda or virtual environment. The `lib` beside a system's Python is the system's."""
    above = os.path.dirname(os.path.dirname(site))
    for prefix, folder in ((os.path.dirname(above), "lib"), (above, os.path.join("Library", "bin"))):
        if any(os.path.exists(os.path.join(prefix, marker)) for marker in ("conda-meta", "pyvenv.cfg")):
            return [os.path.join(prefix, folder)]
    return []


def _from_folders(plain_folders: list[str], name: str, major: int) -> Library | None:
    for folder in plain_folders:
        files = _main_files(folder, name, major)
        if files and name == "cudnn":
            return _cudnn_in(folder, files[0], major)
        if files:
            return Library(name, major, folder, dict.fromkeys(files))
    return None


def _main_files(folder: str, name: str, major: int) -> list[str]:
    """Empty unless the folder has all of them."""
    version = {"cufft": major - 1, "curand": 10, "cudnn": cudnn_major_for(major)}.get(name, major)
    files = []
    for stem in STEMS[name]:
        on_windows = (f"{stem}64_{version}.dll", f"{stem}64_{version}0_0.dll", f"{stem}_{version}0_0.dll")
        paths = [os.path.join(folder, each) for each in (f"lib{stem}.so.{version}", *on_windows)]
        path = next(filter(os.path.isfile, paths), None)
        if path is None:
            return []
        files.append(path)
    return files


def _cudnn_in(folder: str, main_file: str, major: int) -> Library:
    """No RECORD lists its parts. So it has those that are there, and the one whose absence gives wrong numbers."""
    start, _, end = os.path.basename(main_file).partition("cudnn")
    names = [name for name in folders.entries(folder) if name.startswith(f"{start}cudnn") and name.endswith(end)]
    if cudnn_major_for(major) >= 9:
        names.append(f"{start}cudnn_engines_precompiled{end}")
    built_for = next((each for each in (major, *_KNOWN_MAJORS) if _main_files(folder, "cublas", each)), major)
    return Library("cudnn", built_for, folder, {os.path.join(folder, name): None for name in names})


def load(libraries: list[Library]) -> dict[str, str]:
    """By their full paths, so that the loader's search brings in no other copy. Returns its complaints, by name."""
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
