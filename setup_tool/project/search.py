"""Looks for the project, and for the environment that the user means, when none is named or active."""

import glob
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .._plumbing import reads
from .._plumbing.words import listed, quoted
from ..errors import SetupError
from .pyproject import NAME, Pyproject, nearest_pyproject, read_pyproject
from .tools import VENV, Tool, ToolError, followed, likely_tools, tools_of

# A `pyproject.toml` that only configures a linter makes no project.
_TABLES_OF_A_PROJECT = ("project", "build-system", "dependency-groups", "tool.imprint-setup")
_OPEN_TO_ALL = stat.S_ISVTX | stat.S_IWOTH


@dataclass(frozen=True)
class Project:
    """A project that stands alone, or a whole uv workspace: its members share one environment."""

    root: Pyproject
    members: tuple[Pyproject, ...] = ()

    @property
    def folder(self) -> Path:
        return self.root.path.parent

    @property
    def files(self) -> tuple[Pyproject, ...]:
        return (self.root, *self.members)


def project_around(start: Path) -> Project | None:
    for folder in upwards_from(start):
        project = project_in(folder)
        if project:
            return project
    return None


def project_in(folder: Path) -> Project | None:
    """The project whose folder this is, or the workspace that it is a member of."""
    file = read_pyproject(folder / NAME)
    if not (file.fault or any(map(file.has, _TABLES_OF_A_PROJECT)) or tools_of(file)):
        return None
    if file.has("tool.uv.workspace"):
        return _with_members(file)
    above = nearest_pyproject(list(upwards_from(folder))[1:])
    if above:
        workspace = _with_members(read_pyproject(above))
        if file in workspace.members:
            return workspace
    return Project(file)


def upwards_from(start: Path) -> Iterator[Path]:
    """The folder and its parents, short of one such as /tmp: any user could put a project there, and have it run."""
    yield start
    for folder in start.parents:
        with suppress(OSError):
            if folder.stat().st_mode & _OPEN_TO_ALL == _OPEN_TO_ALL:
                return
        yield folder


def start_folder() -> Path:
    """The current folder, unless uv's variables name another."""
    named = os.path.join(os.environ.get("UV_WORKING_DIR", ""), os.environ.get("UV_PROJECT", ""))
    if os.path.isfile(named):
        named = os.path.dirname(named)
    if named and not os.path.isdir(named):
        message = f"UV_PROJECT or UV_WORKING_DIR names {named}, which is not a folder."
        raise SetupError("usage", message, "Correct it, or unset it.")
    return Path(os.path.abspath(named or os.curdir))


def _with_members(root: Pyproject) -> Project:
    if root.strings("tool.uv.workspace.members"):
        reads.note(root.path.with_name("uv.lock"))  # which changes when a member is added
    folders = _matching(root, "members") - _matching(root, "exclude") - {root.path.parent}
    members = [read_pyproject(folder / NAME) for folder in sorted(folders) if reads.is_file(folder / NAME)]
    return Project(root, tuple(members))


def _matching(root: Pyproject, key: str) -> set[Path]:
    found = set()
    for pattern in root.strings(f"tool.uv.workspace.{key}"):
        with suppress(ValueError):  # no path has a NUL in it
            for match in glob.glob(pattern, root_dir=root.path.parent, recursive=True):
                found.add(Path(os.path.normpath(root.path.parent / match)))
    return found


@dataclass(frozen=True)
class Search:
    """Where a search has ended."""

    place: Path  # of an environment, or where a new one belongs; a tool may put it elsewhere
    folder: Path  # the project's, or else the one that has the `.venv`
    project: Project | None = None
    tool: Tool | None = None  # that runs the project there
    doubt: SetupError | None = None  # why `place` must not be taken unasked
    warnings: tuple[str, ...] = ()


def search_from_here(*, upwards: bool) -> Search:
    """The environment of the nearest project, or else the nearest `.venv`. The Python API takes `./.venv`."""
    return _nearest(start_folder()) if upwards else _usual(Path.cwd())


def is_environment(place: Path) -> bool:
    return reads.is_file(place / "pyvenv.cfg") or python_in(place) is not None


def python_in(prefix: Path) -> str | None:
    """The interpreter of an environment that is not a virtual one, such as conda's."""
    python = prefix / ("python.exe" if os.name == "nt" else "bin/python")
    return str(python) if reads.is_file(python) else None


def _usual(folder: Path, project: Project | None = None) -> Search:
    return Search(followed(folder / VENV), folder, project)


def _nearest(start: Path) -> Search:
    for folder in upwards_from(start):
        project = project_in(folder)
        if project:
            return _of_project(project)
        usual = _usual(folder)
        # A `.venv` in the home folder is above everything, and says nothing about this folder.
        is_home_above = folder != start and str(folder) == os.path.realpath(os.path.expanduser("~"))
        if is_home_above or not is_environment(usual.place):
            continue
        if folder == start and folder.parents:  # a subfolder's own `.venv` may be meant, or may be a stray one
            above = _nearest(folder.parent)
            if above.project and is_environment(above.place):
                message = f"This folder has a .venv of its own, and the project's programs run in {above.place}."
                return replace(usual, warnings=(f"{message} For that one, run `{_command_for(above.place)}`.",))
        return usual
    return replace(_usual(start), doubt=_doubt_about_other_names(start))


def _of_project(project: Project) -> Search:
    usual = _usual(project.folder, project)
    tools = tools_of(project.root)
    if not (tools or os.environ.get("UV_PROJECT_ENVIRONMENT")) and is_environment(usual.place):
        return usual
    return among_tools(usual, tools or likely_tools(project.root))


def among_tools(usual: Search, tools: list[Tool]) -> Search:
    """Asks each tool for its environment."""
    existing: dict[Path, Tool] = {}
    to_be_made: list[Path] = []
    for tool in tools:
        try:
            for place in map(followed, tool.environments(usual.folder)):
                if is_environment(place):
                    existing.setdefault(place, tool)
                else:
                    to_be_made.append(place)
        except ToolError as error:
            message = f"The environment of {usual.folder} is not known: {error}."
            fix = f"Run `{tool.install_command()}` first, or name the environment with --venv or --python."
            return replace(usual, tool=tool, doubt=SetupError("environment_unclear", message, fix))

    if len(set(map(os.path.realpath, existing))) > 1:
        message = f"This project has several environments: {listed(existing)}."
        return replace(usual, doubt=_unclear(message, [*existing]))
    for place, tool in existing.items():
        found = replace(usual, place=place, tool=tool)
        if _is_passed_over(usual.place, tool) and not usual.place.samefile(place):
            return replace(found, warnings=(f"{usual.place} was left alone: {tool.name} uses {place}.",))
        return found
    return _without_an_environment(usual, tools, to_be_made)


def _without_an_environment(usual: Search, tools: list[Tool], to_be_made: list[Path]) -> Search:
    """A tool makes it, if it is clear which."""
    doubt = _doubt_about_other_names(usual.folder)
    if not tools:
        return replace(usual, doubt=doubt)
    installed = [tool for tool in tools if tool.is_installed]
    commands = " or ".join(f"`{tool.install_command()}`" for tool in installed or tools)
    if not installed:
        why = f"`{tools[0].name}` is not on PATH, so its environment can be neither found nor made"
    elif len(installed) > 1 or len(to_be_made) > len(tools) or _is_passed_over(usual.place, installed[0]):
        why = "the environment in which that runs programs has not been made yet"
    elif to_be_made and len(tools) == 1:
        return replace(usual, place=to_be_made[0], tool=installed[0], doubt=doubt)
    else:
        warning = f"{installed[0].name} has not made this project's environment yet, and decides where it will lie."
        return replace(usual, tool=installed[0], doubt=doubt, warnings=(warning,))
    message = f"{usual.folder} is a project of {listed(tool.name for tool in tools)}, and {why}."
    fix = f"Run {commands} first. Or name an environment, as with `--venv {quoted(usual.place)}`."
    return replace(usual, doubt=SetupError("environment_unclear", message, fix))


def _is_passed_over(venv: Path, tool: Tool) -> bool:
    """For a tool whose environment is elsewhere. uv does without a `.venv` only if the user has told it to."""
    return tool.name != "uv" and is_environment(venv)


def _doubt_about_other_names(folder: Path) -> SetupError | None:
    others = [folder / name for name in ("venv", "env") if reads.is_file(folder / name / "pyvenv.cfg")]
    if not others:
        return None
    return _unclear(f"There is no {folder / VENV}, but there is {listed(others)}.", others)


def _unclear(message: str, places: list[Path]) -> SetupError:
    commands = " or ".join(f"`{_command_for(place)}`" for place in places)
    return SetupError("environment_unclear", message, f"Run {commands}. For a new environment, add `--venv .venv`.")


def _command_for(place: Path) -> str:
    if (place / "pyvenv.cfg").is_file():
        return f"imprint-setup --venv {quoted(place)}"
    return f"imprint-setup --python {quoted(python_in(place))}"
