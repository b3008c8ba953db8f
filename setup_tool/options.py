"""What a caller can ask for. None means "as saved, or else the default"."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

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
SMOKE_TIMEOUT = 120
SHIPPED = "shipped"  # in place of a folder of locks

Word = TypeVar("Word", bound=str)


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


def parse_profile(value: object) -> Profile:
    return _one_of(PROFILES, value, "profile")


def parse_placement(value: object) -> PlacementChoice:
    return _one_of(PLACEMENTS, value, "placement")


def parse_tune(value: object) -> Tuning:
    words: tuple[Tuning, ...] = get_args(Tuning)
    return _one_of(words, value, "way to tune")


def parse_without(value: object) -> tuple[str, ...]:
    return _some_of(list(OPTIONAL), value, "library that can be left out")


def parse_fallback(value: object) -> tuple[str, ...]:
    return _some_of(FALLBACK_NAMES, value, "fallback", all_means=FALLBACK_WORDS)


def parse_beside(value: object) -> tuple[str, ...]:
    plugins = [provider.lock for provider in PLUGINS]
    return _some_of([*plugins, "all"], value, "plugin", all_means=plugins)


_PARSERS: dict[str, Callable[[Any], object]] = {
    "profile": parse_profile,
    "placement": parse_placement,
    "fallback": parse_fallback,
    "beside": parse_beside,
    "without": parse_without,
    **dict.fromkeys(["venv", "python", "locks", "data_dir", "cache_dir", "wheelhouse"], Path),
}


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are not None, each in the type of its field in `Options`."""
    values = {name: value for name, value in given.items() if value is not None}
    for name, parse in _PARSERS.items():
        if name in values:
            values[name] = parse(values[name])
    return values


def _one_of(known: Sequence[Word], value: object, noun: str) -> Word:
    word = re.sub("[_ ]", "-", str(value).strip().lower())
    if word not in known:
        raise SetupError("usage", f"{value!r} is not a {noun}.", f"Use {', '.join(known[:-1])} or {known[-1]}.")
    return known[known.index(word)]


def _some_of(known: Sequence[str], value: object, noun: str, all_means: Sequence[str] = ()) -> tuple[str, ...]:
    """From a list, or from a string with commas."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = str(value).split(",")
    words = {_one_of([*known, "none"], part, noun) for part in value if str(part).strip()}
    if "all" in words:
        words = set(all_means)
    return tuple(sorted(words - {"none"}))
