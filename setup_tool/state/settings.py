"""What applies to this run: an option, else a variable, else what the user chose before, else the project's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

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
from .folders import Defaults, Folder, data_folder, find_defaults, locks_folder, stored_path
from .tuned import plugins_in_use, read_tuned

T = TypeVar("T")

PROFILE_FILE = "profile.json"
REMEMBERED_FILE = "environment.json"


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
    moves_from = _earlier_data_folder(data, remembered, home)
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

    layers = _Layers(options, saved_files, defaults, bundle)
    profile: Profile = layers.setting("profile", parse_profile, "auto")
    placement: PlacementChoice = layers.setting("placement", parse_placement, "auto")
    nothing: tuple[str, ...] = ()
    fallback = layers.setting("fallback", parse_fallback, nothing)
    beside = set(layers.setting("beside", parse_beside, nothing))
    without = layers.setting("without", parse_without, nothing)
    autoload = layers.setting("autoload", _parse_switch, True)

    tuned = read_tuned(data.path)
    may_add_plugins = bool(beside) or (options.beside is None and _saved(saved, "beside", parse_beside) is None)
    if may_add_plugins:
        chosen = {provider.lock for provider in allowed_fallbacks(fallback) if provider.plugin}
        beside.update(chosen if options.try_plugins else chosen & plugins_in_use(tuned.document.models))

    origins = layers.origins
    if named_locks.origin and named_locks.name != SHIPPED:
        origins.append(named_locks.origin)
    if data.origin and data.path != home:
        origins.append(data.origin)
    return Settings(
        profile=profile,
        placement=placement,
        fallback=fallback,
        beside=tuple(sorted(beside)),
        may_add_plugins=may_add_plugins,
        without=without,
        autoload=autoload,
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


def require_usable(settings: Settings, options: Options) -> None:
    """Stops a run whose settings are in doubt. The commands that only look go on with a warning."""
    if settings.saved.unreadable and options.profile is None:  # it may well say `cpu`
        raise SetupError(
            "profile_invalid",
            f"{settings.saved.path} cannot be read: {settings.saved.unreadable}.",
            "Correct it; or give --profile, and the file is set aside.",
        )
    if settings.placement == "overlay" and not settings.autoload:
        raise SetupError(
            "usage",
            "An overlay needs the start-up hook, which --no-autoload leaves out.",
            "Add --autoload, or use `--placement in-place`.",
        )


def require_projects_locks(settings: Settings) -> None:
    """Names the key, if it is the project's table that points at a folder without locks."""
    for origin in settings.origins:
        is_the_projects = origin.setting == "locks" and origin.source == "project"
        if is_the_projects and not reads.is_file(lock_path(settings.locks, "cpu")):
            fix = "Correct it, or make the locks with `imprint-setup lock --from pyproject.toml`."
            raise bad_value(origin.file, "locks", f"There is no cpu.lock.txt in {settings.locks}.", fix)


class _Layers:
    """Takes each setting from the first place that has it, and notes which that was."""

    def __init__(
        self,
        options: Options,
        saved: Sequence[StoredFile[SavedProfile]],
        defaults: Defaults,
        bundle: StoredFile[BundleManifest],
    ) -> None:
        self._options, self._saved, self._defaults, self._bundle = options, saved, defaults, bundle
        self.origins: list[Origin] = []

    def setting(self, name: str, parse: Callable[[object], T], default: T) -> T:
        found = self._first(name, parse)
        if found is None:
            return default
        value, origin = found
        if value != default or name in self._defaults.values:  # a default that overrides the project's is news too
            self.origins.append(origin)
        return value

    def _first(self, name: str, parse: Callable[[object], T]) -> tuple[T, Origin] | None:
        value = getattr(self._options, name)
        if value is not None:
            is_variable = name in self._options.from_variables
            return value, Origin(name, _in_words(value), "variable" if is_variable else "option")
        for file in self._saved:
            value = _saved(file, name, parse)
            if value is not None:
                return value, Origin(name, _in_words(value), "saved", str(file.path))
        if name in self._defaults.values:
            with suppress(SetupError):  # a table was checked when it was read, so this is a damaged copy
                value = parse(self._defaults.values[name])
                return value, self._defaults.origin(name, _in_words(value))
        value = _saved(self._bundle, name, parse)
        if value is not None:
            return value, Origin(name, _in_words(value), "bundle", str(self._bundle.path))
        return None


def _in_words(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return str(value)


def _earlier_data_folder(data: Folder, remembered: StoredFile[Remembered], home: Path) -> Path | None:
    """A teammate's change to the table must not cost this user their choices and their tuned settings."""
    earlier = stored_path(remembered.document.data_dir) or home
    if data.is_chosen or earlier == data.path or "locks" not in remembered.content:
        return None
    return earlier


def _parse_switch(value: object) -> bool:
    return str(value).strip().lower() not in ("false", "no", "off", "0")


def _saved(file: StoredFile[Any], name: str, parse: Callable[[object], T]) -> T | None:
    """People edit these files, so a key can have capitals."""
    in_lower_case = {key.strip().lower(): value for key, value in file.content.items()}
    value = file.content.get(name, in_lower_case.get(name))
    if value is None:
        return None
    try:
        return parse(value)
    except SetupError as error:
        fix = f"{error.fix} Giving --{name} once corrects the file."
        raise SetupError("profile_invalid", f"{file.path}: {error.message[:300]}", fix) from None
