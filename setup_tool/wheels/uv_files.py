"""Finds and reads the files that configure uv: a project's, its workspace's, the user's and the system's."""

import glob
import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from .._plumbing.files import read_text
from .._plumbing.redaction import printable
from ..errors import SetupError

Strategy = Literal["first-index", "unsafe-first-match", "unsafe-best-match"]


class _Table(BaseModel):
    """Only the keys that say where packages come from. The others are uv's business."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), strict=True, defer_build=True)


T = TypeVar("T", bound=_Table)


class IndexTable(_Table):
    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False
    format: Literal["simple", "flat"] = "simple"
    authenticate: Literal["auto", "always", "never"] = "auto"
    ignore_error_codes: list[int] = []


class SourceTable(_Table):
    index: str | None = None  # None for a path, a repository, a URL or a workspace's member
    marker: str | None = None
    extra: str | None = None
    group: str | None = None


class WorkspaceTable(_Table):
    members: list[str] = []
    exclude: list[str] = []


class PipTable(_Table):
    """What can stand both at the top and under `pip`."""

    index_url: str | None = None
    extra_index_url: list[str] = []
    find_links: list[str] = []
    no_index: bool | None = None
    index_strategy: Strategy | None = None


class UvTable(PipTable):
    """A uv.toml, or a pyproject.toml's `[tool.uv]`."""

    index: list[IndexTable] = []
    pip: PipTable | None = None
    allow_insecure_host: list[str] = []
    no_sources: bool | None = None
    no_sources_package: list[str] = []
    sources: dict[str, SourceTable | list[SourceTable]] = {}
    workspace: WorkspaceTable | None = None
    conflicts: list[Any] = []
    dev_dependencies: list[str] = []
    override_dependencies: list[Any] = []


class _ProjectTable(_Table):
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _ToolTable(_Table):
    uv: UvTable | None = None


class _Pyproject(_Table):
    project: _ProjectTable | None = None
    dependency_groups: dict[str, list[Any]] = {}
    tool: _ToolTable | None = None


@dataclass(frozen=True)
class Settings:
    path: Path
    table: UvTable
    of_project: bool  # otherwise this machine's


@dataclass(frozen=True)
class Project:
    path: Path
    table: UvTable | None
    declared: list[str]  # its requirements, with those of its extras and groups


@dataclass(frozen=True)
class Workspace:
    """A project that stands alone is its own root and its only member."""

    project: Project
    root: Project
    members: list[Project]  # the project first


class UvFiles:
    """What uv finds from the folder of `application`; or from the current folder, if there is nothing of uv's there.

    A file that cannot be read counts as empty, and leaves an error in `problems`.
    """

    def __init__(self, application: Path | None) -> None:
        self.problems: list[SetupError] = []
        self.workspace: Workspace | None = None
        self.settings: list[Settings] = []  # strongest first
        found = None
        if application and os.path.isfile(application):
            application = Path(os.path.abspath(application))
            found = self._search(application.parent, application if is_project(application) else None)
        if found is None:
            with suppress(FileNotFoundError):  # the current folder has been deleted
                found = self._search(Path(os.path.abspath(os.environ.get("UV_PROJECT") or ".")), None)

        if named := os.environ.get("UV_CONFIG_FILE"):
            self.settings = [self._uv_toml(Path(os.path.abspath(os.path.expanduser(named))), of_project=False)]
        elif not is_set("UV_NO_CONFIG"):
            self.settings = [found] if found else []
            self.settings += [self._uv_toml(path, of_project=False) for path in _files_of_the_machine()]

    def _search(self, start: Path, project_file: Path | None) -> Settings | None:
        """Sets `workspace`, and returns the nearest settings. A workspace's member has none of its own."""
        project_file = project_file or _nearest_pyproject(start)
        self.workspace = self._workspace_of(self._project(project_file)) if project_file else None
        if self.workspace and self.workspace.root is not self.workspace.project:
            start = self.workspace.root.path.parent
        for folder in (start, *start.parents):
            if os.path.isfile(folder / "uv.toml"):
                if is_set("UV_NO_CONFIG") or os.environ.get("UV_CONFIG_FILE"):  # so it need not be valid
                    return Settings(folder / "uv.toml", UvTable(), of_project=True)
                return self._uv_toml(folder / "uv.toml", of_project=True)
            path = project_file if project_file and project_file.parent == folder else folder / "pyproject.toml"
            if os.path.isfile(path) and (table := self._project(path).table):
                return Settings(path, table, of_project=True)
        return None

    def _workspace_of(self, project: Project) -> Workspace:
        root = project
        if not (project.table and project.table.workspace) and project.path.parent.parents:
            above = _nearest_pyproject(project.path.parent.parent)
            root = self._project(above) if above else project
        others = self._member_files(root)
        if root is not project and project.path not in others:
            return Workspace(project, project, [project])
        members = [project] if root is project else [project, root]
        members += [self._project(path) for path in others if path not in (project.path, root.path)]
        return Workspace(project, root, members)

    def _member_files(self, root: Project) -> list[Path]:
        if not (root.table and root.table.workspace):
            return []
        included = _matching(root.path.parent, root.table.workspace.members)
        excluded = _matching(root.path.parent, root.table.workspace.exclude)
        files = [folder / "pyproject.toml" for folder in sorted(included - excluded)]
        return [path for path in files if os.path.isfile(path)]

    def _project(self, path: Path) -> Project:
        document = self._read(path, _Pyproject)
        table = document.tool.uv if document.tool else None
        lists = list(document.dependency_groups.values())
        if document.project:
            lists += [document.project.dependencies, *document.project.optional_dependencies.values()]
        if table:
            lists += [table.dev_dependencies, table.override_dependencies]
        declared = [line for lines in lists for line in lines if isinstance(line, str)]
        return Project(path, table, declared)

    def _uv_toml(self, path: Path, *, of_project: bool) -> Settings:
        return Settings(path, self._read(path, UvTable), of_project)

    def _read(self, path: Path, model: type[T]) -> T:
        text = None
        try:
            text = "" if str(path) == os.devnull else read_text(path, megabytes=16)
            return model.model_validate(tomllib.loads(text))
        except ValidationError as error:  # its text would quote the value, password and all
            keys = [str(key) for key in error.errors()[0]["loc"] if "Table" not in str(key)]
            cause = f"`{printable('.'.join(keys))[:80]}` is missing or has a value that uv does not take"
        except (ValueError, RecursionError) as error:
            cause = f"it is not valid TOML ({printable(str(error))[:200]})"
        except OSError as error:
            cause = str(error.strerror)
        except SetupError as error:
            cause = error.message.rstrip(".")
        is_another_tools = model is _Pyproject and text is not None and not re.search(r"\buv\b", text)
        if not is_another_tools:
            self.problems.append(invalid(f"Cannot read uv's configuration in {path}: {cause}."))
        return model()


def is_project(application: Path | None) -> bool:
    return application is not None and application.suffix.lower() == ".toml"


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on", "y", "t")


def invalid(message: str, fix: str = "Correct it: it decides which index each package comes from.") -> SetupError:
    return SetupError("uv_config_invalid", message, fix)


def _nearest_pyproject(start: Path) -> Path | None:
    for folder in (start, *start.parents):
        if os.path.isfile(folder / "pyproject.toml"):
            return folder / "pyproject.toml"
    return None


def _matching(folder: Path, patterns: list[str]) -> set[Path]:
    found = set()
    for pattern in patterns:
        for match in glob.glob(pattern, root_dir=folder, recursive=True):
            found.add(Path(os.path.normpath(folder / match)))
    return found


def _files_of_the_machine() -> list[Path]:
    """The user's and the system's, where they exist."""
    if os.name == "nt":
        user = os.environ.get("APPDATA", "")
        system = [os.environ.get("PROGRAMDATA", "")]
    else:
        user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    if is_set("UV_NO_SYSTEM_CONFIG"):
        system = []
    return _first_uv_toml([user]) + _first_uv_toml(system)


def _first_uv_toml(folders: list[str]) -> list[Path]:
    paths = [Path(folder, "uv", "uv.toml") for folder in folders if folder]
    return [path for path in paths if os.path.isfile(path)][:1]
