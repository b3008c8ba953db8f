"""An application's start that has something to do. Whatever goes wrong, the application goes on."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import platformdirs

from .._plumbing.system import is_frozen
from .._plumbing.words import amount
from ..cli.console import Console
from ..environment.access import prepared
from ..environment.advice import for_an_application
from ..errors import SetupError
from ..install.memo import Memo
from ..messages import Event, Progress, Reason
from ..options import SHIPPED, Host, Options, parse_fallback, parse_profile, parse_without
from ..packages import CPU_RUNTIME

_PARSERS = {"fallback": parse_fallback, "without": parse_without}
_SHARED_WITH_STATUS = ("runtime", "onnxruntime", "device", "reason", "backend", "attempts", "placement", "driver")


def set_up_application(
    name: str,
    script: str,
    arguments: Mapping[str, str | None],
    consent: Callable[[int], object] | None,
    progress: Progress | None,
    memo: Memo,
) -> dict[str, Any]:
    """The reply, as a document. Only a wrong argument is an error, since that is for the author to correct."""
    settings: dict[str, object] = {"placement": "overlay"}
    for key, value in arguments.items():
        if value is not None:
            settings[key] = list(_PARSERS[key](value))
    with Terminal(name) as terminal:
        host = Host(settings, _refusal_of(name, script), consent or terminal.consent)
        try:
            return _set_up(_options(host), progress or terminal.progress, memo)
        except SetupError as error:
            reason = Reason(error.code, error.message, for_an_application(error.fix))
            return _left_on_the_cpu(reason) | _gpu_from_before(host, reason)


def _set_up(options: Options, progress: Progress, memo: Memo) -> dict[str, Any]:
    if is_frozen() or not sys.executable:
        message = "This application is packed with its Python, so nothing can be installed beside it."
        raise SetupError("python_unusable", message, "Install it with pipx or `uv tool` to use the GPU.")
    with prepared(options, progress) as (environment, probe):
        from ..install.set_up import set_up

        return set_up(options, environment, probe, progress, memo).to_dict()


def _options(host: Host) -> Options:
    """The application's user has no command line of ours, so the variables that suit them count here."""
    given: dict[str, Any] = {}
    parsers: dict[str, Callable[[str], object]] = {
        "profile": parse_profile,
        "data_dir": Path,
        "cache_dir": Path,
        "wheelhouse": Path,
        "index_url": str,
        "offline": lambda value: value.lower() in ("1", "true", "yes", "on"),
    }
    for name, parse in parsers.items():
        value = os.environ.get(f"IMPRINT_{name.upper()}")
        if value:
            given[name] = parse(value)
    return Options(**given, python=Path(sys.executable), from_variables=tuple(given), host=host)


def _refusal_of(name: str, script: str) -> Path:
    """Not in the environment, which may be thrown away, and not in the cache."""
    file_name = re.sub(r"[^\w-]", "_", name)
    if script:
        file_name += f"-{hashlib.sha256(os.fsencode(script)).hexdigest()[:8]}"
    return platformdirs.user_state_path("imprint-setup", appauthor=False) / "declined" / f"{file_name}.txt"


def _gpu_from_before(host: Host, failure: Reason) -> dict[str, Any]:
    """The fields that differ if an earlier start has set the GPU up: the hook gives it to this process all the same."""
    from ..commands.status import read_status

    if is_frozen() or not sys.executable:
        return {}
    try:
        status = read_status(Options(python=Path(sys.executable), host=host), lambda event: None).to_dict()
    except SetupError:
        return {}
    if status["device"] in (None, "cpu"):
        return {}
    fields = {name: status[name] for name in _SHARED_WITH_STATUS}
    return fields | {"warnings": [f"{failure.message} {failure.fix}"], "next_step": None}


def _left_on_the_cpu(reason: Reason) -> dict[str, Any]:
    """The reply of a run that could not be made."""
    from ..documents.runs import Attempt, DriverVersions, Result

    version = None
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version(CPU_RUNTIME)
    result = Result(
        profile="auto",
        runtime="cpu",
        onnxruntime=version,
        device="cpu",
        gpu=None,
        reason=reason,
        backend="cpu",
        attempts=[Attempt("cpu", "chosen", reason)],
        placement="overlay",
        pip_shows=None,
        changed=False,
        changes=[],
        smoke_tested=False,
        downloaded_bytes=0,
        driver=DriverVersions(),
        warnings=[],
        without=(),
        fallback=(),
        environment=sys.prefix,
        locks=SHIPPED,
        next_step=reason.fix,
    )
    return result.to_dict()


class Terminal:
    """It shows nothing until it has asked, and asks only where someone can answer."""

    def __init__(self, application: str) -> None:
        self._application = application
        self._console = Console(quiet=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._console.__exit__()

    def consent(self, size: int) -> bool:
        if not all(stream and not stream.closed and stream.isatty() for stream in (sys.stdin, sys.stderr)):
            return True
        what = amount(size) if size else "what it needs"
        while True:
            sys.stderr.write(f"{self._application} can run on your GPU. Download {what} for that, once? [Y/n] ")
            sys.stderr.flush()
            line = sys.stdin.readline()
            if not line:  # which is no answer, and so is not remembered
                sys.stderr.write("\n")
                raise SetupError("download_declined", "The question got no answer.", "The next start asks again.")
            if line.strip().lower() in ("n", "no"):
                return False
            if line.strip().lower() in ("", "y", "yes"):
                self._console.quiet = False
                return True

    def progress(self, event: Event) -> None:
        self._console.progress(event)
