"""Reads and writes a stored document, however someone else has left its file."""

import json
import os
from dataclasses import dataclass
from itertools import count, filterfalse
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from .._plumbing.files import MEGABYTE, copy_atomically, move, read_text, write_atomically
from ..errors import SetupError, file_errors
from .base import SCHEMA, plain
from .stored import Stored

S = TypeVar("S", bound=Stored)

_DEEPEST = 50


@dataclass(frozen=True)
class StoredFile(Generic[S]):
    """A missing or unreadable file is empty."""

    path: Path
    document: S  # without the fields that are not valid
    content: dict[str, Any]  # as it was found
    unreadable: str | None = None  # why
    megabytes: int = 1
    durable: bool = True
    flaw: str | None = None  # words for what the file has, and a write would lose

    def write(self, changes: S) -> list[str]:
        """Store the fields that `changes` was given, and every other key as it was. Returns warnings."""
        warnings = []
        with file_errors(self.path):
            if self.unreadable:
                aside = self._unused_name()
                move(self.path, aside)
                warnings.append(f"{self.path} was unreadable ({self.unreadable}), and is kept as {aside.name}.")
            elif self.flaw:
                aside = self._unused_name()
                copy_atomically(os.path.realpath(self.path), aside)
                warnings.append(f"{self.path} had {self.flaw}. The original is kept as {aside.name}.")
        content = {"schema": SCHEMA, **self.content, **plain(changes.model_dump(exclude_unset=True))}
        data = json.dumps(content, indent=2).encode() + b"\n"
        if len(data) > self.megabytes * MEGABYTE // 2:
            data = json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")
        if len(data) > self.megabytes * MEGABYTE:
            message = f"{self.path} would grow beyond {self.megabytes} MB, and could not be read again."
            raise SetupError("file_too_large", message, "Take out what other programs no longer need, or move it away.")
        write_atomically(self.path, data, durable=self.durable)
        return warnings

    def _unused_name(self) -> Path:
        names = (self.path.with_name(f"{self.path.name}.unreadable-{number}") for number in count(1))
        return next(filterfalse(Path.exists, names))


def read(path: Path, kind: type[S], megabytes: int = 1) -> StoredFile[S]:
    def empty(unreadable: str | None) -> StoredFile[S]:
        return StoredFile(path, kind(), {}, unreadable, megabytes)

    with file_errors(path):
        try:
            text = read_text(path, megabytes)
            content = json.loads(text)
        except (FileNotFoundError, NotADirectoryError):
            return empty(None)
        except json.JSONDecodeError as error:
            return empty(f"invalid JSON at line {error.lineno}, column {error.colno}")
        except (ValueError, RecursionError):
            content = None
    schema = _schema_of(content)
    if schema is None or _is_deeper(content, _DEEPEST):
        return empty("not a JSON object with a numeric schema")
    if schema > SCHEMA:
        message = f"{path} was written by a newer imprint-setup (schema {schema}; this one reads {SCHEMA})."
        raise SetupError("schema_too_new", message, "Upgrade imprint-setup. The file was left as it is.")
    flaw = "letters that are not Unicode" if "\ufffd" in text else None
    return StoredFile(path, _valid_part(content, kind), content, None, megabytes, flaw=flaw)


def _schema_of(content: object) -> float | None:
    if not isinstance(content, dict):
        return None
    schema = content.get("schema", SCHEMA)
    if isinstance(schema, str) and schema.isdecimal() and len(schema) < 9:
        return int(schema)
    return schema if isinstance(schema, int | float) else None


def _is_deeper(value: object, depth: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and (depth == 0 or any(_is_deeper(item, depth - 1) for item in value))


def _valid_part(content: dict[str, Any], kind: type[S]) -> S:
    known = {name: value for name, value in content.items() if name in kind.model_fields and name != "schema_version"}
    try:
        return kind.model_validate(known)
    except ValidationError as error:
        for problem in error.errors():
            known.pop(str(problem["loc"][0]), None)
        return kind.model_validate(known)
