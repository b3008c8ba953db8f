"""The tools that manage a project's environment. Each is asked where that is, and makes it if there is none."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._plumbing import reads
from .._plumbing.files import read_text
from .._plumbing.redaction import hide_addresses, printable
from .._plumbing.words import quoted
from ..errors import SetupError
from .pyproject import Pyproject

VENV = ".venv"

_TIMEOUT = 3600  # seconds; a tool may have to download
_PLAIN_OUTPUT = {"PYTHONIOENCODING": "utf-8", "NO_COLOR": "1", "COLUMNS": "10000", "PDM_CHECK_UPDATE": "0"}
_DRY_RUN = ("--dry-run", "--output-format", "json")
_WHICH_PYTHON = ("python", "-c", "import sys; print(sys.executable)")


class ToolError(Exception):
    """Why a tool gave no answer, as the end of a sentence."""


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str  # of its program
    files: tuple[str, ...] = ()  # beside `pyproject.toml`, that show it to be in use; its lock file is first
    tables: tuple[str, ...] = ()  # in `pyproject.toml`, that do so unless another tool's files are there
    hints: tuple[str, ...] = ()  # a build backend and files that suggest it, where it is installed
    settings: tuple[str, ...] = ()  # other files that its answer rests on
    find: Callable[[Path], list[Path]]  # its environments for a folder, made or not; it changes nothing
    usual: Callable[[], str] = lambda: VENV  # where an environment that was shipped without the tool lies
    make: tuple[str, ...] = ("run", *_WHICH_PYTHON)  # the arguments with which it makes one, and names its Python
    making_installs: bool = False  # the project's packages
    install_command: Callable[[], str]
    check: tuple[str, ...] = ("lock", "--check")  # the arguments that fail if its lock file is out of date
    to_get_a_venv: str = ""  # for a tool that can be set to do without one

    @property
    def is_installed(self) -> bool:
        program = shutil.which(self.name)
        reads.note(*filter(None, [program]))
        return program is not None

    def environments(self, folder: Path) -> list[Path]:
        """Notes the files that the answer rests on, so that the tool is asked again only when one has changed."""
        homes = list(map(os.environ.get, ("XDG_CONFIG_HOME", "APPDATA", "LOCALAPPDATA")))
        for name in (*self.settings, VENV, ".python-version"):
            if name.startswith("~"):
                for home in filter(None, [*homes, "~/.config", "~/Library/Application Support"]):
                    reads.note(os.path.expanduser(home + name[1:]))
            else:
                reads.note(folder / name)
        if not self.is_installed:
            return [Path(os.path.normpath(folder / self.usual()))]
        return self.find(folder)

    def make_environment(self, folder: Path, *, offline: bool) -> Path | None:
        """Returns the Python that the tool runs programs with, if it names one."""
        if offline and self.making_installs:
            raise ToolError("that needs the network")
        pythons = _paths_among(ask([self.name, *self.make], folder, offline=offline))
        return pythons[-1] if pythons else None


def tools_of(file: Pyproject) -> list[Tool]:
    """The tools that a project shows signs of."""
    tools = [tool for tool in TOOLS if _lies_beside(file, tool.files)]
    tools = tools or [tool for tool in TOOLS if any(map(file.has, tool.tables))]
    if UV in tools and file.get("tool.uv.managed") is False:
        tools.remove(UV)
    return tools


def likely_tools(file: Pyproject) -> list[Tool]:
    """For a project with no such signs, as `uv init`, `poetry init` and `hatch new` can leave it."""
    if os.environ.get("UV_PROJECT_ENVIRONMENT"):
        return [UV]
    if file.has("tool.uv.managed"):
        return []
    backend = file.get("build-system.build-backend")
    return [tool for tool in TOOLS if (backend in tool.hints or _lies_beside(file, tool.hints)) and tool.is_installed]


def _lies_beside(file: Pyproject, names: Sequence[str]) -> bool:
    return any(reads.is_file(file.path.with_name(name)) for name in names)


def script_tool(script: Path, *, offline: bool) -> Tool:
    """uv, for a script that names its own dependencies (PEP 723)."""
    arguments = ("sync", "--script", str(script))
    return Tool(
        name="uv",
        find=lambda folder: _in_uvs_reply(ask(["uv", *arguments, *_DRY_RUN], folder, offline=offline)),
        make=arguments,
        making_installs=True,
        install_command=lambda: f"uv sync --script {quoted(script)}",
    )


def ask(command: Sequence[str], folder: Path, *, offline: bool = False, **variables: str) -> str:
    """What a tool prints on stdout in the project's folder."""
    program = shutil.which(command[0])
    if program is None:
        raise ToolError(f"`{command[0]}` is not on PATH")
    variables = {**os.environ, **_PLAIN_OUTPUT, **variables}
    for name in ("UV_PROJECT", "UV_WORKING_DIR"):  # they have led to this folder
        variables.pop(name, None)
    if offline:
        variables["UV_OFFLINE"] = "1"
    try:
        run = subprocess.run(
            [os.path.abspath(program), *command[1:]],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"`{command[0]}` gives no answer ({error})") from None
    if run.returncode:
        said = hide_addresses(" ".join((run.stderr.strip() or run.stdout).split()))
        raise ToolError(f"`{' '.join(command[:2])}` failed ({printable(said)[-400:].rstrip('.')})")
    return run.stdout


def followed(place: Path) -> Path:
    """A `.venv` can be a file that names the environment (PEP 832)."""
    with suppress(OSError, SetupError):
        named = read_text(place, megabytes=1).strip().partition("\n")[0]
        if named and "\0" not in named:
            return Path(os.path.normpath(place.parent / named))
    return place


def _of_uv(folder: Path) -> list[Path]:
    try:
        reply = ask(["uv", "sync", "--frozen", *_DRY_RUN], folder, offline=True)
    except ToolError:  # without a lock file it would have to resolve, and releases before 0.8 cannot answer
        return [Path(os.path.normpath(folder / UV.usual()))]
    return _in_uvs_reply(reply)


def _in_uvs_reply(reply: str) -> list[Path]:
    try:
        sync = json.loads(reply)["sync"]
        place = Path(sync["environment"]["path"])
    except (ValueError, KeyError, TypeError):
        raise ToolError("`uv sync` does not name it") from None
    if sync.get("action") == "replace":
        raise ToolError(f"uv is going to replace {place}, for another Python")
    return [place]


def _of_poetry(folder: Path) -> list[Path]:
    places = _asked_for_paths(["poetry", "env", "info", "--path"], folder)
    for place in places:
        reads.note(place.with_name("envs.toml"))  # which `poetry env use` writes
    return places


def _of_pdm(folder: Path) -> list[Path]:
    """PDM makes an environment in order to answer, so its last answer is read from where it keeps that."""
    python = Path(os.environ.get("PDM_PYTHON") or followed(folder / ".pdm-python"))
    if python.name == ".pdm-python":
        return [folder / VENV]
    for prefix in (python.parent.parent, python.parent):  # the second is conda's on Windows
        is_of_conda = (prefix / "conda-meta").is_dir() and not (prefix / "condabin").is_dir()  # which only `base` has
        if reads.is_file(prefix / "pyvenv.cfg") or is_of_conda:
            return [folder / prefix]
    return []


def _of_pixi(folder: Path) -> list[Path]:
    with suppress(ValueError, KeyError, TypeError):
        for environment in json.loads(ask(["pixi", "info", "--json"], folder))["environments_info"]:
            if environment["name"] == _pixis_name():
                return [Path(environment["prefix"])]
    return []


def _pixis_name() -> str:
    return os.environ.get("PIXI_ENVIRONMENT_NAME") or "default"


def _hatchs_name() -> str:
    return os.environ.get("HATCH_ENV") or "default"


def _asked_for_paths(command: Sequence[str], folder: Path) -> list[Path]:
    """These tools fail if they have no environment. If there is another cause, they name it when told to make one."""
    with suppress(ToolError):
        return _paths_among(ask(command, folder))
    return []


def _paths_among(output: str) -> list[Path]:
    return [Path(line) for line in output.splitlines() if os.path.isabs(line)]


UV = Tool(
    name="uv",
    files=("uv.lock",),
    tables=("tool.uv",),
    hints=("uv_build", ".python-version"),
    settings=("uv.toml", "~/uv/uv.toml", "~/uv/.python-version"),
    find=_of_uv,
    usual=lambda: os.environ.get("UV_PROJECT_ENVIRONMENT") or VENV,
    make=("run", "--no-sync", *_WHICH_PYTHON),
    install_command=lambda: "uv sync",
)
POETRY = Tool(
    name="poetry",
    files=("poetry.lock", "poetry.toml"),
    tables=("tool.poetry",),
    hints=("poetry.core.masonry.api",),
    settings=("poetry.toml", "~/pypoetry/config.toml"),
    find=_of_poetry,
    check=("check", "--lock"),
    install_command=lambda: "poetry install",
    to_get_a_venv="`poetry config --local virtualenvs.create true`, then `poetry install`",
)
PDM = Tool(
    name="pdm",
    files=("pdm.lock", ".pdm-python"),
    tables=("tool.pdm",),
    hints=("pdm.backend",),
    find=_of_pdm,
    install_command=lambda: "pdm install",
    to_get_a_venv="`pdm config --local python.use_venv true`, then `pdm venv create`, then `pdm use --venv in-project`",
)
PIPENV = Tool(
    name="pipenv",
    files=("Pipfile.lock", "Pipfile"),
    check=("verify",),
    settings=(".env",),
    find=lambda folder: _asked_for_paths(["pipenv", "--venv"], folder),
    install_command=lambda: "pipenv install",
)
PIXI = Tool(
    name="pixi",
    files=("pixi.lock", "pixi.toml"),
    tables=("tool.pixi",),
    settings=(".pixi/config.toml", "~/pixi/config.toml"),
    find=_of_pixi,
    usual=lambda: f".pixi/envs/{_pixis_name()}",
    making_installs=True,
    install_command=lambda: f"pixi install -e {_pixis_name()}".removesuffix(" -e default"),
    to_get_a_venv="`pixi add python`",
)
HATCH = Tool(
    name="hatch",
    tables=("tool.hatch.envs",),
    hints=("hatchling.build", "hatch.toml"),
    settings=("hatch.toml", "~/hatch/config.toml"),
    find=lambda folder: _paths_among(ask(["hatch", "env", "find", _hatchs_name()], folder)),  # a matrix has several
    making_installs=True,
    install_command=lambda: f"hatch env create {_hatchs_name()}".removesuffix(" default"),
)
TOOLS = (UV, POETRY, PDM, PIPENV, PIXI, HATCH)
