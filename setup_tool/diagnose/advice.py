"""Makes advice that names one of our commands apply to the environment that it is about.

This is the one place where a message is edited. Advice is also stored in verdicts, which environments share, so which
environment it is about is known only when it is shown.
"""

import os
import re
from dataclasses import replace

from .._plumbing.words import quoted
from ..environment.locate import Environment
from ..messages import Reason

_OUR_COMMAND = re.compile(r"`imprint-setup(?=`| update| status| doctor| --(?!venv|python))")


def with_this_environment(reason: Reason, environment: Environment) -> Reason:
    return replace(reason, fix=reason.fix and for_this_environment(reason.fix, environment))


def for_this_environment(advice: str, environment: Environment) -> str:
    usual = os.path.abspath(os.environ.get("VIRTUAL_ENV") or ".venv")
    if os.path.realpath(usual) == os.path.realpath(environment.root):
        return advice
    if environment.python.externally_managed and environment.exists:
        option = "--venv .venv"  # its distributor manages this Python
    elif environment.python.is_venv or not environment.exists:
        option = f"--venv {quoted(environment.root)}"
    else:
        option = f"--python {quoted(environment.python.executable)}"
    return _OUR_COMMAND.sub(lambda match: f"{match[0]} {option}", advice)
