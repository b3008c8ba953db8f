"""What the library says: progress while it works, reasons and findings when it is done."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from .errors import SetupError

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Event:
    """A `step` or a `detail` in words, or a `download` with its bytes so far and in all (None if unknown)."""

    kind: Literal["step", "detail", "download"]
    message: str
    done: int = 0
    total: int | None = None


Progress = Callable[[Event], None]


def silent(event: Event) -> None:
    """The progress callback of a caller who gave none."""


@dataclass(frozen=True)
class Reason:
    """Why something is as it is: a code to look up, a sentence, and what to do next."""

    code: str
    message: str
    fix: str | None = None

    @classmethod
    def of(cls, error: SetupError) -> "Reason":
        return cls(error.code, error.message, error.fix)

    def as_error(self) -> SetupError:
        return SetupError(self.code, self.message, self.fix or "")

    def as_finding(self, severity: Severity) -> "Finding":
        return Finding(self.code, severity, self.message, self.fix or "")


@dataclass(frozen=True)
class Finding:
    """A fault or a note, and what to do about it."""

    code: str
    severity: Severity
    message: str
    fix: str


_VERBS = {"repair": "Repaired", "keep": "Kept", "replace": "Replaced", "remove": "Removed"}


@dataclass(frozen=True)
class Note:
    """A warning of a run. With a `verb`, it is of something that the run does, and `text` follows that word."""

    text: str
    verb: Literal["repair", "keep", "replace", "remove"] | None = None

    def sentence(self, *, dry_run: bool) -> str:
        if self.verb is None:
            return self.text
        if dry_run:
            return f"Would {self.verb} {self.text}"
        return f"{_VERBS[self.verb]} {self.text}"


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Within one severity the order stays, so a root cause that was found first stays first."""
    return sorted(findings, key=lambda finding: ("error", "warning", "info").index(finding.severity))


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
