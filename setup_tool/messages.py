"""What the library says: progress while it works, reasons and findings when it is done."""

import time
from collections.abc import Callable, Iterable
from typing import Any, Literal

import msgspec

Severity = Literal["error", "warning", "info"]


class Event(msgspec.Struct, frozen=True):
    """A `step` or a `detail` in words, or a `download` with its bytes so far and in all (None if unknown)."""

    kind: Literal["step", "detail", "download"]
    message: str
    done: int = 0
    total: int | None = None


Progress = Callable[[Event], None]


def silent(event: Event) -> None:
    """The progress callback of a caller who gave none."""


class Reason(msgspec.Struct, frozen=True):
    code: str
    message: str
    fix: str | None = None


class Finding(msgspec.Struct, frozen=True):
    code: str
    severity: Severity
    message: str
    fix: str


class Document(msgspec.Struct, frozen=True):
    """A command's result."""

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        return {"schema": 1, **msgspec.json.decode(msgspec.json.encode(self))}


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Within one severity the order stays, so a root cause that was found first stays first."""
    return sorted(findings, key=lambda finding: ("error", "warning", "info").index(finding.severity))


def amount(size: float) -> str:
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 0)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} bytes"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
