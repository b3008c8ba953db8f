"""What applies to this run: an option, else a variable, else what the user chose before, else the project's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._plumbing import reads
from .._plumbing.files import is_newer, writable
from ..documents import storage
from ..documents.runs import Origin
from ..documents.storage import StoredFile
from ..documents.stored import BundleManifest, Remembered, SavedProfile, TunedModels
from ..environment.locate import Environment
from ..errors import SetupError
from ..lockfile import lock_path
from ..options import (
    SHIPPED,
    Options,
    PlacementChoice,
    Profile,
    parse_beside,
    parse_fallback,
    parse_placement,
    parse_profile,
    parse_without,
)
from ..project.table import bad_value
from ..providers import MAIN, ON_CPU, Provider, allowed_fallbacks, plugins_named
from .bundle_copy import BUNDLE_FILE, find_copy
from .folders import Defaults, data_folder, find_defaults, locks_folder, stored_path
from .tuned import plugins_in_use, read_tuned

PROFILE_FILE = "profile.json"
REMEMBERED_FILE = "environment.json"

_DEFAULTS = {"profile": "auto", "placement": "auto", "fallback": (), "beside": (), "without": (), "autoload": True}
_PARSERS: dict[str, Callable[[object], Any]] = {
    "profile": parse_profile,
    "placement": parse_placement,
    "fallback": parse_fallback,
    "beside": parse_beside,
    "without": parse_without,
    "autoload": lambda value: str(value).strip().lower() not in ("false", "no", "off", "0"),
}


@dataclass(frozen=True)
class Settings:
    profile: Profile
    placement: PlacementChoice
    fallback: tuple[str, ...]
    beside: tuple[str, ...]  # with the plugins of --fallback that tuned models run on
    may_add_plugins: bool  # the user has not said `--beside none`
    without: tuple[str, ...]
    autoload: bool
    locks: Path  # which are read: `named_locks`, or the copy of a bundle that is unplugged
    named_locks: Path
    locks_name: str  # the path, or "shipped"
    data_dir: Path
    moves_from: Path | None  # the data folder so far, if the project now has another
    chosen_folders: list[str]  # which of `data_dir` and `locks` are the user's choice
    defaults: Defaults
    origins: list[Origin]  # of those that are not the default
    is_bundle: bool
    saved: StoredFile[SavedProfile]
    remembered: StoredFile[Remembered]
    tuned: StoredFile[TunedModels]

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
        defaults = find_defaults(options, environment, remembered.document.defaults)
    with reads.about("locks"):
        named_locks = locks_folder(options, remembered, defaults)
        locks = named_locks.path
        if options.locks is None and not reads.is_file(lock_path(locks, "cpu")):
            locks = find_copy(home, remembered.document.locks_copy) or locks
    data = data_folder(options, remembered, defaults, named_locks, home)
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
            usual = data_folder(replace(options, data_dir=None), remembered, defaults, named_locks, home)
            saved_files.append(storage.read(usual.path / PROFILE_FILE, SavedProfile))
        bundle = storage.read(locks / BUNDLE_FILE, BundleManifest)

    values: dict[str, Any] = {}
    origins = []
    for name, default in _DEFAULTS.items():
        values[name], origin = _first_stated(name, options, saved_files, defaults, bundle) or (default, None)
        if origin and (values[name] != default or name in defaults.values):  # to override the project's is news too
            origins.append(origin)

    tuned = read_tuned(data.path)
    may_add_plugins = bool(values["beside"]) or (options.beside is None and _saved(saved, "beside") is None)
    if may_add_plugins:
        plugins = {provider.lock for provider in allowed_fallbacks(values["fallback"]) if provider.plugin}
        if not options.try_plugins:
            plugins &= plugins_in_use(tuned.document.models)
        values["beside"] = tuple(sorted(plugins.union(values["beside"])))

    if named_locks.origin and named_locks.name != SHIPPED:
        origins.append(named_locks.origin)
    if data.origin and data.path != home:
        origins.append(data.origin)
    return Settings(
        **values,
        may_add_plugins=may_add_plugins,
        locks=locks,
        named_locks=named_locks.path,
        locks_name=named_locks.name,
        data_dir=data.path,
        moves_from=moves_from,
        chosen_folders=[name for name, folder in (("data_dir", data), ("locks", named_locks)) if folder.is_chosen],
        defaults=defaults,
        origins=origins,
        is_bundle=bool(bundle.content) and locks == named_locks.path,
        saved=saved,
        remembered=remembered,
        tuned=tuned,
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
    """A setting's value from the first place that has it, and which that was."""
    value = getattr(options, name)
    if value is not None:
        return value, Origin(name, _in_words(value), "variable" if name in options.from_variables else "option")
    for file in saved:
        value = _saved(file, name)
        if value is not None:
            return value, Origin(name, _in_words(value), "saved", str(file.path))
    if name in defaults.values:
        with suppress(SetupError):  # a table was checked when it was read, so this is a damaged copy
            value = _PARSERS[name](defaults.values[name])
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
        return _PARSERS[name](value)
    except SetupError as error:
        fix = f"{error.fix} Giving --{name} once corrects the file."
        raise SetupError("profile_invalid", f"{file.path}: {error.message[:300]}", fix) from None
