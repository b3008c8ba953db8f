"""A requirement together with the line that states it, so that a message can name that line."""

import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from .._plumbing.redaction import safe_line
from ..errors import SetupError
from ..packages import CPU_RUNTIME, RUNTIMES, canonical, cuda_suffix, nvidia_library
from ..versions import major
from .targets import Target, targets_of


@dataclass(frozen=True)
class Line:
    path: Path
    number: int | None  # None in a tool's export, and where the text could not be found again in a TOML file
    text: str

    def __str__(self) -> str:
        return f"`{safe_line(self.text)}` ({self.place})"

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}" if self.number else str(self.path)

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
    is_outside_dependencies: bool = False  # a project's range in an extra, or in another list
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

    def holds_on(self, target: Target) -> bool:
        marker = self.requirement.marker
        return marker is None or marker.evaluate(target.markers)


def entry_on(line: Line, *, is_kept: bool = False) -> Entry:
    """The line's requirement and hashes, if an index can serve it and its marker can be evaluated."""
    text, *options = re.split(r"\s--hash", line.text)
    hashes = frozenset(re.findall(r"sha256:([0-9a-f]{64})", " ".join(options).lower()))
    if options and not hashes and not is_kept:
        raise invalid(f"{line} has no sha256 hash, by which to know its index.", "Make the file again with those.")
    try:
        entry = Entry(Requirement(text), line, hashes=hashes, is_kept=is_kept)
        entry.holds_on(targets_of(CPU_RUNTIME)[0])  # to see that it can be evaluated
    except (ValueError, KeyError):
        raise line.cannot_be_locked() from None
    if entry.requirement.url:
        raise line.cannot_be_locked()
    return entry


def names_of(entries: Iterable[Entry]) -> set[str]:
    return {entry.name for entry in entries}


def invalid(message: str, fix: str) -> SetupError:
    return SetupError("requirements_invalid", message, fix)


def for_build(requirement: Requirement, build: str) -> Requirement:
    """A copy with its canonical name and no marker. One on the other build is on this one, since either serves."""
    plain = copy.copy(requirement)
    plain.name, plain.marker = canonical(requirement.name), None
    if plain.name in RUNTIMES and plain.name != build:
        plain.name, plain.extras = build, set()
    return plain


def cuda_of_package(name: str, version: str) -> int | None:
    """The CUDA major that one of NVIDIA's packages is for, where its name or its version tells."""
    if nvidia_library(name) in ("cuda-runtime", "cuda-nvrtc", "cublas", "nvjitlink"):
        return cuda_suffix(name) or major(version)
    return cuda_suffix(name)
