"""What a caller can ask for. None means "as saved, or else the default"."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from .errors import SetupError
from .packages import OPTIONAL
from .providers import FALLBACKS, PLUGINS

Profile = Literal["auto", "gpu", "cpu"]
Placement = Literal["overlay", "in-place"]
PlacementChoice = Literal["auto", "overlay", "in-place"]
Tuning = Literal["auto", "off"]
PROFILES: tuple[Profile, ...] = get_args(Profile)
PLACEMENTS: tuple[PlacementChoice, ...] = get_args(PlacementChoice)
FALLBACK_WORDS = tuple(dict.fromkeys(provider.allowed_by for provider in FALLBACKS))
FALLBACK_NAMES = tuple(dict.fromkeys([*FALLBACK_WORDS, *(provider.lock for provider in FALLBACKS), "all"]))
_PLUGIN_NAMES = tuple(provider.lock for provider in PLUGINS)
SMOKE_TIMEOUT = 120  # seconds
SHIPPED = "shipped"  # in place of a folder of locks


@dataclass(frozen=True)
class Host:
    """The application that has called `enable_gpu()`."""

    settings: Mapping[str, object]  # which stand in for a project's table
    refusal: Path  # the file that exists once its user has declined a download
    consent: Callable[[int], object]


@dataclass(frozen=True, kw_only=True)
class Options:
    profile: Profile | None = None
    placement: PlacementChoice | None = None
    fallback: tuple[str, ...] | None = None
    beside: tuple[str, ...] | None = None
    without: tuple[str, ...] | None = None
    autoload: bool | None = None
    tune: Tuning | None = None
    venv: Path | None = None
    python: Path | None = None
    locks: Path | None = None
    data_dir: Path | None = None
    cache_dir: Path | None = None
    index_url: str | None = None
    wheelhouse: Path | None = None
    offline: bool = False
    retry_gpu: bool = False
    require_gpu: bool = False
    require_tuned: bool = False
    repair: bool = False
    replace: bool = False
    smoke: bool = True
    smoke_timeout: float = SMOKE_TIMEOUT
    dry_run: bool = False
    try_plugins: bool = False  # as `tune` does: the plugins of --fallback beside the runtime, for this run alone
    command: tuple[str, ...] = ()  # that `run` or `tune` is to start, and that can have an environment of its own
    from_variables: tuple[str, ...] = ()  # the names of the fields above that IMPRINT_ variables gave
    looks_upwards: bool = False  # for the project, as the commands do and the Python API does not
    host: Host | None = None

    def __post_init__(self) -> None:
        if self.require_gpu and not self.smoke:
            fix = "Use --no-smoke in the image build and --require-gpu on the real machine."
            raise SetupError("usage", "--require-gpu asks for a proof, and --no-smoke skips it.", fix)


def _one_of(known: Sequence[str], noun: str, value: object) -> str:
    word = re.sub("[_ ]", "-", str(value).strip().lower())
    if word not in known:
        raise SetupError("usage", f"{value!r} is not a {noun}.", f"Use {', '.join(known[:-1])} or {known[-1]}.")
    return word


def _some_of(known: Sequence[str], noun: str, value: object, all_means: Sequence[str] = ()) -> tuple[str, ...]:
    """From a list, or from a string with commas."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = str(value).split(",")
    words = {_one_of([*known, "none"], noun, part) for part in value if str(part).strip()}
    if "all" in words:
        words = set(all_means)
    return tuple(sorted(words - {"none"}))


# How an option's value is read, whether it comes from a flag, a variable, an argument, a table or a saved file.
PARSERS: dict[str, Callable[[Any], Any]] = {
    "profile": partial(_one_of, PROFILES, "profile"),
    "placement": partial(_one_of, PLACEMENTS, "placement"),
    "tune": partial(_one_of, get_args(Tuning), "way to tune"),
    "fallback": partial(_some_of, FALLBACK_NAMES, "fallback", all_means=FALLBACK_WORDS),
    "beside": partial(_some_of, [*_PLUGIN_NAMES, "all"], "plugin", all_means=_PLUGIN_NAMES),
    "without": partial(_some_of, list(OPTIONAL), "library that can be left out"),
    "autoload": lambda value: str(value).strip().lower() not in ("false", "no", "off", "0"),
    **dict.fromkeys(["venv", "python", "locks", "data_dir", "cache_dir", "wheelhouse"], Path),
}


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are not None, each in the type of its field in `Options`."""
    values = {name: value for name, value in given.items() if value is not None}
    for name, parse in PARSERS.items():
        if name in values:
            values[name] = parse(values[name])
    return values
