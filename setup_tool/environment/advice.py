"""Advice that fits the environment: our commands with its option, and those of an installer that the user has.

This is the one place where a message is edited. Advice is also stored in verdicts, which environments share, so which
environment it is about is known only when it is shown.
"""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from .._plumbing.words import listed, quoted
from ..messages import Reason
from .contents import Contents
from .inventory import Distribution
from .locate import Environment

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


def reinstall_command(contents: Contents, package: Distribution) -> str | None:
    """The command that installs the same version again. None for a package of the operating system's."""
    if package.owner == "conda":
        if contents.manager == "pixi":
            return f"pixi reinstall {package.name}"
        return _conda_command(contents, "install", "--force-reinstall", f"{package.name}={package.version}")
    if _is_the_systems(contents, package):
        return None
    # A version such as 2.10.0+cu128 comes from an index that only the project knows.
    if "+" in package.version and contents.manager == "uv" and shutil.which("uv"):
        return f"uv sync --inexact --reinstall-package {package.name}"
    arguments = ["--force-reinstall", "--no-deps", f"{package.name}=={package.version}"]
    if package.site == contents.environment.python.user_site:
        arguments.insert(0, "--user")
    return pip_command(contents, "install", *arguments, prefers_uv=package.installer == "uv")


def uninstall_command(contents: Contents, package: Distribution) -> str | None:
    """The command that removes this package and no other. None if it is the operating system's or a base Python's."""
    if package.owner == "conda":
        if contents.manager == "pixi":
            return f"pixi remove {package.name}"
        return _conda_command(contents, "remove", "--force", package.name)
    if _is_the_systems(contents, package) or not package.inside:
        return None
    return pip_command(contents, "uninstall", package.name, prefers_uv=package.installer == "uv")


def how_to_reinstall(contents: Contents, package: Distribution, removing: Sequence[Distribution] = ()) -> str:
    """A fix that installs the package again, after removing those that share its files."""
    steps = []
    for other in removing:
        command = uninstall_command(contents, other)
        steps.append(_step(command, f"remove {other.name} from {other.site}"))
    command = reinstall_command(contents, package)
    steps.append(_step(command, f"reinstall {package.name} with the system's package manager"))
    sentence = ", then ".join(steps)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _step(command: str | None, in_words: str) -> str:
    if command is None:
        return in_words
    return f"run `{command}`"


def _conda_command(contents: Contents, action: str, *arguments: str) -> str:
    """With the prefix, since the environment need not be the active one."""
    program = "conda"
    for name in ("conda", "mamba", "micromamba"):
        if shutil.which(name):
            program = name
            break
    return " ".join([program, action, "--prefix", quoted(contents.environment.root), *arguments])


def _is_the_systems(contents: Contents, package: Distribution) -> bool:
    if package.owner:
        return True
    # Debian keeps its packages outside the folder that pip installs into, so they have no `owner`.
    return contents.environment.python.externally_managed and package.installer not in ("pip", "uv")
