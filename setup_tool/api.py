"""The Python API. It never prints or exits, and every failure is a SetupError."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import file_errors
from .messages import Event, Progress, silent
from .options import SMOKE_TIMEOUT, Options, parse_profile, parse_without

if TYPE_CHECKING:
    from .provision.result import Result
    from .provision.status import Status

_Path = str | os.PathLike[str] | None


def ensure(
    profile: str | None = None,
    *,
    venv: _Path = None,
    python: _Path = None,
    locks: _Path = None,
    data_dir: _Path = None,
    cache_dir: _Path = None,
    index_url: str | None = None,
    wheelhouse: _Path = None,
    offline: bool = False,
    without: str | Iterable[str] | None = None,
    autoload: bool | None = None,
    retry_gpu: bool = False,
    require_gpu: bool = False,
    repair: bool = False,
    replace: bool = False,
    smoke: bool = True,
    smoke_timeout: float = SMOKE_TIMEOUT,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> "Result":
    """Bring an environment to a profile, as `imprint-setup` does. `progress` is called on the calling thread."""
    options = Options(
        profile=None if profile is None else parse_profile(profile),
        without=None if without is None else parse_without(without),
        autoload=autoload,
        **_paths(venv=venv, python=python, locks=locks, data_dir=data_dir, cache_dir=cache_dir, wheelhouse=wheelhouse),
        index_url=index_url,
        offline=offline,
        retry_gpu=retry_gpu,
        require_gpu=require_gpu,
        repair=repair,
        replace=replace,
        smoke=smoke,
        smoke_timeout=smoke_timeout,
        dry_run=dry_run,
    )
    result = run(options, progress or silent)
    if require_gpu and result.gpu_ruled_out:
        from .provision.result import GpuRequiredError

        raise GpuRequiredError(result)
    return result


def status(
    *,
    venv: _Path = None,
    python: _Path = None,
    locks: _Path = None,
    data_dir: _Path = None,
    progress: Progress | None = None,
) -> "Status":
    """The recorded verdict and whether it still applies, as `imprint-setup status` gives it. Changes nothing."""
    return look(Options(**_paths(venv=venv, python=python, locks=locks, data_dir=data_dir)), progress or silent)


def run(options: Options, progress: Progress) -> "Result":
    from .provision.start import probing, whole_environment

    with file_errors(), probing(options, lambda: whole_environment(options, progress)) as (environment, probe):
        if options.dry_run:
            from .provision.preview import preview
            from .provision.survey import Survey

            return preview(Survey(options, environment, probe))
        from .provision.flow import provision

        return provision(options, environment, probe, progress)


def look(options: Options, progress: Progress) -> "Status":
    from .environment.locate import locate
    from .provision.start import probing

    with file_errors(), probing(options, lambda: locate(options)) as (environment, probe):
        from .provision.status import read_status
        from .provision.survey import Survey

        progress(Event("detail", f"Reading {environment.root}"))
        return read_status(Survey(options, environment, probe))


def _paths(**given: _Path) -> dict[str, Any]:
    return {name: None if value is None else Path(value) for name, value in given.items()}
