"""What a lock is made from: requirements files with all that they include, and an application's dependencies."""

import copy
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.pylock import is_valid_pylock_path
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from .._plumbing.files import read_text
from ..errors import file_errors
from ..host import advisories
from ..host.hardware import cuda_of_runtime
from ..lockfile import (
    BUILD_OF_LOCK,
    GRAPH_LOCK,
    PROJECT_ITSELF,
    REQUIRED_LOCKS,
    LineError,
    Lock,
    Pin,
    digest,
    logical_lines,
    notes_in,
    read_options,
    refuse_other_formats,
)
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, canonical, nvidia_library
from ..wheels.credentials import without_credentials
from ..wheels.source import as_url
from .entries import Entry, Line, Scope, as_build, cuda_of_package, invalid, loosened, pinned
from .export import Export
from .targets import Target, describe, narrowed, targets_of
from .toml_files import TomlFile, ranges_for_the_runtime, read_pylock, read_pyproject, runtime_in_extras, scopes_of

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[=\s]*(.+)")
_INDEX_OPTION = re.compile(r"(-i|--index-url|--extra-index-url|--trusted-host)[=\s]+[\"']?([^\s\"']+)[\"']?")
_LOGIN_FROM_VARIABLES = re.compile(r"://(\$\{\w+\}|[\w.-]+:\$\{\w+\}|\$\{\w+\}:\$\{\w+\})@")


class Requirements:
    """The file at `path` names the runtime. With an `application`, that file is ours, and gives way to the other."""

    def __init__(self, build: str, path: Path, application: Path | None = None, export: Export | None = None) -> None:
        self.name = str(application or path)
        self.application, self.export = application, export
        self.entries: list[Entry] = []  # as they are written
        self.scopes: list[Scope] = []
        self.options: list[tuple[str, str]] = []
        self.index_lines: list[str] = []  # for the lock to repeat
        self.accepted: list[str] = []
        self._build = build
        self._read(path, constraints=False, parents=())
        if application:
            self.entries = [replace(entry, is_ours=True) for entry in self.entries]
            self._read_application(application)

    @property
    def roots(self) -> list[tuple[str, Requirement]]:
        """Each requirement that brings a package in, with the name of its file."""
        roots = []
        for entry in self.entries:
            if not entry.is_constraint:
                roots.append((entry.line.path.name, as_build(entry.requirement, self._build)))
        return roots

    def free_the_runtime(self) -> None:
        """Puts the project's range for the runtime in the place of the release that its tool has locked."""
        if self.export:
            self.entries = [entry for entry in self.entries if not (entry.is_kept and entry.name in RUNTIMES)]
            file = TomlFile(self.export.project.path, self.export.project.text)
            self.entries += ranges_for_the_runtime(file) or runtime_in_extras(file)

    def on(self, target: Target) -> list[Entry]:
        """The entries that hold on a target, without their markers.

        One on the other build counts for this build, unless the application has one on this build too.
        """
        holding = [entry for entry in self.entries if entry.holds_on(target)]
        has_own = any(entry.name == self._build and _is_a_users_range(entry) for entry in holding)
        entries = []
        for entry in holding:
            if has_own and self.application and entry.name in RUNTIMES and entry.name != self._build:
                continue
            requirement = copy.copy(as_build(entry.requirement, self._build))
            requirement.marker = None
            entries.append(replace(entry, requirement=requirement))
        return loosened(entries)

    def excludes(self, target: Target) -> bool:
        """Whether the first file that requires the runtime does so only for other platforms."""
        entries = [entry for entry in self.entries if entry.name in RUNTIMES and not entry.is_constraint]
        if not entries:
            return False
        first_file = entries[0].line.path
        return not any(entry.holds_on(target) for entry in entries if entry.line.path == first_file)

    def digest(self) -> str:
        """A hash of what is required. Comments, order and spelling don't change it."""
        lines = {*self.index_lines, *self.accepted}
        limits: dict[str, SpecifierSet] = {}
        for entry in self.entries:
            requirement = as_build(entry.requirement, self._build)
            name = canonical(requirement.name)
            if entry.is_constraint:
                limits[name] = requirement.specifier & limits.get(name, "")
            elif not entry.is_outside_dependencies:
                lines.add(f"{name} {sorted(requirement.extras)} {requirement.specifier} {requirement.marker}")
        for name, limit in limits.items():
            lines.add(f"limit {name} {limit}")
        lines.update(f"{entry.name} {sorted(entry.hashes)}" for entry in self.entries if entry.is_kept)
        return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()

    def _read_application(self, application: Path) -> None:
        roots_before = len(self.roots)
        if self.export:
            self._read_export(self.export)
        elif application.suffix.lower() == ".toml":
            self._read_toml(application)
        else:
            self._read(application, constraints=False, parents=())
        if len(self.roots) == roots_before and not self.export:  # as an export that failed leaves it
            raise invalid(f"{application} names no package.", "List your dependencies in it.")

    def _read_export(self, export: Export) -> None:
        self.entries += export.entries
        if export.project.text:
            self.scopes += scopes_of(TomlFile(export.project.path, self._text(export.project.path)))
        if not any(entry.name in RUNTIMES for entry in export.entries):
            self.free_the_runtime()
        for line in export.options:
            self._read_options(line)

    def _read_options(self, line: Line) -> None:
        try:
            self.options += read_options(line.text, line.path.parent)
        except LineError:
            raise line.cannot_be_locked() from None
        self.index_lines += _without_secrets(line.text)

    def _read_toml(self, path: Path) -> None:
        file = TomlFile(path, self._text(path))
        if is_valid_pylock_path(path) or "lock-version" in file.data:
            declared = read_pylock(file)
        else:
            declared = read_pyproject(file)
        self.entries += declared.entries
        self.scopes += declared.scopes
        for included in declared.includes:
            self._read(included, constraints=False, parents=())

    def _read(self, path: Path, *, constraints: bool, parents: tuple[Path, ...]) -> None:
        content = self._text(path)
        if path.resolve() in parents:
            raise invalid(f"{path} includes itself.", "Remove that line.")
        refuse_other_formats(path, content)
        for number, text in logical_lines(content):
            line = Line(path, number, text)
            include = _INCLUDE.fullmatch(text)
            try:
                if include:
                    option, location = include.groups()
                    included = _included_file(location, line)
                    is_constraint = constraints or option in ("-c", "--constraint")
                    self._read(included, constraints=is_constraint, parents=(*parents, path.resolve()))
                elif PROJECT_ITSELF.fullmatch(text) and path == self.application:  # as `uv export` writes it
                    continue
                elif text.startswith("-"):
                    self._read_options(line)
                else:
                    self.entries.append(replace(pinned(line), is_constraint=constraints))
            except LineError:
                raise line.cannot_be_locked() from None

    def _text(self, path: Path) -> str:
        """Reads a file, and takes note of the defects that it accepts."""
        if not path.is_file():
            fix = "Give --from your requirements.txt or pyproject.toml, or run `lock` beside a requirements/ folder."
            raise invalid(f"There is no {path}.", fix)
        with file_errors(path):
            text = read_text(path, megabytes=16)
        for name in _accepted_in(text):
            if name not in advisories.names():
                message = f"{path} accepts `{name[:40]}`, which is no known defect."
                raise invalid(message, "`audit` gives each one's name.")
            self.accepted.append(name)
        return text


def _is_a_users_range(entry: Entry) -> bool:
    return bool(entry.requirement.specifier) and not entry.is_ours


def _included_file(location: str, line: Line) -> Path:
    """The file that `-r` or `-c` names. An address cannot be included."""
    path = line.path.parent / location.strip("\"'")
    if os.path.isfile(path):
        return path
    if re.search("[:@]", location):
        raise LineError
    raise invalid(f"{line.place}: there is no {path} to include.", "Correct that line.")


def _accepted_in(text: str) -> list[str]:
    """The names in a file's `# accept:` comments."""
    names = []
    for kind, words in notes_in(text):
        if kind == "accept":
            names += words.replace(",", " ").split()
    return names


def _without_secrets(line: str) -> list[str]:
    """The line for the lock to repeat, if this is an index option.

    A lock gets committed and shipped, so the query is left out, and so is a login that is not in ${VARIABLES}.
    """
    match = _INDEX_OPTION.fullmatch(line)
    if not match:
        return []
    option, address = match.groups()
    if option == "-i":
        option = "--index-url"
    if not _LOGIN_FROM_VARIABLES.search(address):  # one that is malformed may have a slash in its password
        address = without_credentials(address) if as_url(address, True) else re.sub(r"(?<=://).*@", "", address)
    return [f"{option} {address.partition('?')[0]}"]


@dataclass(frozen=True)
class Recipe:
    name: str
    wanted: Requirements
    targets: list[Target]
    narrowing: list[str]  # the platforms and Pythons that were named
    out_of_scope: Sequence[Target] = ()  # what the application itself rules out, as with `requires-python`

    def stamp(self, pins: Sequence[Pin]) -> str:
        """A digest that ties a lock's pins to what they were made from."""
        parts = [self.wanted.digest(), *sorted(self.narrowing), digest(pins, {})]
        parts += sorted(str(entry.requirement) for entry in self.wanted.entries if _is_not_in_the_digest(entry))
        parts += map(str, self.out_of_scope)
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]

    def matches(self, lock: Lock) -> bool:
        return lock.noted("inputs") == [self.stamp(lock.pins)]


def _is_not_in_the_digest(entry: Entry) -> bool:
    return entry.is_outside_dependencies or (entry.is_constraint and entry.requirement.marker is not None)


def recipes_in(
    folder: Path, application: Path | None, narrowing: list[str], export: Export | None = None
) -> list[Recipe]:
    """One for each requirements file in the folder, the CPU's first."""
    recipes = []
    for name, build in BUILD_OF_LOCK.items():
        path = folder / f"{name}.txt"
        if name not in REQUIRED_LOCKS and not path.is_file():
            continue
        if name == GRAPH_LOCK and application:  # its packages never meet the application's
            continue
        wanted = Requirements(build, path, application, export)
        if export and build == GPU_RUNTIME and (name not in REQUIRED_LOCKS or _has_another_cuda(export)):
            wanted.free_the_runtime()
        # A marker on the runtime limits the whole lock, as it must for CUDA 12, which has no build for aarch64.
        candidates = [target for target in narrowed(build, narrowing) if not wanted.excludes(target)]
        targets = _in_scope(wanted, candidates, must_have_any=name == "cpu")
        if targets:
            out_of_scope = [target for target in candidates if target not in targets]
            recipes.append(Recipe(name, wanted, targets, narrowing, out_of_scope))
        elif name in REQUIRED_LOCKS:
            recipes.append(without_application(name, folder))
    return recipes


def _has_another_cuda(export: Export) -> bool:
    """Whether a package such as PyTorch brings in another CUDA than the GPU build of the locked CPU build has."""
    versions = {entry.name: str(entry.version) for entry in export.entries if not entry.is_constraint}
    theirs = {cuda_of_package(name, version) for name, version in versions.items() if nvidia_library(name) == "cudnn"}
    if GPU_RUNTIME in versions or CPU_RUNTIME not in versions:
        return False
    return bool(theirs - {cuda_of_runtime(versions[CPU_RUNTIME])})


def without_application(name: str, folder: Path) -> Recipe:
    """For a lock that every folder must have, and that no target can use, as in an application only for Macs."""
    build = BUILD_OF_LOCK[name]
    return Recipe(name, Requirements(build, folder / f"{name}.txt"), targets_of(build), [])


def _in_scope(wanted: Requirements, candidates: list[Target], *, must_have_any: bool) -> list[Target]:
    targets = candidates
    for scope in wanted.scopes:
        allowed = [target for target in targets if target.machine in scope.machines]
        if must_have_any and targets and not allowed:
            raise invalid(
                f"{scope.line} allows none of the targets: {describe(targets)}.",
                "Widen it, or choose others with --python-version and --platform. `all` stands for every one.",
            )
        targets = allowed
    return targets
