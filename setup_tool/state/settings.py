"""What applies to this run: an option, else a variable, else what the user chose before, else the project's.

An environment remembers the folders of its locks and its data whatever their origin, since its programs need to know
them. So it also remembers which the user chose, because only those come before the project's.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import shipped
from .._plumbing import reads
from .._plumbing.files import is_newer, writable
from ..documents import storage
from ..documents.runs import Origin
from ..documents.storage import StoredFile
from ..documents.stored import BundleManifest, Remembered, RememberedDefaults, SavedProfile, TunedModels
from ..environment.locate import Environment
from ..errors import SetupError
from ..lockfile import lock_path
from ..options import PARSERS, SHIPPED, Options, PlacementChoice, Profile, Tuning
from ..project.search import Project, project_around, project_in, start_folder
from ..project.table import bad_value, read_table
from ..providers import MAIN, ON_CPU, Provider, allowed_fallbacks, plugins_named
from .bundle_copy import BUNDLE_FILE, find_copy
from .shared import Shared, read_shared
from .tuned import plugins_in_use, read_tuned

PROFILE_FILE = "profile.json"
REMEMBERED_FILE = "environment.json"

_DEFAULTS = {"profile": "auto", "placement": "auto", "fallback": (), "beside": (), "without": (), "autoload": True}
_DEFAULTS |= {"tune": "off"}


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


def _find_defaults(options: Options, environment: Environment, earlier: RememberedDefaults | None) -> Defaults:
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


def _locks_folder(options: Options, remembered: StoredFile[Remembered], defaults: Defaults) -> Folder:
    if options.host:
        return Folder(SHIPPED)
    return _stated("locks", options, remembered, defaults) or usual_locks(options, defaults)


def locks_of_current_project(options: Options) -> Folder:
    """For a command that is about locks, and about no environment."""
    nothing_remembered = StoredFile(Path(os.devnull), Remembered(), {})
    return _locks_folder(options, nothing_remembered, _in_table_of(project_around(start_folder())))


def locks_in_table() -> Path | None:
    """The folder that the current project's table names, unless that is the shipped one."""
    named = stored_path(_in_table_of(project_around(start_folder())).values.get("locks"))
    return None if named == Path(SHIPPED) else named


def _data_folder(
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


@dataclass(frozen=True)
class Settings:
    profile: Profile
    placement: PlacementChoice
    fallback: tuple[str, ...]
    beside: tuple[str, ...]  # with the plugins of --fallback that tuned models run on
    may_add_plugins: bool  # the user has not said `--beside none`
    without: tuple[str, ...]
    autoload: bool
    tune: Tuning
    locks: Path  # which are read: `named_locks`, or the copy of a bundle that is unplugged
    named_locks: Folder
    data_dir: Path
    moves_from: Path | None  # the data folder so far, if the project now has another
    chosen_folders: list[str]  # which of `data_dir` and `locks` are the user's choice
    defaults: Defaults
    origins: list[Origin]  # of those that are not the default
    is_bundle: bool
    saved: StoredFile[SavedProfile]
    remembered: StoredFile[Remembered]
    tuned: StoredFile[TunedModels]
    shared: Shared

    @property
    def providers(self) -> list[Provider]:
        """The providers that a run may use."""
        if self.profile == "cpu":
            return [ON_CPU]
        return [ON_CPU, MAIN, *allowed_fallbacks(self.fallback), *plugins_named(self.beside)]

    @property
    def needs_graphics(self) -> bool:
        """Asking for the graphics adapters wakes their drivers, so it is done only for a provider that needs one."""
        return any(provider.gate == "graphics-adapter" for provider in self.providers)


def resolve(options: Options, environment: Environment) -> Settings:
    home = environment.home
    remembered = storage.read(home / REMEMBERED_FILE, Remembered)
    with reads.about("profile"):
        defaults = _find_defaults(options, environment, remembered.document.defaults)
    with reads.about("locks"):
        named_locks = _locks_folder(options, remembered, defaults)
        locks = named_locks.path
        if options.locks is None and not reads.is_file(lock_path(locks, "cpu")):
            locks = find_copy(home, remembered.document.locks_copy) or locks
    data = _data_folder(options, remembered, defaults, named_locks, home)
    # A teammate's change to the table must not cost this user their choices and their tuned settings.
    moves_from: Path | None = stored_path(remembered.document.data_dir) or home
    if data.is_chosen or moves_from == data.path or "locks" not in remembered.content:
        moves_from = None
    with reads.about("profile"):
        saved = storage.read(data.path / PROFILE_FILE, SavedProfile)
        if moves_from and is_newer(moves_from / PROFILE_FILE, than=saved.path):  # which a run copies over it
            saved = replace(storage.read(moves_from / PROFILE_FILE, SavedProfile), path=saved.path)
        saved_files = [saved]
        if not writable(home):
            # An image is built with one data folder and run with another. What was left out of it is still left out.
            usual = _data_folder(replace(options, data_dir=None), remembered, defaults, named_locks, home)
            saved_files.append(storage.read(usual.path / PROFILE_FILE, SavedProfile))
        bundle = storage.read(locks / BUNDLE_FILE, BundleManifest)

    values: dict[str, Any] = {}
    origins = []
    for name, default in _DEFAULTS.items():
        values[name], origin = _first_stated(name, options, saved_files, defaults, bundle) or (default, None)
        if origin and (values[name] != default or name in defaults.values):  # to override the project's is news too
            origins.append(origin)

    tuned = read_tuned(data.path)
    shared = read_shared(defaults.project, home, data.path, is_an_applications=options.host is not None)
    may_add_plugins = bool(values["beside"]) or (options.beside is None and _saved(saved, "beside") is None)
    if may_add_plugins:
        plugins = {provider.lock for provider in allowed_fallbacks(values["fallback"]) if provider.plugin}
        if not options.try_plugins:
            plugins &= plugins_in_use([*tuned.document.models, *shared.wanted])
        values["beside"] = tuple(sorted(plugins.union(values["beside"])))

    if named_locks.origin and named_locks.name != SHIPPED:
        origins.append(named_locks.origin)
    if data.origin and data.path != home:
        origins.append(data.origin)
    return Settings(
        **values,
        may_add_plugins=may_add_plugins,
        locks=locks,
        named_locks=named_locks,
        data_dir=data.path,
        moves_from=moves_from,
        chosen_folders=[name for name, folder in (("data_dir", data), ("locks", named_locks)) if folder.is_chosen],
        defaults=defaults,
        origins=origins,
        is_bundle=bool(bundle.content) and locks == named_locks.path,
        saved=saved,
        remembered=remembered,
        tuned=tuned,
        shared=shared,
    )


def require_projects_locks(settings: Settings) -> None:
    """Names the key, if it is the project's table that points at a folder without locks."""
    for origin in settings.origins:
        is_the_projects = origin.setting == "locks" and origin.source == "project"
        if is_the_projects and not reads.is_file(lock_path(settings.locks, "cpu")):
            fix = "Correct it, or make the locks with `imprint-setup lock --from pyproject.toml`."
            raise bad_value(origin.file, "locks", f"There is no cpu.lock.txt in {settings.locks}.", fix)


def _first_stated(
    name: str,
    options: Options,
    saved: Sequence[StoredFile[SavedProfile]],
    defaults: Defaults,
    bundle: StoredFile[BundleManifest],
) -> tuple[Any, Origin] | None:
    """An option's value from the first place that has it, and which that was."""
    value = getattr(options, name)
    if value is not None:
        return value, Origin(name, _in_words(value), "variable" if name in options.from_variables else "option")
    for file in saved:
        value = _saved(file, name)
        if value is not None:
            return value, Origin(name, _in_words(value), "saved", str(file.path))
    if name in defaults.values:
        with suppress(SetupError):  # a table was checked when it was read, so this is a damaged copy
            value = PARSERS[name](defaults.values[name])
            return value, defaults.origin(name, _in_words(value))
    value = _saved(bundle, name)
    if value is not None:
        return value, Origin(name, _in_words(value), "bundle", str(bundle.path))
    return None


def _in_words(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return str(value)


def _saved(file: StoredFile[Any], name: str) -> Any:
    """People edit these files, so a key can have capitals."""
    in_lower_case = {key.strip().lower(): value for key, value in file.content.items()}
    value = file.content.get(name, in_lower_case.get(name))
    if value is None:
        return None
    try:
        return PARSERS[name](value)
    except SetupError as error:
        option = "`tune --auto` or `tune --no-auto`" if name == "tune" else f"--{name}"
        fix = f"{error.fix} Giving {option} once corrects the file."
        raise SetupError("profile_invalid", f"{file.path}: {error.message[:300]}", fix) from None
