"""The Python API. It never prints or exits, and every failure is a SetupError."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .environment.access import prepared
from .errors import file_errors
from .install.memo import Memo
from .messages import Progress, silent
from .options import SMOKE_TIMEOUT, Options, parse_beside, parse_fallback, parse_placement, parse_profile, parse_without

if TYPE_CHECKING:
    from .documents.runs import Result, Status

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
    placement: str | None = None,
    fallback: str | Iterable[str] | None = None,
    beside: str | Iterable[str] | None = None,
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
        placement=None if placement is None else parse_placement(placement),
        fallback=None if fallback is None else parse_fallback(fallback),
        beside=None if beside is None else parse_beside(beside),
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
    memo = Memo([repr(options)], options.cache_dir)
    kept = memo.recall()
    if kept:
        reply = kept["document"]
    else:
        with prepared(options, progress or silent) as (environment, probe):
            from .install.set_up import set_up

            reply = set_up(options, environment, probe, progress or silent, memo).to_dict()
    from .documents.runs import GpuRequiredError, Result

    result = Result.model_validate(reply)
    if require_gpu and result.gpu_ruled_out:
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
    """What programs get, and whether its test still holds, as `imprint-setup status` gives it. Changes nothing."""
    from .commands.status import read_status

    with file_errors():
        return read_status(
            Options(**_paths(venv=venv, python=python, locks=locks, data_dir=data_dir)), progress or silent
        )


def _paths(**given: _Path) -> dict[str, Any]:
    return {name: None if value is None else Path(value) for name, value in given.items()}
