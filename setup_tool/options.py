"""What a caller can ask for. None means "as saved, or else the default"."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from .errors import SetupError
from .packages import OPTIONAL
from .providers import FALLBACKS, PLUGINS

Profile = Literal["auto", "gpu", "cpu"]
Placement = Literal["overlay", "in-place"]
PlacementChoice = Literal["auto", "overlay", "in-place"]
PROFILES: tuple[Profile, ...] = get_args(Profile)
PLACEMENTS: tuple[PlacementChoice, ...] = get_args(PlacementChoice)
FALLBACK_WORDS = tuple(dict.fromkeys(provider.allowed_by for provider in FALLBACKS))
FALLBACK_NAMES = tuple(dict.fromkeys([*FALLBACK_WORDS, *(provider.lock for provider in FALLBACKS), "all"]))
SMOKE_TIMEOUT = 120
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
            raise SetupError(
                "usage",
                "--require-gpu asks for a proof, and --no-smoke skips it.",
                "Use --no-smoke in the image build and --require-gpu on the real machine.",
            )


def parse_profile(value: object) -> Profile:
    name = str(value).strip().lower()
    if name not in PROFILES:
        raise SetupError("usage", f"{value!r} is not a profile.", "Use auto, gpu or cpu.")
    return name


def parse_placement(value: object) -> PlacementChoice:
    name = str(value).strip().lower().replace("_", "-").replace(" ", "-")
    if name not in PLACEMENTS:
        raise SetupError("usage", f"{value!r} is not a placement.", "Use auto, overlay or in-place.")
    return name


def parse_without(value: object) -> tuple[str, ...]:
    names = _names(value)
    if unknown := sorted(names - set(OPTIONAL)):
        raise SetupError(
            "usage",
            f"{unknown[0]!r} cannot be left out.",
            f"--without takes {', '.join(OPTIONAL)} (with commas between them), or none.",
        )
    return tuple(sorted(names))


def parse_fallback(value: object) -> tuple[str, ...]:
    names = _names(value)
    if unknown := sorted(names.difference(FALLBACK_NAMES)):
        raise SetupError(
            "usage",
            f"{unknown[0]!r} is not a fallback.",
            f"--fallback takes {', '.join(FALLBACK_WORDS)} (with a comma between them), all or none.",
        )
    if "all" in names:
        return tuple(sorted(FALLBACK_WORDS))
    return tuple(sorted(names))


def parse_beside(value: object) -> tuple[str, ...]:
    names, known = _names(value), [provider.lock for provider in PLUGINS]
    if unknown := sorted(names - {*known, "all"}):
        raise SetupError(
            "usage", f"{unknown[0]!r} is not a plugin.", f"--beside takes {', '.join(known)}, all or none."
        )
    if "all" in names:
        return tuple(sorted(known))
    return tuple(sorted(names))


def _names(value: object) -> set[str]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = str(value).split(",")
    return {str(part).strip().lower() for part in value} - {"", "none"}
