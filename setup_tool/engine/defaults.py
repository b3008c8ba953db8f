"""The settings that apply where the user has chosen none: a project's table, or an application's arguments."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..documents.runs import Origin
from ..documents.stored import RememberedDefaults
from ..environment.locate import Environment
from ..options import Host, Options
from ..project.find import Project, project_around, project_in, start_folder
from ..project.table import read_table


@dataclass(frozen=True)
class Defaults:
    values: Mapping[str, Any] = field(default_factory=dict)
    file: str | None = None  # the `pyproject.toml` with the table; None for an application's
    to_remember: RememberedDefaults | None = None
    project: Project | None = None  # that the environment belongs to, with or without a table
    warnings: tuple[str, ...] = ()
    heeds_current_folder: bool = True

    def origin(self, setting: str, value: str) -> Origin:
        if self.file:
            return Origin(setting, value, "project", self.file)
        return Origin(setting, value, "application")


def find_defaults(options: Options, environment: Environment, earlier: RememberedDefaults | None) -> Defaults:
    """An environment remembers them, so that they are the same from any folder, and in an image without the file."""
    defaults = _of_application(options.host, earlier) if options.host else _of_project(options, environment, earlier)
    return replace(defaults, heeds_current_folder=not environment.stands_apart)


def _of_project(options: Options, environment: Environment, earlier: RememberedDefaults | None) -> Defaults:
    project = _project_of(options, environment, earlier)
    defaults = defaults_of(project)
    if defaults.file:
        return defaults
    if earlier is None or (earlier.file and Path(earlier.file).is_file()):  # its table has been taken out
        return defaults
    if earlier.file and project and project.folder == environment.root.parent:  # and the project has been moved
        return defaults
    return replace(defaults, values=earlier.values, file=earlier.file, to_remember=earlier)


def defaults_of(project: Project | None) -> Defaults:
    if project is None:
        return Defaults()
    table = read_table(project)
    if table.path is None:
        return Defaults(project=project, warnings=table.warnings)
    stored = RememberedDefaults(file=str(table.path), values=dict(table.values))
    return Defaults(stored.values, stored.file, stored, project, table.warnings)


def _of_application(host: Host, earlier: RememberedDefaults | None) -> Defaults:
    """Its author's own environment keeps what it has from the project."""
    if earlier and earlier.file:
        return Defaults({**earlier.values, **host.settings}, earlier.file, earlier)
    return Defaults(host.settings, None, RememberedDefaults(file=None, values=dict(host.settings)))


def _project_of(options: Options, environment: Environment, earlier: RememberedDefaults | None) -> Project | None:
    """The first of the projects that the environment was found through, lies in, is used in, and remembers."""
    if environment.search and environment.search.project:
        return environment.search.project
    project = project_in(environment.root.parent)
    if project:
        return project

    remembered = None
    if earlier and earlier.file:
        with suppress(ValueError):  # the record is not a path
            remembered = project_in(Path(earlier.file).parent)
    if remembered and environment.root.is_relative_to(remembered.folder):
        return remembered

    current = None
    is_an_applications = earlier is not None and earlier.file is None
    if options.looks_upwards and not is_an_applications and not environment.stands_apart:
        with suppress(FileNotFoundError):  # the current folder has been deleted
            current = project_around(start_folder())
    if current and read_table(current).path:  # several projects can share an environment, such as conda's
        return current
    return remembered or current
