"""The project's or the application's defaults, and the two settings that are folders: of the locks, and of the data.

An environment remembers both whatever their origin, since its programs need to know them. So it also remembers which
the user chose, because only those come before the project's.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import shipped
from .._plumbing import reads
from ..documents.runs import Origin
from ..documents.storage import StoredFile
from ..documents.stored import Remembered, RememberedDefaults
from ..environment.locate import Environment
from ..options import SHIPPED, Options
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
    host = options.host
    if host and earlier and earlier.file:  # its author's own environment keeps what it has from the project
        defaults = Defaults({**earlier.values, **host.settings}, earlier.file, earlier)
    elif host:
        defaults = Defaults(host.settings, None, RememberedDefaults(file=None, values=dict(host.settings)))
    else:
        project = _project_of(options, environment, earlier)
        defaults = _in_table_of(project)
        if earlier and not defaults.file:
            is_moved = project and project.folder == environment.root.parent
            has_lost_its_table = earlier.file and (is_moved or Path(earlier.file).is_file())
            if not has_lost_its_table:
                defaults = replace(defaults, values=earlier.values, file=earlier.file, to_remember=earlier)
    return replace(defaults, heeds_current_folder=not environment.stands_apart)


def _in_table_of(project: Project | None) -> Defaults:
    if project is None:
        return Defaults()
    table = read_table(project)
    if table.path is None:
        return Defaults(project=project, warnings=table.warnings)
    stored = RememberedDefaults(file=str(table.path), values=dict(table.values))
    return Defaults(stored.values, stored.file, stored, project, table.warnings)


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


@dataclass(frozen=True)
class Folder:
    name: str  # its absolute path, or "shipped"
    origin: Origin | None = None  # None for the default
    is_chosen: bool = False  # by the user

    @property
    def path(self) -> Path:
        return shipped.LOCKS if self.name == SHIPPED else Path(self.name)


def locks_folder(options: Options, remembered: StoredFile[Remembered], defaults: Defaults) -> Folder:
    if options.host:
        return Folder(SHIPPED)
    return _stated("locks", options, remembered, defaults) or usual_locks(options, defaults)


def locks_of_current_project(options: Options) -> Folder:
    """For a command that is about locks, and about no environment."""
    nothing_remembered = StoredFile(Path(os.devnull), Remembered(), {})
    return locks_folder(options, nothing_remembered, _in_table_of(project_around(start_folder())))


def locks_in_table() -> Path | None:
    """The folder that the current project's table names, unless that is the shipped one."""
    named = stored_path(_in_table_of(project_around(start_folder())).values.get("locks"))
    return None if named == Path(SHIPPED) else named


def data_folder(
    options: Options, remembered: StoredFile[Remembered], defaults: Defaults, locks: Folder, home: Path
) -> Folder:
    stated = _stated("data_dir", options, remembered, defaults)
    if stated:
        return stated
    is_first_run = "locks" not in remembered.content
    if is_first_run and "locks" not in defaults.values and Path(locks.name) in _usual_places(options, defaults):
        path = locks.path.with_name("data")
        return Folder(str(path), Origin("data_dir", str(path), "folder"))
    return Folder(str(home), is_chosen="data_dir" in chosen_in(remembered.document))


def chosen_in(remembered: Remembered) -> list[str]:
    """Which folders the user chose. A record need not say so where it shows: they are not the usual ones."""
    if remembered.chosen is not None:
        return remembered.chosen
    chosen = []
    parent, name = os.path.split(remembered.locks or SHIPPED)
    if remembered.data_dir not in (None, os.path.join(parent, "data")):
        chosen.append("data_dir")
    if parent and name != "locks":
        chosen.append("locks")
    return chosen


def stored_path(stored: object) -> Path | None:
    """None unless a record's value can be a path."""
    with suppress(UnicodeError):
        if isinstance(stored, str) and stored and b"\0" not in os.fsencode(stored):
            return Path(stored)
    return None


def _stated(setting: str, options: Options, remembered: StoredFile[Remembered], defaults: Defaults) -> Folder | None:
    """As given, else as the user chose before, else as the project has it, else as it was last time."""
    of_project = stored_path(defaults.values.get(setting))
    given: Path | None = getattr(options, setting)
    is_variable = setting in options.from_variables
    # To name the project's own folder is no choice. `run` does so when it passes the data folder on.
    if given and of_project not in (given, Path(os.path.abspath(given))):
        name = _name_of(setting, given)
        return Folder(name, Origin(setting, name, "variable" if is_variable else "option"), is_chosen=True)

    before = stored_path(getattr(remembered.document, setting))
    is_chosen = setting in chosen_in(remembered.document) and not given
    if of_project and not is_chosen:
        name = _name_of(setting, of_project)
        return Folder(name, defaults.origin(setting, name))

    earlier = remembered.document.defaults
    was_the_projects = earlier is not None and stored_path(earlier.values.get(setting)) == before
    if before is None or (was_the_projects and not is_chosen):
        return None
    name = _name_of(setting, before)
    return Folder(name, Origin(setting, name, "saved", str(remembered.path)), is_chosen)


def _name_of(setting: str, named: Path) -> str:
    if setting == "locks" and named == Path(SHIPPED):
        return SHIPPED
    return os.path.abspath(named)


def usual_locks(options: Options, defaults: Defaults) -> Folder:
    for path in _usual_places(options, defaults):
        if reads.is_file(path / "cpu.lock.txt") and reads.is_file(path / "gpu.lock.txt"):
            return Folder(str(path), Origin("locks", str(path), "folder"))
    return Folder(SHIPPED)


def _usual_places(options: Options, defaults: Defaults) -> Iterator[Path]:
    with suppress(FileNotFoundError):  # the current folder has been deleted
        if defaults.heeds_current_folder:
            yield Path("locks").absolute()
    if defaults.project and options.looks_upwards:
        yield defaults.project.folder / "locks"
