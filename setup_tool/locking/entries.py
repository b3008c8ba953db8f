"""A requirement together with the line that states it, so that a message can name that line."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from .._plumbing.redaction import safe_line
from ..errors import SetupError
from ..host.hardware import cuda_of_runtime, markers_of, runtimes_for_cuda, tables
from ..packages import GPU_RUNTIME, RUNTIMES, canonical, cuda_suffix, nvidia_library
from ..providers import PLUGIN_DISTRIBUTIONS
from ..versions import major
from .targets import Target

_VERSIONED_AS_CUDA = ("cuda-runtime", "cuda-nvrtc", "cublas", "nvjitlink")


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


def as_build(requirement: Requirement, build: str) -> Requirement:
    """Turns a requirement on the other build into one on this build, since either serves."""
    name = canonical(requirement.name)
    if name not in RUNTIMES or name == build:
        return requirement
    renamed = copy.copy(requirement)
    renamed.name = build
    renamed.extras = set()
    return renamed


def loosened(entries: Sequence[Entry]) -> list[Entry]:
    """The entries, with ours loosened so that the application decides the versions of the runtime and its libraries.

    A plugin's lock keeps its ranges: the plugin does not load into an older runtime.
    """
    if any(entry.is_ours and entry.name in PLUGIN_DISTRIBUTIONS for entry in entries):
        return list(entries)
    result = []
    for entry in entries:
        if entry.is_ours and entry.name in RUNTIMES:
            result.append(replace(entry, requirement=_any_runtime_like(entry.requirement)))
        elif entry.is_ours and nvidia_library(entry.name):  # the chosen runtime brings in those for its own CUDA
            caps = [str(clause) for clause in entry.requirement.specifier if clause.operator.startswith("<")]
            if caps:
                result.append(replace(entry, requirement=Requirement(entry.name + ",".join(caps)), is_constraint=True))
        else:
            result.append(entry)
    return result


def _any_runtime_like(ours: Requirement) -> Requirement:
    """Where we pin one release, any that is built for the same CUDA; otherwise any at all."""
    loose = copy.copy(ours)
    loose.specifier = SpecifierSet()
    for clause in ours.specifier:
        cuda = cuda_of_runtime(clause.version)
        if clause.operator == "==" and ours.name == GPU_RUNTIME and cuda:
            loose.specifier = SpecifierSet(runtimes_for_cuda(cuda))
    return loose


def with_cuda_libraries(declared: Sequence[str], version: str) -> list[str]:
    """The Requires-Dist lines of a release of the GPU build, completed with all that its CUDA provider loads."""
    cuda = tables().cuda.get(cuda_of_runtime(version) or 0)
    if cuda is None:
        return list(declared)
    if any(SpecifierSet(releases).contains(version, prereleases=True) for releases in tables().without_cuda_extra):
        kept = [line for line in declared if not line.startswith("nvidia-")]
        return [*kept, *cuda.cuda_extra, *cuda.libraries]
    return [*declared, *cuda.libraries]


def cuda_of_package(name: str, version: str) -> int | None:
    """The CUDA major that one of NVIDIA's packages is for, where its name or its version tells."""
    by_version = None
    if nvidia_library(name) in _VERSIONED_AS_CUDA:
        by_version = major(version)
    return cuda_suffix(name) or by_version
