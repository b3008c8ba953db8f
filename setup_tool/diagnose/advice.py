"""Makes advice that names one of our commands apply to the environment that it is about.

This is the one place where a message is edited. Advice is also stored in verdicts, which environments share, so which
environment it is about is known only when it is shown.
"""

import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import replace

from .._plumbing.words import listed, quoted
from ..environment.locate import Environment
from ..messages import Reason

NEW_ENVIRONMENT = "Run `imprint-setup --venv .venv` for a virtual environment, and start programs from that."

_OUR_COMMAND = re.compile(r"`imprint-setup(?=`| update| status| doctor| tune| --(?!venv|python))")
_OPTION_WITH_A_VARIABLE = re.compile("--(offline|wheelhouse|index-url|data-dir|cache-dir)")


def with_this_environment(reason: Reason, environment: Environment) -> Reason:
    return replace(reason, fix=reason.fix and for_this_environment(reason.fix, environment))


def for_this_environment(advice: str, environment: Environment) -> str:
    if not _needs_no_option(environment):
        advice = _with_option(advice, environment)
    lives_there = os.path.realpath(sys.prefix) == os.path.realpath(environment.root)
    if environment.is_an_applications or (lives_there and not shutil.which("imprint-setup")):
        return for_an_application(advice)
    return advice


def for_an_application(advice: str) -> str:
    """Its user has no `imprint-setup` on PATH, but the application's Python has the module."""
    python = quoted(sys.executable)
    options = _OPTION_WITH_A_VARIABLE.findall(re.sub("`.*?`", "", advice))
    if options:
        variables = [f"IMPRINT_{option.upper().replace('-', '_')}" for option in options]
        advice += f" The application takes {listed(variables)} from the environment instead."
    advice = _OUR_COMMAND.sub(lambda match: f"{match[0]} --python {python}", advice)
    return advice.replace("`imprint-setup", f"`{python} -m setup_tool")


def _needs_no_option(environment: Environment) -> bool:
    if environment.search and not environment.stands_apart:
        return True
    active = os.environ.get("VIRTUAL_ENV")
    with suppress(FileNotFoundError):  # the current folder has been deleted
        return os.path.realpath(active or ".venv") == os.path.realpath(environment.root)
    return False


def _with_option(advice: str, environment: Environment) -> str:
    if environment.python.externally_managed and environment.exists:
        option = "--venv .venv"  # its distributor manages this Python
    elif environment.python.is_venv or not environment.exists:
        option = f"--venv {quoted(environment.root)}"
    else:
        option = f"--python {quoted(environment.python.executable)}"
    return _OUR_COMMAND.sub(lambda match: f"{match[0]} {option}", advice)
