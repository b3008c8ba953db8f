"""The environment of the command after `--`: that of its own interpreter, where it has one."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._plumbing import reads
from .._plumbing.words import quoted
from ..errors import SetupError
from ..options import Options
from ..project.tools import TOOLS, UV, script_tool
from ..target.imprint_runtime.decision import first_with_runtime
from .activation import Activation, means_python
from .locate import Environment, checked, is_the_same, locate_unchecked, noting, of_interpreter, of_search
from .search import Search, among_tools

_LARGEST_SCRIPT = 1 << 20
_METADATA = re.compile(rb"^(\xef\xbb\xbf)?# /// script\s*$", re.MULTILINE)  # PEP 723
_PYTHON = r"python(?:\d(?:\.\d+)?)?[tw]?(?:\.exe)?"
# Where installers name a console script's Python: a line for the shell, the first line, and a Windows launcher.
_INTERPRETERS = (
    rf"""\A#!/bin/sh\n'''exec' (?:"\$\(dirname .*\)"/)?["']?([^\n]*?{_PYTHON})["']? "\$0" """,
    rf"\A#! *(/\S*/{_PYTHON})\s",
    rf"""\AMZ[\s\S]*?([A-Za-z]:\\[^\x00-\x1f"*?<>|:]*\\{_PYTHON})""",
)


def locate_for_command(options: Options) -> Environment:
    """An environment that is named comes first, then the command's own, then the one that any run would take."""
    name, *arguments = options.command
    is_a_tools_run = _program_name(name) in [tool.name for tool in TOOLS] and "run" in arguments[:3]
    usual = locate_unchecked(options, heeds_active=not is_a_tools_run)
    if options.venv or options.python:
        return usual
    _refuse_throwaway_environments(options.command)
    with noting() as read:
        own = _of_script(options, usual) or _of_program(options.command, usual)
    if own and not is_the_same(own, usual):
        _refuse_the_systems(own, name)
        return replace(own, reads=usual.reads | read, stands_apart=True)
    return replace(checked(usual, options), reads=usual.reads | read)


def interpreter_of(program: str) -> str | None:
    """The Python that a program is, or that it starts as a console script."""
    if re.fullmatch(_PYTHON, os.path.basename(program), re.IGNORECASE):
        return program
    text = _start_of(program).decode(errors="surrogateescape")
    for pattern in _INTERPRETERS:
        if found := re.match(pattern, text):
            return os.path.join(os.path.dirname(os.path.realpath(program)), found[1])
    return None


def _of_program(command: Sequence[str], usual: Environment) -> Environment | None:
    program = None if means_python(command[0]) else _on_path(command[0], usual)
    python = interpreter_of(program) if program else None
    if python is None or (usual.exists and os.path.dirname(python) == os.path.dirname(usual.python.executable)):
        return None
    return of_interpreter(python) if python == program else _with_a_runtime(python)


def _with_a_runtime(python: str) -> Environment | None:
    """A program whose environment has no ONNX Runtime is taken to start others, as Poetry, tox and Jupyter do."""
    with suppress(SetupError):
        environment = of_interpreter(python)
        sites = environment.python.sites_of_programs
        reads.note(*sites)
        if first_with_runtime(sites) or environment.home.is_dir():
            return environment
    return None


def _on_path(name: str, usual: Environment) -> str | None:
    variables = Activation.of(usual, usual.home).variables() if usual.exists else os.environ
    folders = variables.get("PATH", os.defpath).split(os.pathsep)
    reads.note(*filter(None, folders))
    return shutil.which(name, path=os.pathsep.join(folders))


def _of_script(options: Options, usual: Environment) -> Environment | None:
    script = _script_in(options.command, usual)
    if script is None or not _METADATA.search(_start_of(script)):
        return None
    if usual.exists and not UV.is_installed:  # then its user installs its packages by hand
        return None
    path = Path(os.path.abspath(script))
    if not UV.is_installed:
        fix = "Install uv. Or install its packages in an environment, and name that with --venv."
        raise SetupError("no_environment", f"{script} names its own dependencies, and `uv` is not on PATH.", fix)
    search = among_tools(Search(path, path.parent), [script_tool(path, offline=options.offline)])
    if search.doubt:
        raise search.doubt
    return replace(of_search(search), is_a_scripts=True)


def _script_in(command: Sequence[str], usual: Environment) -> str | None:
    """The file that uv would run as a script. `python FILE` ignores its metadata, unless there is no environment."""
    name, *arguments = command
    if _program_name(name) == "uv" and "run" in arguments[:3]:
        for before, word in zip(command, arguments, strict=False):
            if re.fullmatch(_PYTHON, word) and before not in ("-p", "--python"):
                return None
            if word.endswith(".py") or before in ("-s", "--script"):
                return word
        return None
    if name.endswith(".py"):
        return name
    if means_python(name):
        has_no_other = not usual.exists and not (usual.search and usual.search.project)
        return arguments[0] if arguments and has_no_other else None
    program = _on_path(name, usual)
    return program if program and re.match(rb"#!.*\buv +run\b", _start_of(program)) else None


def _start_of(path: str) -> bytes:
    with suppress(OSError):
        if reads.is_file(path):
            with open(path, "rb") as file:
                return file.read(_LARGEST_SCRIPT)
    return b""


def _program_name(word: str) -> str:
    return os.path.basename(word).lower().removesuffix(".exe")


def _refuse_throwaway_environments(command: Sequence[str]) -> None:
    words = [_program_name(command[0]), *command[1:3]]
    for start in (["uvx"], ["uv", "tool", "run"], ["pipx", "run"]):
        if words[: len(start)] == start:
            install = "pipx install" if "pipx" in start else "uv tool install"
            message = f"`{' '.join(start)}` runs a program in an environment that it throws away."
            fix = f"Install its package with `{install} NAME`, and give the program itself as the command."
            raise SetupError("environment_unclear", message, fix)


def _refuse_the_systems(environment: Environment, name: str) -> None:
    if not environment.is_the_systems or environment.home.is_dir():
        return
    python = quoted(environment.python.executable)
    if re.fullmatch(_PYTHON, _program_name(name)):
        fix = f"Run `imprint-setup --venv .venv --python {python}`, and give `python` as the command."
    else:
        fix = f"Install the package of {name} with `uv tool install` or `pipx install`, and run this again."
    if not environment.python.externally_managed:
        fix += f" To set that Python up all the same, run `imprint-setup --python {python}` first."
    message = f"{name} runs in the system's Python, {environment.python.executable}, which other programs share."
    raise SetupError("environment_unclear", message, fix)
