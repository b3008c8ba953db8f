"""What applies to this run: the options, else what was saved, else the defaults."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .. import shipped
from .._plumbing import reads
from .._plumbing.files import writable
from ..documents import storage
from ..documents.storage import StoredFile
from ..documents.stored import BundleManifest, Remembered, SavedProfile, TunedModels
from ..environment.locate import Environment
from ..errors import SetupError
from ..lockfile.read import lock_path
from ..options import (
    Options,
    PlacementChoice,
    Profile,
    parse_beside,
    parse_fallback,
    parse_placement,
    parse_profile,
    parse_without,
)
from ..providers import MAIN, ON_CPU, Provider, allowed_fallbacks, plugins_named
from .bundle_copy import BUNDLE_FILE, find_copy
from .tuned import plugins_in_use, read_tuned

T = TypeVar("T")

PROFILE_FILE = "profile.json"
REMEMBERED_FILE = "environment.json"
SHIPPED = "shipped"


@dataclass(frozen=True)
class Settings:
    profile: Profile
    placement: PlacementChoice
    fallback: tuple[str, ...]
    beside: tuple[str, ...]  # with the plugins that tuned models run on
    may_add_plugins: bool  # the user has not said `--beside none`
    without: tuple[str, ...]
    autoload: bool
    locks: Path  # which are read: `named_locks`, or the copy of a bundle that is unplugged
    named_locks: Path
    locks_name: str  # the path, or "shipped"
    data_dir: Path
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
    remembered = storage.read(environment.home / REMEMBERED_FILE, Remembered)
    with reads.about("locks"):
        named_locks, locks_name = find_locks(options.locks or _path(remembered.document.locks))
        locks = named_locks
        if options.locks is None and not reads.is_file(lock_path(named_locks, "cpu")):
            locks = find_copy(environment.home, remembered.document.locks_copy) or named_locks
    usual = _usual_data_dir(remembered, locks_name, environment)
    data_dir = Path(os.path.abspath(options.data_dir or usual))
    with reads.about("profile"):
        saved = storage.read(data_dir / PROFILE_FILE, SavedProfile)
        bundle = storage.read(locks / BUNDLE_FILE, BundleManifest)
        files: list[StoredFile[Any]] = [saved, bundle]
        if not writable(environment.home):
            # An image is built with one data folder and run with another. What was left out of it is still left out.
            files.insert(1, storage.read(usual / PROFILE_FILE, SavedProfile))

    def setting(name: str, given: T | None, parse: Callable[[object], T], default: T) -> T:
        if given is not None:
            return given
        for file in files:
            value = _saved(file, name, parse)
            if value is not None:
                return value
        return default

    tuned = read_tuned(data_dir)
    beside = set(setting("beside", options.beside, parse_beside, ()))
    may_add_plugins = bool(beside) or (options.beside is None and _saved(saved, "beside", parse_beside) is None)
    if may_add_plugins:
        beside.update(parse_beside("all") if options.try_plugins else plugins_in_use(tuned.document.models))

    return Settings(
        profile=setting("profile", options.profile, parse_profile, "auto"),
        placement=setting("placement", options.placement, parse_placement, "auto"),
        fallback=setting("fallback", options.fallback, parse_fallback, ()),
        beside=tuple(sorted(beside)),
        may_add_plugins=may_add_plugins,
        without=setting("without", options.without, parse_without, ()),
        autoload=setting("autoload", options.autoload, _parse_switch, True),
        locks=locks,
        named_locks=named_locks,
        locks_name=locks_name,
        data_dir=data_dir,
        is_bundle=bool(bundle.content) and locks == named_locks,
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


def find_locks(named: Path | None) -> tuple[Path, str]:
    """The folder of locks, and how to speak of it."""
    if named is None and reads.is_file("locks/cpu.lock.txt") and reads.is_file("locks/gpu.lock.txt"):
        named = Path("locks")
    if named is None or named == Path(SHIPPED):
        return shipped.LOCKS, SHIPPED
    return Path(os.path.abspath(named)), os.path.abspath(named)


def _usual_data_dir(remembered: StoredFile[Remembered], locks_name: str, environment: Environment) -> Path:
    if "locks" in remembered.content:
        return _path(remembered.document.data_dir) or environment.home
    if locks_name == os.path.abspath("locks"):
        return Path("data").absolute()
    return environment.home


def _path(stored: str | None) -> Path | None:
    with suppress(UnicodeError):
        if stored and b"\0" not in os.fsencode(stored):
            return Path(stored)
    return None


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
