"""Reads a `pyproject.toml`, or any other TOML file of a project. Only the standard library is imported here."""

import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._plumbing import reads
from .._plumbing.files import read_text
from .._plumbing.redaction import printable
from ..errors import SetupError

NAME = "pyproject.toml"


@dataclass(frozen=True)
class Pyproject:
    """A file that is missing or cannot be read has no content."""

    path: Path
    text: str = ""
    content: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it cannot be read

    @classmethod
    def parse(cls, path: Path, text: str) -> "Pyproject":
        try:
            return cls(path, text, tomllib.loads(text))
        except (ValueError, RecursionError) as error:
            return cls(path, text, fault=f"it is not valid TOML ({printable(str(error))[:200]})")

    def get(self, keys: str) -> Any:
        """The value of a dotted key such as `tool.uv.workspace`, or None."""
        value: Any = self.content
        for key in keys.split("."):
            if not isinstance(value, dict):
                return None
            value = value.get(key)
        return value

    def has(self, keys: str) -> bool:
        return self.get(keys) is not None

    def table(self, keys: str) -> dict[str, Any]:
        """Empty if the value is not a table."""
        value = self.get(keys)
        return value if isinstance(value, dict) else {}

    def strings(self, keys: str) -> list[str]:
        """The strings of a list. Any other value has none."""
        value = self.get(keys)
        if not isinstance(value, list):
            return []
        return [item for item in value if isinstance(item, str)]


def read_pyproject(path: Path) -> Pyproject:
    if not reads.is_file(path):
        return Pyproject(path)
    try:
        return Pyproject.parse(path, read_text(path, megabytes=16))
    except OSError as error:
        return Pyproject(path, fault=error.strerror)
    except SetupError as error:
        return Pyproject(path, fault=error.message.rstrip("."))


def nearest_pyproject(folders: Iterable[Path]) -> Path | None:
    for folder in folders:
        if reads.is_file(folder / NAME):
            return folder / NAME
    return None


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
