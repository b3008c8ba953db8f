"""A requirement together with the line that states it, so that a message can name that line."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from .._plumbing.redaction import safe_line
from ..errors import SetupError
from ..host.hardware import markers_of, tables
from ..packages import canonical
from .targets import Target


@dataclass(frozen=True)
class Line:
    path: Path
    number: int | None  # None where the text could not be found again in a TOML file
    text: str

    def __str__(self) -> str:
        return f"`{safe_line(self.text)}` ({self.place})"

    @property
    def place(self) -> str:
        if self.number is None:
            return str(self.path)
        return f"{self.path}, line {self.number}"

    def cannot_be_locked(self) -> SetupError:
        shown = f"`{safe_line(self.text)}`"
        if shown == "`...`":  # all of it is hidden, since it may hold a password
            shown = "an address"
        return invalid(
            f"{self.place}: {shown} cannot be locked.",
            "Name a package from an index, as in `numpy>=2`. For a repository, an address or a folder, build a wheel "
            "with `pip wheel --no-deps` and add --wheelhouse; or leave it out, and install it beside the lock.",
        )


@dataclass(frozen=True)
class Entry:
    requirement: Requirement
    line: Line
    is_constraint: bool = False  # it limits a package, and does not bring it in
    is_ours: bool = False  # from the files that imprint-setup adds to an application's
    is_outside_dependencies: bool = False  # a project's range for the runtime in an extra, or in another list
    hashes: frozenset[str] = frozenset()  # of the release's files, where the line lists them
    is_kept: bool = False  # the project's own tool has locked this release

    def __str__(self) -> str:
        if self.is_ours:
            return f"`{self.name}{self.requirement.specifier}` (imprint-setup's own {self.line.path.name})"
        return str(self.line)

    @property
    def name(self) -> str:
        return canonical(self.requirement.name)

    @property
    def version(self) -> Version | None:
        """The one release that it pins, if it does."""
        for clause in self.requirement.specifier:
            with suppress(InvalidVersion):  # such as 1.*
                if clause.operator in ("==", "==="):
                    return Version(clause.version)
        return None

    @property
    def has_a_source(self) -> bool:
        """Whether its hashes, or the project's tool, say where its wheels come from."""
        return self.is_kept or bool(self.hashes and self.version)

    def holds_on(self, target: Target) -> bool:
        marker = self.requirement.marker
        return marker is None or marker.evaluate(target.markers)


@dataclass(frozen=True)
class Scope:
    """The machines that a line such as `requires-python` allows, as pairs of a platform and a Python."""

    line: Line
    machines: frozenset[tuple[str, str]]


@dataclass
class Declared:
    """What a TOML file says that an application needs."""

    entries: list[Entry] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=list)
    includes: list[Path] = field(default_factory=list)  # files in pip's format


def every_machine() -> list[tuple[str, str]]:
    machines = []
    for platform in tables().platforms:
        for python in tables().pythons:
            machines.append((platform, python))
    return machines


def parse(text: str, line: Line) -> Requirement:
    """The requirement in `text`, if an index can serve it and its marker can be evaluated."""
    try:
        requirement = Requirement(text)
        if requirement.marker:
            requirement.marker.evaluate(markers_of(*every_machine()[0]))
    except (ValueError, KeyError):
        raise line.cannot_be_locked() from None
    if requirement.url:
        raise line.cannot_be_locked()
    return requirement


def pinned(line: Line, *, is_kept: bool = False) -> Entry:
    """A line of a requirements file, with its hashes."""
    text, *options = re.split(r"\s--hash", line.text)
    hashes = frozenset(re.findall(r"sha256:([0-9a-f]{64})", " ".join(options).lower()))
    if options and not hashes and not is_kept:
        raise invalid(f"{line} has no sha256 hash, by which to know its index.", "Make the file again with those.")
    return Entry(parse(text, line), line, hashes=hashes, is_kept=is_kept)


def invalid(message: str, fix: str) -> SetupError:
    return SetupError("requirements_invalid", message, fix)
