"""What applies to this run: the options, else what was saved, else the defaults."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from . import shipped
from .environment.locate import Environment
from .errors import SetupError
from .options import Options, Profile, parse_profile, parse_without
from .storage import JsonFile, writable

T = TypeVar("T")

PROFILE_FILE = "profile.json"
MEMORY_FILE = "environment.json"
BUNDLE_FILE = "bundle.json"
SHIPPED = "shipped"


class Settings(msgspec.Struct, frozen=True):
    profile: Profile
    without: tuple[str, ...]
    autoload: bool
    locks: Path
    locks_name: str  # the path, or "shipped"
    data_dir: Path
    is_bundle: bool
    saved: JsonFile
    to_save: dict[str, Any]
    memory: JsonFile
    to_remember: dict[str, Any]


def resolve(options: Options, environment: Environment) -> Settings:
    memory = JsonFile.read(environment.home / MEMORY_FILE)
    locks, locks_name = find_locks(options.locks or _path(memory, "locks"))
    if "locks" in memory.content:
        usual = _path(memory, "data_dir") or environment.home
    else:
        usual = Path("data").absolute() if locks_name == os.path.abspath("locks") else environment.home
    data_dir = Path(os.path.abspath(options.data_dir or usual))
    saved = JsonFile.read(data_dir / PROFILE_FILE)
    # An image is built with one data folder and run with another. What was left out of it is still left out.
    built = JsonFile.read(usual / PROFILE_FILE) if not writable(environment.home) else saved
    bundle = JsonFile.read(locks / BUNDLE_FILE)

    def choose(name: str, given: T | None, parse: Callable[[object], T], default: T) -> T:
        found = (value for file in (saved, built, bundle) if (value := _saved(file, name, parse)) is not None)
        return next(found, default) if given is None else given

    given = {"profile": options.profile, "without": options.without, "autoload": options.autoload}
    explicit = {name: list(v) if isinstance(v, tuple) else v for name, v in given.items() if v is not None}
    remembered = {"locks": locks_name, "data_dir": None if data_dir == environment.home else str(data_dir)}
    return Settings(
        profile=choose("profile", options.profile, parse_profile, "auto"),
        without=choose("without", options.without, parse_without, ()),
        autoload=choose("autoload", options.autoload, lambda v: str(v).lower() not in ("false", "no", "0"), True),
        locks=locks,
        locks_name=locks_name,
        data_dir=data_dir,
        is_bundle=bool(bundle.content),
        saved=saved,
        to_save={name: value for name, value in explicit.items() if saved.content.get(name) != value},
        memory=memory,
        to_remember={name: value for name, value in remembered.items() if memory.content.get(name) != value},
    )


def find_locks(named: Path | None) -> tuple[Path, str]:
    """The folder of locks, and how to speak of it."""
    if named is None and all(os.path.isfile(f"locks/{build}.lock.txt") for build in ("cpu", "gpu")):
        named = Path("locks")
    if named is None or named == Path(SHIPPED):
        return shipped.LOCKS, SHIPPED
    return Path(os.path.abspath(named)), os.path.abspath(named)


def _path(memory: JsonFile, name: str) -> Path | None:
    value = memory.content.get(name)
    return Path(value) if value and isinstance(value, str) and "\0" not in value else None


def _saved(file: JsonFile, name: str, parse: Callable[[object], T]) -> T | None:
    value = file.content.get(name, {key.lower(): value for key, value in file.content.items()}.get(name))
    try:
        return None if value is None else parse(value)
    except SetupError as error:
        raise SetupError(
            "profile_invalid", f"{file.path}: {error.message}", f"{error.fix} Giving --{name} once corrects the file."
        ) from None
