"""Which other processes are using an environment. We only ever look."""

import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import psutil

_INSTALLER = re.compile(r"(pip[\d.]*|uv|poetry|pdm|conda|mamba|micromamba)(\.exe)?")
_CHANGING_COMMANDS = {"install", "uninstall", "sync", "add", "remove", "update", "upgrade"}
_LIBRARY_SUFFIX = re.compile(r"\.(so|dll|pyd|dylib)\b")


def holding(files: Collection[str]) -> list[str]:
    """The processes that have loaded one of these libraries."""
    libraries = set(map(_normal, filter(_LIBRARY_SUFFIX.search, files)))
    if not libraries:
        return []
    names = set(map(os.path.basename, libraries))

    def has_loaded_one(process: psutil.Process) -> bool:
        memory_maps = getattr(process, "memory_maps", list)  # macOS does not tell
        for mapped in memory_maps():
            if os.path.normcase(os.path.basename(mapped.path)) in names and _normal(mapped.path) in libraries:
                return True
        return False

    return _matching(has_loaded_one)


def running_in(root: Path) -> list[str]:
    """The Python programs of the environment at `root`, apart from this process and its own children."""
    folders = {os.path.realpath(root / name) for name in ("bin", "Scripts", ".")}
    us = psutil.Process()

    def is_of_the_environment(process: psutil.Process) -> bool:
        words = process.cmdline()
        is_python = words and os.path.basename(words[0]).lower().startswith("python")
        if not is_python or us.pid in (process.pid, process.ppid()):
            return False
        if process.pid == us.ppid() and words[1:] == us.cmdline()[1:]:  # on Windows, our own launcher
            return False
        python = words[0]
        if not os.path.dirname(python):
            python = shutil.which(python, path=process.environ().get("PATH", "")) or ""
        return os.path.realpath(os.path.join(process.cwd(), os.path.dirname(python))) in folders

    return _matching(is_of_the_environment)


def installing_into(root: Path) -> list[str]:
    """The installers that seem to be changing the environment at `root`."""

    def installs(process: psutil.Process) -> bool:
        words = process.cmdline()
        programs = map(os.path.basename, words[:4])  # it may be `python -m pip`
        if _CHANGING_COMMANDS.isdisjoint(words) or not any(map(_INSTALLER.fullmatch, programs)):
            return False
        # It may be working in any word of its command line, in its active environment, or in `.venv`.
        variables = process.environ()
        places = [*words, variables.get("VIRTUAL_ENV", ""), variables.get("CONDA_PREFIX", ""), ".venv"]
        return any(Path(os.path.abspath(Path(process.cwd(), place))).is_relative_to(root) for place in places)

    return _matching(installs)


def writing(files: Collection[Path]) -> list[str]:
    """The processes that have one of these files open for writing. Only Linux tells the mode."""
    paths = set(map(_normal, files))

    def writes(process: psutil.Process) -> bool:
        return any(file.path in paths and getattr(file, "mode", "r") != "r" for file in process.open_files())

    if not psutil.LINUX:
        return []
    return _matching(writes)


def _normal(path: str | Path) -> str:
    return os.path.normcase(os.path.realpath(path))


def _matching(test: Callable[[psutil.Process], bool]) -> list[str]:
    """The name and id of each process that passes the test. Never its command line: that may hold a password."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, ValueError):
            if test(process):
                found.append(f"{process.name()} (pid {process.pid})")
    return found
