"""What a folder of packages holds, read from its dist-info folders."""

from __future__ import annotations

import os

PACKAGE = "onnxruntime"


def is_site(path: object) -> bool:
    """Whether an entry of sys.path is a site-packages or dist-packages folder."""
    return isinstance(path, str) and path.rstrip("/\\").endswith("-packages")


def has_runtime(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, PACKAGE, "__init__.py"))


def entries(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def infos_in(root: str, start: str | tuple[str, ...] = "") -> list[str]:
    """The dist-info folders whose names start so."""
    names = [name for name in entries(root) if name.startswith(start) and name.endswith(".dist-info")]
    return [os.path.join(root, name) for name in names]


def text_of(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def has_size(path: str, size: int | None) -> bool:
    """Whether the file has this size, or with None, any. A file that this user may not read is as good as missing."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    is_readable = status.st_mode & 0o444 == 0o444 or os.access(path, os.R_OK)
    return is_readable and size in (status.st_size, None)


def is_binary(name: str) -> bool:
    return name.rstrip("0123456789.").endswith((".so", ".dll", ".pyd", ".dylib"))


def installer_of(info: str) -> str:
    return text_of(info, "INSTALLER").strip()


def recorded_binaries(info: str) -> dict[str, int | None]:
    """The shared libraries that a package's RECORD lists, with the size that each should have."""
    sizes: dict[str, int | None] = {}
    is_patched = installer_of(info) == "conda"  # it rewrites paths inside what it installs
    for line in text_of(info, "RECORD").splitlines():
        name = line.partition(",")[0]
        if not is_binary(name):
            continue
        path = os.path.normpath(os.path.join(os.path.dirname(info), name))
        size = line.rpartition(",")[2]
        sizes[path] = int(size) if size.isdecimal() and not is_patched else None
    return sizes


def name_and_version(info: str) -> tuple[str, str]:
    """The name and version of the package that a dist-info folder describes."""
    name, _, version = os.path.basename(info).rpartition(".")[0].partition("-")
    return name.lower().replace("_", "-"), version


def numbers_of(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal()]


def build_in(root: str) -> str | None:
    """The dist-info folder of the build whose files are in `root/onnxruntime`.

    Every build writes that one folder, so of several the one that was installed last has its files there.
    """
    builds = []
    for info in infos_in(root, (PACKAGE, "ort_")):
        if os.path.basename(info).startswith(f"{PACKAGE}-") or f"{PACKAGE}/__init__.py," in text_of(info, "RECORD"):
            builds.append(info)
    if len(builds) > 1:
        for info in builds:
            if all(has_size(path, size) for path, size in recorded_binaries(info).items()):
                return info
    return next(iter(builds), None)


def special_build_in(root: str) -> str | None:
    """A name for the build in this folder, unless that is the plain CPU build or there is none."""
    if not has_runtime(root):
        return None
    info = build_in(root)
    if info:
        return None if name_and_version(info)[0] == PACKAGE else os.path.basename(info)
    for name in entries(os.path.join(root, PACKAGE, "capi")):  # a build that no package lists
        if "_providers_" in name and "_providers_shared" not in name:
            return PACKAGE
    return None


def cuda_major_of(package: str) -> int | None:
    """The CUDA major that the onnxruntime in this folder was built for; None for a build without CUDA."""
    stated = _assigned("cuda_version", text_of(package, "capi", "build_and_package_info.py"))
    if stated.partition(".")[0].isdecimal():
        return int(stated.partition(".")[0])
    for name in ("libonnxruntime_providers_cuda.so", "onnxruntime_providers_cuda.dll"):  # old builds do not state it
        if os.path.exists(os.path.join(package, "capi", name)):
            minor = (stated_version(os.path.join(package, "__init__.py")) or "").partition(".")[2].partition(".")[0]
            if minor.isdecimal():
                return 12 if int(minor) >= 19 else 11
    return None


def stated_version(source_file: str) -> str | None:
    return _assigned("__version__", text_of(source_file)) or None


def _assigned(variable: str, source: str) -> str:
    """The string that a line of Python source assigns to a variable."""
    for line in source.splitlines():
        name, _, value = line.partition("=")
        if name.strip() == variable and value.strip().startswith(("'", '"')):
            return value.replace("'", '"').split('"')[1]
    return ""
