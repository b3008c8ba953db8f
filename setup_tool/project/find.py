"""Finds the project that a folder belongs to, by looking upwards as uv does."""

import glob
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._plumbing import reads
from ..errors import SetupError
from .pyproject import NAME, Pyproject, nearest_pyproject, read_pyproject
from .tools import tools_of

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
