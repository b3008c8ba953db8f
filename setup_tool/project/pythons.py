"""Which Pythons a project allows."""

import re
from contextlib import suppress
from pathlib import Path

from .._plumbing.files import read_text
from ..errors import SetupError
from .pyproject import NAME, read_pyproject


def pinned_python(folder: Path) -> str | None:
    """The version in `.python-version`, such as 3.12 or 3.12.4. pyenv also takes the name of an environment there."""
    with suppress(OSError, SetupError):
        text = read_text(folder / ".python-version", megabytes=1)
        if version := re.search(r"^(?!\s*#)\D*(3\.\d+(?:\.\d+)?)", text, re.MULTILINE):
            return version[1]
    return None


def why_not_allowed(version: str, folder: Path, *, heeds_pin: bool = True) -> str | None:
    """The line of the project in `folder` that rules out a Python, given as 3.12.4."""
    pinned = pinned_python(folder)
    if heeds_pin and pinned and not f"{version}.".startswith(f"{pinned}."):
        return f"{folder / '.python-version'} names Python {pinned}"
    required = read_pyproject(folder / NAME).get("project.requires-python")
    if not isinstance(required, str):
        return None
    with suppress(ImportError, ValueError):  # a killed run may have moved `packaging`, and recovery comes later
        from packaging.specifiers import SpecifierSet

        if not SpecifierSet(required).contains(version, prereleases=True):
            return f"{folder / NAME} requires Python {required}"
    return None
