"""Which other processes are using an environment. We only ever look."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import psutil

_INSTALLER = re.compile(r"(pip[\d.]*|uv|poetry|pdm|conda|mamba|micromamba)(\.exe)?")
_CHANGES = {"install", "uninstall", "sync", "add", "remove", "update", "upgrade"}


def holding(files: Collection[str]) -> list[str]:
    """The processes that have loaded one of these libraries."""
    libraries = {_normal(path) for path in files if re.search(r"\.(so|dll|pyd|dylib)\b", path)}
    names = {os.path.basename(path) for path in libraries}

    def holds(process: psutil.Process) -> bool:
        mapped = (each.path for each in getattr(process, "memory_maps", list)())  # macOS does not tell
        return any(_normal(path) in libraries for path in mapped if os.path.normcase(os.path.basename(path)) in names)

    return _matching(holds) if libraries else []


def installing_into(root: Path) -> list[str]:
    def installs(process: psutil.Process) -> bool:
        words = process.cmdline()
        if not (_CHANGES & set(words) and any(_INSTALLER.fullmatch(os.path.basename(w)) for w in words[:4])):
            return False
        active = [process.environ().get(name, "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
        paths = [os.path.abspath(os.path.join(process.cwd(), word)) for word in (*words, *active, ".venv")]
        return any(Path(path).is_relative_to(root) for path in paths)

    return _matching(installs)


def writing(files: Collection[Path]) -> list[str]:
    paths = {_normal(str(path)) for path in files}

    def writes(process: psutil.Process) -> bool:  # only Linux tells the mode
        return any(each.path in paths and getattr(each, "mode", "r") != "r" for each in process.open_files())

    return _matching(writes) if psutil.LINUX else []


def _normal(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _matching(test: Callable[[psutil.Process], bool]) -> list[str]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, ValueError):
            if test(process):  # never the command line: it may hold a password
                found.append(f"{process.name()} (pid {process.pid})")
    return found
