"""What a caller can ask for. None means "as saved, or else the default"."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

import msgspec

from .errors import SetupError
from .packages import OPTIONAL

Profile = Literal["auto", "gpu", "cpu"]
PROFILES: tuple[Profile, ...] = get_args(Profile)
SMOKE_TIMEOUT = 120


class Options(msgspec.Struct, frozen=True, kw_only=True):
    profile: Profile | None = None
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

    def __post_init__(self) -> None:
        if self.venv and self.python:
            raise SetupError("usage", "--venv and --python each name an environment.", "Give only one.")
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


def parse_without(value: object) -> tuple[str, ...]:
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else str(value).split(",")
    names = {str(part).strip().lower() for part in parts} - {"", "none"}
    if unknown := sorted(names - set(OPTIONAL)):
        raise SetupError(
            "usage",
            f"{unknown[0]!r} cannot be left out.",
            f"--without takes {', '.join(OPTIONAL)} (with commas between them), or none.",
        )
    return tuple(sorted(names))
