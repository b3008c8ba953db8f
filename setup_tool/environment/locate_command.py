"""The environment of the command after `--`: that of its own interpreter, where it has one."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from .._plumbing import reads
from .._plumbing.words import quoted
from ..errors import SetupError
from ..options import Options
from ..project.search import Search, among_tools
from ..project.tools import TOOLS, UV, script_tool
from ..user_python.imprint_runtime.decision import first_with_runtime
from .launch import Activation, means_python
from .locate import Environment, checked, locate, locate_unchecked, of_interpreter, of_search, venv_python

_LARGEST_SCRIPT = 1 << 20
_METADATA = re.compile(rb"^(\xef\xbb\xbf)?# /// script\s*$", re.MULTILINE)  # PEP 723
_PICKS_AN_ENVIRONMENT = r"(-[eCPp]|--(env|environment|project|directory|manifest-path|python|venv|isolated))(=.*)?"
_PYTHON = r"python(?:\d(?:\.\d+)?)?[tw]?(?:\.exe)?"
# Where installers name a console script's Python: a line for the shell, the first line, and a Windows launcher.
_INTERPRETERS = (
    rf"""\A#!/bin/sh\n'''exec' (?:"\$\(dirname .*\)"/)?["']?([^\n]*?{_PYTHON})["']? "\$0" """,
    rf"\A#! *(/\S*/{_PYTHON})\s",
    rf"""\AMZ[\s\S]*?([A-Za-z]:\\[^\x00-\x1f"*?<>|:]*\\{_PYTHON})""",
)


def locate_for_run(options: Options) -> Environment:
    """An environment that is named comes first, then the command's own, then the one that any run would take."""
    if options.venv or options.python or not options.command:
        return locate(options)
    started, its_options = _started_by_a_tool(options.command)
    heeds_active = not started or "--active" in its_options or "--no-project" in its_options
    usual = None
    with suppress(SetupError):  # a command with an environment of its own does not need this one
        usual = locate_unchecked(options, heeds_active=heeds_active)
    name = started or options.command[0]
    read = dict(usual.reads) if usual else {}
    with reads.recording(read), reads.about("environment"):
        own = _of_script(options, started, usual)
        if own is None and (not started or (usual and usual.exists)):  # otherwise the tool may yet install the program
            own = _of_program(name, usual)
    if own and not own.is_same_as(usual):
        _refuse_the_systems(own, name)
        return replace(own, reads=read, stands_apart=True)
    usual = usual or locate_unchecked(options, heeds_active=heeds_active)  # which raises its error again
    return replace(checked(usual, options), reads=read)


def _started_by_a_tool(command: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """For `uv run ...` and the like: the program, and the tool's words before it. Refuses what it cannot follow."""
    tool = _program_name(command[0])
    if tool == "uvx" or [tool, *command[1:2]] in (["pipx", "run"], ["uv", "tool"]):
        message = f"{tool} runs this program in an environment that it throws away."
        fix = "Install its package with `uv tool install` or `pipx install`, and give the program as the command."
        raise SetupError("environment_unclear", message, fix)
    if tool not in [each.name for each in TOOLS] or "run" not in command:
        return None, ()
    place = command.index("run") + 1
    for before, word in pairwise(command[place - 1 : -1]):
        may_take_a_value = before.startswith("-") and "=" not in before and before not in ("--", "-s", "--script")
        if not word.startswith("-") and (means_python(word) or not may_take_a_value):
            break
        place += 1
    its_words, program = command[1:place], "".join(command[place : place + 1])
    picks = [word for word in its_words if re.fullmatch(_PICKS_AN_ENVIRONMENT, word)]
    if picks or (tool == "hatch" and ":" in program):
        fix = "Name that with --venv or --python. Or put `imprint-setup run --` or `tune --` before the program."
        raise SetupError("environment_unclear", f"`{[*picks, program][0]}` makes {tool} use another environment.", fix)
    return program, its_words


def interpreter_of(program: str) -> str | None:
    """The Python that a program is, or that it starts as a console script."""
    if re.fullmatch(_PYTHON, os.path.basename(program), re.IGNORECASE):
        return program
    text = _start_of(program).decode(errors="surrogateescape")
    for pattern in _INTERPRETERS:
        if found := re.match(pattern, text):
            return os.path.join(os.path.dirname(os.path.realpath(program)), found[1])
    return None


def _of_program(name: str, usual: Environment | None) -> Environment | None:
    program = None if means_python(name) else _on_path(name, usual)
    python = interpreter_of(program) if program else None
    if python is None or (usual and usual.exists and Path(python).parent == Path(usual.python.executable).parent):
        return None
    if python == program:
        return of_interpreter(python)
    # A program whose environment has no ONNX Runtime is taken to start others, as Poetry, tox and Jupyter do.
    with suppress(SetupError):
        environment = of_interpreter(python)
        reads.note(*environment.python.sites_of_programs)
        if first_with_runtime(environment.python.sites_of_programs) or environment.home.is_dir():
            return environment
    return None


def _on_path(name: str, usual: Environment | None) -> str | None:
    variables = Activation.of(usual, usual.home).variables() if usual and usual.exists else os.environ
    folders = variables.get("PATH", os.defpath).split(os.pathsep)
    reads.note(*filter(None, folders))
    return shutil.which(name, path=os.pathsep.join(folders))


def _of_script(options: Options, started: str | None, usual: Environment | None) -> Environment | None:
    script = _script_in(options.command, started, usual)
    if script is None or not _METADATA.search(_start_of(script)):
        return None
    if not UV.is_installed:
        if usual and usual.exists:  # then its user installs its packages by hand
            return None
        fix = "Install uv. Or install its packages in an environment, and name that with --venv."
        raise SetupError("no_environment", f"{script} names its own dependencies, and `uv` is not on PATH.", fix)
    path = Path(os.path.abspath(script))
    search = among_tools(Search(path, path.parent), [script_tool(path, offline=options.offline)])
    if search.doubt:
        raise search.doubt
    return replace(of_search(search), is_a_scripts=True)


def _script_in(command: Sequence[str], started: str | None, usual: Environment | None) -> str | None:
    """The file that uv would run as a script. `python FILE` ignores its metadata, unless there is no environment."""
    name = command[0]
    if started:
        return started if _program_name(name) == "uv" else None
    if name in ("python", "python3") and not (usual and (usual.exists or (usual.search and usual.search.project))):
        return next((word for word in command[1:] if not word.startswith("-")), None)
    if means_python(name):
        return name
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


def _refuse_the_systems(environment: Environment, name: str) -> None:
    if not environment.is_the_systems or environment.home.is_dir():
        return
    python = quoted(environment.python.executable)
    if re.fullmatch(_PYTHON, _program_name(name)):
        new = ".venv-new" if os.path.lexists(".venv") else ".venv"
        fix = f"Run `imprint-setup --venv {new} --python {python}`, and give {venv_python(Path(new))} as the command."
    else:
        fix = f"Install the package of {name} with `uv tool install` or `pipx install`, and run this again."
    message = f"{name} runs in the system's Python, {environment.python.executable}, which other programs share."
    raise SetupError("environment_unclear", message, fix)
