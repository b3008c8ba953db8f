"""Advice that fits the environment: our commands with its option, and those of an installer that the user has.

This is the one place where a message is edited. Advice is also stored in verdicts, which environments share, so which
environment it is about is known only when it is shown.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from .._plumbing.words import listed, quoted
from ..messages import Reason
from ..user_python.imprint_runtime.decision import is_same_folder
from .locate import Environment

if TYPE_CHECKING:  # they need libraries, which a killed swap may have moved in an application's own environment
    from .contents import Contents
    from .inventory import Distribution

NEW_ENVIRONMENT = "Run `imprint-setup --venv .venv` for a virtual environment, and start programs from that."

_OUR_COMMAND = re.compile(r"`imprint-setup(?=`| update| status| doctor| tune| --(?!venv|python))")
_OPTION_WITH_A_VARIABLE = re.compile("--(offline|wheelhouse|index-url|data-dir|cache-dir)")


def with_this_environment(reason: Reason, environment: Environment) -> Reason:
    return replace(reason, fix=reason.fix and for_this_environment(reason.fix, environment))


def for_this_environment(advice: str, environment: Environment) -> str:
    needs_an_option = environment.search is None or environment.stands_apart
    with suppress(FileNotFoundError):  # the current folder has been deleted
        if is_same_folder(os.environ.get("VIRTUAL_ENV") or ".venv", str(environment.root)):
            needs_an_option = False
    if needs_an_option:
        if environment.python.externally_managed and environment.exists:
            option = "--venv .venv"  # its distributor manages this Python
        elif environment.python.is_venv or not environment.exists:
            option = f"--venv {quoted(environment.root)}"
        else:
            option = f"--python {quoted(environment.python.executable)}"
        advice = _OUR_COMMAND.sub(lambda match: f"{match[0]} {option}", advice)
    lives_there = is_same_folder(sys.prefix, str(environment.root))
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


def pip_command(contents: Contents, action: str, *arguments: str, prefers_uv: bool = False) -> str:
    """`pip install` or `pip uninstall` for this environment: with uv, its own pip, or else the tool's.

    It looks for uv on PATH, so call it only to word a fix.
    """
    python = contents.environment.python
    target = quoted(python.executable)
    has_pip = contents.inventory.get("pip") is not None
    options = []
    if python.externally_managed:  # what pip has installed there took this option too
        options.append("--break-system-packages")

    suits_uv = prefers_uv or contents.manager == "uv" or not has_pip
    if suits_uv and "--user" not in arguments and shutil.which("uv"):
        return " ".join(["uv pip", action, "--python", target, *options, *arguments])

    if action == "uninstall":
        options.append("-y")
    if has_pip:
        return " ".join([target, "-m pip", action, *options, *arguments])
    return " ".join([quoted(sys.executable), "-m pip --python", target, action, *options, *arguments])


def how_to_reinstall(contents: Contents, package: Distribution, removing: Sequence[Distribution] = ()) -> str:
    """A fix that installs the same version again, after removing the packages that share its files."""
    steps = [_how_to_remove(contents, other) for other in removing]
    sentence = ", then ".join([*steps, _how_to_install(contents, package)])
    return f"{sentence[0].upper()}{sentence[1:]}."


def _how_to_remove(contents: Contents, package: Distribution) -> str:
    if package.owner == "conda":
        return _with_conda(contents, f"remove {package.name}", "remove", f"--force {package.name}")
    if _is_the_systems(contents, package) or not package.inside:
        return f"remove {package.name} from {package.site}"
    return f"run `{pip_command(contents, 'uninstall', package.name, prefers_uv=package.installer == 'uv')}`"


def _how_to_install(contents: Contents, package: Distribution) -> str:
    name, version = package.name, package.version
    if package.owner == "conda":
        return _with_conda(contents, f"reinstall {name}", "install", f"--force-reinstall {name}={version}")
    if _is_the_systems(contents, package):
        return f"reinstall {name} with the system's package manager"
    # A version such as 2.10.0+cu128 comes from an index that only the project knows.
    if "+" in version and contents.manager == "uv" and shutil.which("uv"):
        return f"run `uv sync --inexact --reinstall-package {name}`"
    arguments = ["--force-reinstall", "--no-deps", f"{name}=={version}"]
    if package.site == contents.environment.python.user_site:
        arguments.insert(0, "--user")
    return f"run `{pip_command(contents, 'install', *arguments, prefers_uv=package.installer == 'uv')}`"


def _with_conda(contents: Contents, for_pixi: str, action: str, arguments: str) -> str:
    """With the prefix, since the environment need not be the active one."""
    if contents.manager == "pixi":
        return f"run `pixi {for_pixi}`"
    program = next(filter(shutil.which, ["conda", "mamba", "micromamba"]), "conda")
    return f"run `{program} {action} --prefix {quoted(contents.environment.root)} {arguments}`"


def _is_the_systems(contents: Contents, package: Distribution) -> bool:
    # Debian keeps its packages outside the folder that pip installs into, so they have no `owner`.
    is_debians = contents.environment.python.externally_managed and package.installer not in ("pip", "uv")
    return is_debians or package.owner is not None
