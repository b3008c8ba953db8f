"""Finds the project that a folder belongs to, by looking upwards as uv does."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._plumbing import reads
from ..errors import SetupError
from .pyproject import NAME, Pyproject, member_files, nearest_pyproject, read_pyproject
from .tools import tools_of

# A `pyproject.toml` that only configures a linter makes no project.
_TABLES_OF_A_PROJECT = ("project", "build-system", "dependency-groups", "tool.imprint-setup")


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
    if not _makes_a_project(file):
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
        if _is_open_to_all(folder):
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


def _makes_a_project(file: Pyproject) -> bool:
    if file.fault or any(map(file.has, _TABLES_OF_A_PROJECT)):
        return True
    return bool(tools_of(file))


def _with_members(root: Pyproject) -> Project:
    patterns = root.strings("tool.uv.workspace.members")
    if patterns:
        reads.note(root.path.with_name("uv.lock"))  # which changes when a member is added
    paths = member_files(root.path.parent, patterns, root.strings("tool.uv.workspace.exclude"))
    return Project(root, tuple(read_pyproject(path) for path in paths if path != root.path))


def _is_open_to_all(folder: Path) -> bool:
    try:
        mode = folder.stat().st_mode
    except OSError:
        return False
    return bool(mode & stat.S_ISVTX and mode & stat.S_IWOTH)
