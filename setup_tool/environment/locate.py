"""Which environment a command is about.

`--venv` or `--python` comes first, then the environment of the command after `--`, then that of `pixi run` or
VIRTUAL_ENV, and last the project's.
"""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from .._plumbing import reads
from .._plumbing.reads import Reads
from .._plumbing.words import quoted
from ..errors import SetupError, file_errors
from ..options import Options
from ..project.pyproject import why_not_allowed
from ..project.search import Search, among_tools, project_in, python_in, search_from_here
from ..project.tools import PIXI, TOOLS, UV, followed, script_tool
from ..user_python.imprint_runtime.decision import first_with_runtime, is_same_folder
from ..user_python.interpreter import HOME
from .interpreter import Interpreter, describe, python_for
from .launch import Activation, means_python

UNFINISHED = "creating"  # in the home folder, until a new environment has its first runtime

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


@dataclass(frozen=True)
class Environment:
    root: Path
    home: Path  # our records, the file lock, overlays and swaps
    python: Interpreter  # for an environment that does not exist yet, the one it will be made from
    exists: bool
    config_stamp: tuple[int, int] | None = None  # of a virtual environment's pyvenv.cfg, when it was located
    search: Search | None = None  # that found it, if none was named or active
    is_a_guess: bool = False  # it is only that of the Python which the user would run
    is_an_applications: bool = False
    is_a_scripts: bool = False  # that names its own dependencies
    stands_apart: bool = False  # it is an application's or a command's, so the current folder says nothing about it
    reads: Reads = field(default_factory=dict)  # the files by which it was found

    @property
    def unfinished(self) -> bool:
        return (self.home / UNFINISHED).exists()

    @property
    def is_the_systems(self) -> bool:
        return not (self.python.is_venv or (self.root / "conda-meta").is_dir())

    @property
    def is_the_systems_by_default(self) -> bool:
        """Whether it is the system's Python, taken only because the folder has no environment."""
        return self.is_a_guess and self.is_the_systems

    def activation(self, data_dir: Path) -> Activation:
        """conda's activation scripts are not run."""
        python, root = self.python, str(self.root)
        folders = [os.path.dirname(python.executable), python.scheme["scripts"]]
        changes: dict[str, str | None] = {"VIRTUAL_ENV": None}
        if python.is_venv:
            changes = {"VIRTUAL_ENV": root, "PYTHONHOME": None}
        elif not self.is_the_systems:
            changes["CONDA_PREFIX"] = root
            if os.name == "nt":
                folders.append(os.path.join(root, "Library", "bin"))
        changes["PATH"] = os.pathsep.join([*dict.fromkeys(folders), os.environ.get("PATH", os.defpath)])
        if data_dir != self.home or "IMPRINT_DATA_DIR" in os.environ:
            changes["IMPRINT_DATA_DIR"] = str(data_dir)
        return Activation(root, python.executable, changes, self.is_a_scripts)

    def require(self) -> None:
        if not self.exists:
            fix = "Name one with --venv or --python. For a program of pipx or `uv tool`, add `--python PROGRAM`."
            raise SetupError("no_environment", f"There is no environment at {self.root}.", fix)

    def is_same_as(self, other: "Environment | None") -> bool:
        return other is not None and is_same_folder(str(self.root), str(other.root))


def locate_for_run(options: Options) -> Environment:
    """The environment of a command that changes it."""
    if options.venv or options.python or not options.command:
        return _checked(locate_unchecked(options), options)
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
    return replace(_checked(usual, options), reads=read)


def _checked(environment: Environment, options: Options) -> Environment:
    """Where the user may mean another, this stops and names that."""
    if options.venv or options.python:
        return environment
    kernel, search = _of_kernel(options), environment.search
    if kernel and not kernel.is_same_as(environment):
        raise _unclear("This is a notebook, whose kernel has an environment of its own.", kernel.python.executable)
    if kernel or search is None:
        return environment
    conda = _conda_python(even_base=False)
    if conda and not environment.root.exists():
        raise _unclear("There is no ./.venv, and this shell has a conda environment of its own.", conda)
    if search.doubt:
        raise search.doubt
    # A tool replaces an environment whose Python the project rules out. For a new one, it finds a Python itself.
    version = environment.python.markers["python_full_version"]
    is_uvs_unasked = search.tool is UV and not (search.folder / "uv.lock").exists()  # the others keep what they have
    why_not = why_not_allowed(version, search.folder, heeds_pin=is_uvs_unasked or not environment.exists)
    if why_not and environment.exists and search.tool:
        message = f"{search.tool.name} is going to replace {search.place}: it has Python {version}, and {why_not}."
        raise SetupError("environment_unclear", message, f"Run `{search.tool.install_command()}` first.")
    if why_not and not environment.exists and not search.tool:
        fix = "Install one, or name it: `imprint-setup --venv .venv --python PATH`. `uv venv` would download one."
        raise SetupError("python_unsupported", f"{why_not}, and no such Python was found.", fix)
    return environment


def locate_to_look(options: Options) -> Environment:
    """The environment of a command that only looks. If there is none, it takes the Python that the user would run."""
    environment = locate_unchecked(options)
    if options.venv or options.python:
        return environment
    kernel = _of_kernel(options)
    if kernel and not kernel.is_same_as(environment):
        return replace(kernel, is_a_guess=True)
    if environment.search is None or environment.root.exists():
        return environment
    conda, doubt = _conda_python(even_base=False), environment.search.doubt
    for python in filter(None, [_conda_python(even_base=True), python_on_path()]):
        with suppress(SetupError):
            guess = of_interpreter(python)
            # A project's tool would not use it, but an image may have been set up without that tool.
            if not (environment.search.tool or doubt) or python == conda or guess.home.is_dir():
                return replace(guess, is_a_guess=True)
    if doubt:
        raise doubt
    return environment


def locate_unchecked(options: Options, *, heeds_active: bool = True) -> Environment:
    """The one that is named, active or found, even if the user may mean another."""
    if options.python and not options.venv:
        is_an_applications = options.host is not None
        program = shutil.which(str(options.python))
        its_python = interpreter_of(program) if program else None
        if its_python and its_python != program:  # a console script, as pipx installs it, stands for its environment
            return replace(of_interpreter(its_python), stands_apart=True)
        environment = of_interpreter(str(options.python))
        return replace(environment, is_an_applications=is_an_applications, stands_apart=is_an_applications)
    read: Reads = {}
    with reads.recording(read), reads.about("environment"), file_errors():
        active, pixi = os.environ.get("VIRTUAL_ENV"), None
        if options.looks_upwards and not options.venv:
            pixi = _of_pixi()
            is_heeded = active and heeds_active and reads.is_file(Path(active, "pyvenv.cfg"))  # not after `rm -rf`
            if active and not is_heeded and search_from_here(upwards=True).tool:
                active = None
        named = options.venv or active
        if pixi:
            environment = pixi
        elif named:
            environment = _of_folder(followed(Path(os.path.abspath(named))), options.python)
        else:
            environment = _of_search(search_from_here(upwards=options.looks_upwards))
    return replace(environment, reads=read)


def of_interpreter(name: str) -> Environment:
    python = describe(os.path.abspath(name if os.path.isfile(name) else shutil.which(name) or name))
    return Environment(Path(python.prefix), Path(python.home), python, True, config_stamp(Path(python.prefix)))


def config_stamp(root: Path) -> tuple[int, int] | None:
    """Changes when the environment is made again. None if there is none, or it is not a virtual one."""
    with suppress(OSError):
        status = (root / "pyvenv.cfg").stat()
        return status.st_size, status.st_mtime_ns
    return None


def venv_python(root: Path) -> str:
    return str(root / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def python_on_path() -> str | None:
    return shutil.which("python") or shutil.which("python3")


def is_in_a_cell() -> bool:
    """A Jupyter server sets the first variable for its kernels. A kernel sets the second itself, as in an editor."""
    return "JPY_PARENT_PID" in os.environ or "inline" in os.environ.get("MPLBACKEND", "")


def _unclear(message: str, python: str) -> SetupError:
    fix = f"To set that one up, run `imprint-setup --python {quoted(python)}`. For another, add `--venv DIR`."
    return SetupError("environment_unclear", message, fix)


def _of_search(search: Search) -> Environment:
    python = python_in(search.place)
    if python and not (search.place / "pyvenv.cfg").exists() and not (search.place / HOME / UNFINISHED).exists():
        environment = of_interpreter(python)
        # The link in a virtual environment that has lost its pyvenv.cfg leads to the base Python.
        if is_same_folder(str(environment.root), str(search.place)):
            return replace(environment, search=search)
    return replace(_of_folder(search.place, None, search.folder), search=search)


def _of_folder(root: Path, base_python: Path | None, folder: Path | None = None) -> Environment:
    """A virtual environment, or the place for a new one that is to be made from `base_python`."""
    with file_errors(root):
        entries = os.listdir(root) if root.exists() else []
        # In this order: a run that is creating the environment writes the marker before pyvenv.cfg.
        exists = "pyvenv.cfg" in entries and not (root / HOME / UNFINISHED).exists()
    if not exists and entries and HOME not in entries:
        fix = "Give --venv a new or empty folder. For conda or a system Python, use --python."
        raise SetupError("not_an_environment", f"{root} holds other files and is not a virtual environment.", fix)
    wanted = of_interpreter(str(base_python)).python if base_python else None
    if not exists:
        return Environment(root, root / HOME, wanted or python_for(folder or root.parent), exists=False)
    python = describe(venv_python(root))
    if wanted and wanted.version != python.version:
        message = f"{root} exists, and has Python {python.version}, not {wanted.version}."
        raise SetupError("usage", message, "Leave out --python, or give --venv a new folder.")
    return Environment(root, root / HOME, python, True, config_stamp(root))


def _of_pixi() -> Environment | None:
    """Under `pixi run` or `pixi shell`, unless a virtual environment has been activated since."""
    folder = os.environ.get("PIXI_PROJECT_ROOT")
    python = folder and _conda_python(even_base=False)
    if not (folder and python and Path(python_on_path() or "").parent == Path(python).parent):
        return None
    environment = of_interpreter(python)
    return replace(environment, search=Search(environment.root, Path(folder), project_in(Path(folder)), PIXI))


def _conda_python(*, even_base: bool) -> str | None:
    """Many shells have conda's base environment active without their user meaning to work in it."""
    prefix = os.environ.get("CONDA_PREFIX")
    if not prefix or (os.environ.get("CONDA_DEFAULT_ENV") == "base" and not even_base):
        return None
    return python_in(Path(prefix))


def _of_kernel(options: Options) -> Environment | None:
    """That of the kernel that started this process. It need not be the project's, nor the one that its server had."""
    if not (options.looks_upwards and is_in_a_cell()):
        return None
    import psutil

    found = None
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            words = process.cmdline()
            if "kernel" in " ".join(words[1:]) and "python" in os.path.basename(words[0]).lower():
                if sys.platform == "darwin":  # a framework's launcher becomes the base Python, and names itself so
                    words[0] = process.environ().get("__PYVENV_LAUNCHER__", words[0])
                # On Windows, an environment's python.exe starts the base Python with the same arguments.
                found = shutil.which(os.path.join(process.cwd(), words[0])) or shutil.which(words[0])
                if os.name != "nt":
                    break
            elif found:
                break
    return of_interpreter(found) if found else None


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
    variables = usual.activation(usual.home).variables() if usual and usual.exists else os.environ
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
    return replace(_of_search(search), is_a_scripts=True)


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
