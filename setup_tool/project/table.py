"""The settings of a project's `[tool.imprint-setup]`, which hold for everyone who clones it."""

import difflib
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._plumbing.redaction import printable
from ..errors import SetupError
from ..options import PARSERS, SHIPPED
from .search import Project

TABLE = "tool.imprint-setup"
KEYS = ("profile", "placement", "fallback", "without", "locks", "data-dir", "tune", "tune-command")

_WORDS = ("profile", "placement", "tune")
_LISTS = ("fallback", "without")


@dataclass(frozen=True)
class Table:
    path: Path | None = None  # None if the project has none
    values: Mapping[str, Any] = field(default_factory=dict)  # by the names that `Options` has; folders are absolute
    warnings: tuple[str, ...] = ()


def read_table(project: Project) -> Table:
    """A workspace has one environment, and so one table: its root's, or else that of the first member with one."""
    warnings: list[str] = []
    with_table = []
    for file in project.files:
        # A broken file that does not mention us is the business of its own tools.
        if file.fault and re.search(r"tool\W+imprint-setup|^\s*imprint-setup\s*[=.]", file.text, re.MULTILINE):
            message = f"Cannot read {file.path}: {file.fault}."
            raise SetupError("project_invalid", message, f"Correct it: its [{TABLE}] decides what is installed.")
        for name in file.table("tool").keys() - {"imprint-setup"}:
            if difflib.get_close_matches(name.lower(), ["imprint-setup"], cutoff=0.85):
                warnings.append(f"{file.path}: [tool.{printable(name)}] is ignored. The table's name is [{TABLE}].")
        if file.has(TABLE):
            with_table.append(file)
    if not with_table:
        return Table(warnings=tuple(warnings))

    file, *others = with_table
    for other in others:
        warnings.append(f"[{TABLE}] in {other.path} is ignored: the workspace has one in {file.path}.")
    if not isinstance(file.get(TABLE), dict):
        raise SetupError("project_invalid", f"{file.path}: {TABLE} is not a table.", f"Write it as [{TABLE}].")
    values = {}
    for key, value in file.get(TABLE).items():
        if key not in KEYS:
            warnings.append(f"{file.path}: `{printable(key)[:60]}` is ignored. [{TABLE}] has {', '.join(KEYS)}.")
            continue
        try:
            values[key.replace("-", "_")] = _parsed(file.path, key, value)
        except SetupError as error:
            raise bad_value(file.path, key, error.message, error.fix) from None
    return Table(file.path, values, tuple(warnings))


def bad_value(path: object, key: str, message: str, fix: str) -> SetupError:
    return SetupError("project_invalid", f"{path}: `{key}` in [{TABLE}]: {printable(message)[:300]}", fix)


def _parsed(path: Path, key: str, value: object) -> object:
    if key in _WORDS:
        return PARSERS[key](value)
    if key == "tune-command":
        return _command(value)
    if key not in _LISTS:
        return _folder(path, key, value)
    if isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return list(PARSERS[key](value))
    raise SetupError("usage", f"{value!r} is not a list of names.", f"Write the words of --{key} in quotes, or [].")


def _command(value: object) -> list[str]:
    """A string is split as a shell would, but no shell runs it."""
    if isinstance(value, str):
        with suppress(ValueError):  # a quote is not closed
            value = shlex.split(value)
    if value and isinstance(value, list) and all(isinstance(word, str) and "\0" not in word for word in value):
        return value
    raise SetupError("usage", f"{value!r} is not a command.", 'Write it as "python app.py", or as a list of its words.')


def _folder(path: Path, key: str, value: object) -> str:
    """A relative one starts at the file. Its author may have been on Windows."""
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        fix = f'Write it with forward slashes, such as {key} = "deploy/gpu".'
        raise SetupError("usage", f"{value!r} is not the name of a folder.", fix)
    if key == "locks" and value == SHIPPED:
        return SHIPPED
    folder = os.path.normpath(path.parent / os.path.expanduser(value.strip().replace("\\", "/")))
    if os.path.isfile(folder):
        raise SetupError("usage", f"{folder} is a file.", "Name a folder.")
    return folder
