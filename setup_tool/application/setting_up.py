"""An application's start that has something to do. Whatever goes wrong, the application goes on."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs

from .._plumbing.system import is_frozen
from .._plumbing.words import amount
from ..cli.console import Console, is_terminal
from ..environment.access import prepared
from ..environment.advice import for_an_application
from ..errors import SetupError
from ..install.memo import Memo
from ..messages import Progress, Reason, silent
from ..options import SHIPPED, Host, Options, parsed
from ..packages import CPU_RUNTIME

# The application's user has no command line of ours, so these options count as variables.
_VARIABLES = ("profile", "data_dir", "cache_dir", "wheelhouse", "index_url", "offline")


def set_up_application(
    name: str,
    script: str,
    arguments: Mapping[str, str | None],
    consent: Callable[[int], object] | None,
    progress: Progress | None,
    memo: Memo,
) -> dict[str, Any]:
    """The reply, as a document. Only a wrong argument is an error, since that is for the author to correct."""
    if not (consent is None or callable(consent)):  # False must not be taken for the default, which may download
        raise SetupError("usage", f"consent is {consent!r}, and not a function.", "Give one such as `lambda _: False`.")
    settings: dict[str, object] = {"placement": "overlay"}
    for key, words in parsed(arguments).items():
        settings[key] = words if key == "tune" else list(words)
    if is_frozen() or not sys.executable:
        message = "This application is packed with its Python, so nothing can be installed beside it."
        return _on_the_cpu(Reason("python_unusable", message, "Install it with pipx or `uv tool` to use the GPU."))
    with closing(Console(quiet=True)) as console:
        host = Host(settings, _refusal_of(name, script), consent or partial(_ask, name, console))
        progress = progress or console.progress
        try:
            options = _options(host)
            with prepared(options, progress) as environment:
                from ..install.set_up import set_up

                return set_up(options, environment, progress, memo).to_dict()
        except SetupError as error:
            return _despite(Reason(error.code, error.message, for_an_application(error.fix)), host)


def _options(host: Host) -> Options:
    given = parsed({name: os.environ.get(f"IMPRINT_{name.upper()}") or None for name in _VARIABLES})
    if "offline" in given:
        given["offline"] = given["offline"].lower() in ("1", "true", "yes", "on")
    return Options(**given, python=Path(sys.executable), from_variables=tuple(given), host=host)


def _refusal_of(name: str, script: str) -> Path:
    """Not in the environment, which may be thrown away, and not in the cache."""
    file_name = re.sub(r"[^\w-]", "_", name)
    if script:
        file_name += f"-{hashlib.sha256(os.fsencode(script)).hexdigest()[:8]}"
    return platformdirs.user_state_path("imprint-setup", appauthor=False) / "declined" / f"{file_name}.txt"


def _ask(application: str, console: Console, size: int) -> bool:
    """Only where someone can answer. The console shows nothing until they have agreed."""
    if not (is_terminal(sys.stdin) and is_terminal(sys.stderr)):
        return True
    what = amount(size) if size else "what it needs"
    while True:
        sys.stderr.write(f"{application} can run on your GPU. Download {what} for that, once? [Y/n] ")
        sys.stderr.flush()
        line = sys.stdin.readline()
        if not line:  # which is no answer, and so is not remembered
            sys.stderr.write("\n")
            raise SetupError("download_declined", "The question got no answer.", "The next start asks again.")
        if line.strip().lower() in ("n", "no"):
            return False
        if line.strip().lower() in ("", "y", "yes"):
            console.quiet = False
            return True


def _despite(failure: Reason, host: Host) -> dict[str, Any]:
    """If an earlier start has set the GPU up, the hook gives it to this process all the same."""
    from ..commands.status import read_status

    reply = _on_the_cpu(failure)
    with suppress(SetupError):
        status = read_status(Options(python=Path(sys.executable), host=host), silent).to_dict()
        if status["device"] not in (None, "cpu"):
            reply |= {name: status[name] for name in reply.keys() & status.keys()}
            reply |= {"warnings": [f"{failure.message} {failure.fix}"], "next_step": None}
    return reply


def _on_the_cpu(reason: Reason) -> dict[str, Any]:
    """The reply of a run that could not be made."""
    from ..documents.runs import Attempt, DriverVersions, Result

    version = None
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version(CPU_RUNTIME)
    return Result(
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
    ).to_dict()
