"""The Python API. It never prints or exits, and every failure is a SetupError."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .environment.access import prepared
from .errors import file_errors
from .install.memo import Memo
from .messages import Progress, silent
from .options import SMOKE_TIMEOUT, Options, parsed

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
    keywords = dict(locals())  # each but the callback is a field of Options
    del keywords["progress"]
    options = Options(**parsed(keywords))
    memo = Memo([repr(options)], options.cache_dir)
    kept = memo.recall()
    if kept:
        reply = kept["document"]
    else:
        with prepared(options, progress or silent) as environment:
            from .install.set_up import set_up

            reply = set_up(options, environment, progress or silent, memo).to_dict()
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

    options = Options(**parsed({"venv": venv, "python": python, "locks": locks, "data_dir": data_dir}))
    with file_errors():
        return read_status(options, progress or silent)
