"""The indexes that uv is configured with, for users who have told uv about their mirror and not pip."""

import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .._plumbing.files import read_text


def uv_indexes() -> tuple[str | None, list[str]]:
    """The default index if one is set, and the others."""
    defaults = _from_variables("UV_DEFAULT_INDEX", "UV_INDEX_URL")
    extras = _from_variables("UV_INDEX", "UV_EXTRA_INDEX_URL")
    for table in _tables():
        for index in _list(table.get("index")):
            if isinstance(index, dict) and isinstance(index.get("url"), str):
                group = defaults if index.get("default") else extras
                group.append(_with_credentials(index["url"], str(index.get("name", ""))))
        defaults += [url for url in [table.get("index-url")] if isinstance(url, str)]
        extras += [url for url in _list(table.get("extra-index-url")) if isinstance(url, str)]
    return (defaults[0] if defaults else None), extras


def _from_variables(*names: str) -> list[str]:
    indexes = []
    for word in " ".join(os.environ.get(name, "") for name in names).split():
        named = re.fullmatch(r"([\w-]+)=(.+)", word)
        indexes.append(_with_credentials(named[2], named[1]) if named else word)
    return indexes


def _with_credentials(url: str, name: str) -> str:
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
    user, password = (quote(os.environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return url.replace("://", f"://{user}:{password}@", 1) if user or password else url


def _tables() -> list[dict[str, Any]]:
    """Strongest first."""
    if os.environ.get("UV_NO_CONFIG", "0").lower() not in ("", "0", "false"):
        return []
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [_read(Path(named))]
    else:
        user = os.environ.get("APPDATA" if os.name == "nt" else "XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        system = os.environ.get("PROGRAMDATA", "/etc")
        files = [_of_the_project(), _read(Path(user, "uv", "uv.toml")), _read(Path(system, "uv", "uv.toml"))]
    return [table for file in files for table in (_table(file, "pip"), file)]


def _of_the_project() -> dict[str, Any]:
    for folder in (Path.cwd(), *Path.cwd().parents):
        table = _read(folder / "uv.toml") or _table(_table(_read(folder / "pyproject.toml"), "tool"), "uv")
        if table:
            return table
    return {}


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return tomllib.loads(read_text(path, megabytes=16))
    return {}


def _table(parent: dict[str, Any], name: str) -> dict[str, Any]:
    table = parent.get(name)
    return table if isinstance(table, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
