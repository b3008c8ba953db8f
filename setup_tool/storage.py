"""Reads small files however people saved them, and writes them atomically."""

import codecs
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from .errors import SetupError, file_errors

SCHEMA = 1
MEGABYTE = 1 << 20


def decode(data: bytes) -> str:
    """Text from UTF-8, PowerShell's UTF-16 or a legacy code page, with plain line ends."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        text = data.decode("utf-32", "replace")
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", "replace")
    else:
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    # Joined files have a byte order mark in the middle; DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")


def read_text(path: Path, megabytes: int) -> str:
    with path.open("rb") as file:
        data = file.read(megabytes * MEGABYTE + 1)
    if len(data) > megabytes * MEGABYTE:
        raise SetupError(
            "file_too_large",
            f"{path} is over {megabytes} MB, far more than such a file ever holds.",
            "Check that it is the right file; if it is damaged, move it away and run again.",
        )
    return decode(data)


def write_atomically(path: Path, text: str) -> None:
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{path.name}.tmp")
    with file_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode)
            rename(draft, path)
        finally:
            with suppress(OSError):
                draft.unlink()


def rename(source: str | Path, destination: str | Path) -> None:
    # Windows' virus scanners and indexers hold a new file open for a moment.
    for pause in (0.05, 0.2, 0.5, 1, 2) if os.name == "nt" else ():
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(pause)
    return os.replace(source, destination)


def writable(folder: Path) -> bool:
    """Whether `folder` can be written, or made. Writes nothing."""
    nearest = nearest_existing(folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def nearest_existing(path: Path) -> Path:
    return next((place for place in (path, *path.parents) if os.path.exists(place)), path)


class JsonFile(msgspec.Struct, frozen=True):
    """A JSON object on disk that other programs may write too. A missing or unreadable file is empty."""

    path: Path
    content: dict[str, Any]
    unreadable: str | None = None  # why

    @classmethod
    def read(cls, path: Path) -> "JsonFile":
        with file_errors(path):
            try:
                content = json.loads(read_text(path, megabytes=1))
            except (FileNotFoundError, NotADirectoryError):
                return cls(path, {})
            except json.JSONDecodeError as error:
                return cls(path, {}, f"invalid JSON at line {error.lineno}, column {error.colno}")
            except (ValueError, RecursionError):
                content = None
        schema = content.get("schema", SCHEMA) if isinstance(content, dict) else None
        if isinstance(schema, str) and schema.isdecimal() and len(schema) < 9:
            schema = int(schema)
        if not isinstance(schema, int | float):
            return cls(path, {}, "not a JSON object with a numeric schema")
        if schema > SCHEMA:
            raise SetupError(
                "schema_too_new",
                f"{path} was written by a newer imprint-setup (schema {schema}; this one reads {SCHEMA}).",
                "Upgrade imprint-setup. The file was left as it is.",
            )
        return cls(path, content)

    def set_aside(self) -> Path:
        """Keep an unreadable file under a name of its own."""
        number = 1
        while (aside := self.path.with_name(f"{self.path.name}.unreadable-{number}")).exists():
            number += 1
        rename(self.path, aside)
        return aside

    def write(self, changes: dict[str, Any]) -> None:
        """Store `changes`, and every key that we don't know as it was."""
        content = {"schema": SCHEMA, **self.content, **changes}
        write_atomically(self.path, json.dumps(content, indent=2) + "\n")
