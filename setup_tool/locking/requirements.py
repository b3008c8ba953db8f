"""What a lock is made from: requirements files with all that they include, and an application's dependencies."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.pylock import is_valid_pylock_path
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from .. import lockfile
from .._plumbing.files import read_text
from ..errors import file_errors
from ..host import advisories
from ..host.hardware import cuda_of_runtime, runtimes_for_cuda
from ..lockfile import BUILD_OF_LOCK, GRAPH_LOCK, REQUIRED_LOCKS, Pin
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, cuda_suffix, nvidia_library
from ..project.pyproject import Pyproject
from ..providers import PLUGIN_DISTRIBUTIONS
from ..wheels.sources import as_url, without_credentials
from . import projects
from .entries import Entry, Line, entry_on, for_build, invalid, names_of
from .projects import Export
from .targets import Target, describe, targets_of, without

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[=\s]*(.+)")
_INDEX_OPTION = re.compile(r"(-i|--index-url|--extra-index-url|--trusted-host)[=\s]+[\"']?([^\s\"']+)[\"']?")
_LOGIN_FROM_VARIABLES = re.compile(r"://(\$\{\w+\}|[\w.-]+:\$\{\w+\}|\$\{\w+\}:\$\{\w+\})@")


class Requirements:
    """The file at `path` names the runtime. With an `application`, that file is ours, and gives way to the other."""

    def __init__(self, build: str, path: Path, application: Path | None = None, export: Export | None = None) -> None:
        self.name = str(application or path)
        self.build, self.application, self.export = build, application, export
        self.entries: list[Entry] = []  # as they are written
        self.scopes: projects.Scopes = {}
        self.options: list[tuple[str, str]] = []
        self.index_lines: list[str] = []  # for the lock to repeat. uv's indexes are not among them
        self.accepted: list[str] = []  # the names of known defects
        self._read(path, is_ours=application is not None)
        # A plugin's lock keeps our ranges: the plugin does not load into an older runtime.
        self._gives_way = names_of(self.entries).isdisjoint(PLUGIN_DISTRIBUTIONS)
        if export:
            self._read_export(export)
        elif application:
            read = self._read_toml if application.suffix.lower() == ".toml" else self._read
            read(application)
            if all(entry.is_ours for entry, _ in self.roots):  # as an export that failed leaves it
                raise invalid(f"{application} names no package.", "List your dependencies in it.")

    @property
    def roots(self) -> list[tuple[Entry, Requirement]]:
        """The entries that bring a package in, each with its requirement for this build."""
        return [(entry, for_build(entry.requirement, self.build)) for entry in self.entries if not entry.is_constraint]

    def free_the_runtime(self, project: Pyproject) -> None:
        """Puts the project's range for the runtime in the place of the release that its tool has locked."""
        self.entries = [entry for entry in self.entries if not (entry.is_kept and entry.name in RUNTIMES)]
        self.entries += projects.ranges_for_the_runtime(project) or projects.runtime_in_extras(project)

    def on(self, target: Target) -> list[Entry]:
        """The entries that hold on a target, without their markers.

        One on the other build counts for this build, unless the application has a range for this build too.
        """
        holding = [entry for entry in self.entries if entry.holds_on(target)]
        has_own = any(each.name == self.build and each.requirement.specifier and not each.is_ours for each in holding)
        entries = []
        for entry in holding:
            if has_own and self.application and entry.name in RUNTIMES and entry.name != self.build:
                continue
            entry = replace(entry, requirement=for_build(entry.requirement, self.build))
            if entry.is_ours and self._gives_way:
                entry = _loosened(entry)
            entries.append(entry)
        return entries

    def is_for(self, target: Target) -> bool:
        """False if the first file that requires the runtime does so only for other platforms."""
        entries = [entry for entry, requirement in self.roots if requirement.name == self.build]
        holds = [entry.holds_on(target) for entry in entries if entry.line.path == entries[0].line.path]
        return any(holds) or not holds

    def _read_toml(self, path: Path) -> None:
        file = Pyproject.parse(path, self._text(path))
        if file.fault:
            raise invalid(f"Cannot read {path}: {file.fault}.", "Correct it.")
        if is_valid_pylock_path(path) or file.has("lock-version"):
            entries, self.scopes = projects.read_pylock(file)
        else:
            self.scopes = projects.pythons_of(file)
            entries, includes = projects.dependencies_of(file)
            for included in includes:
                self._read(included)
        self.entries += entries

    def _read_export(self, export: Export) -> None:
        self.entries += export.entries
        self.scopes = projects.pythons_of(export.project)
        self._note_accepted(export.project.path, export.project.text)
        if names_of(export.entries).isdisjoint(RUNTIMES):
            self.free_the_runtime(export.project)
        for line in export.options:
            self._read_options(line)

    def _read(self, path: Path, *, is_ours: bool = False, limits: bool = False, parents: tuple[Path, ...] = ()) -> None:
        content = self._text(path)
        if path.resolve() in parents:
            raise invalid(f"{path} includes itself.", "Remove that line.")
        lockfile.refuse_other_formats(path, content)
        for number, text in lockfile.logical_lines(content):
            line = Line(path, number, text)
            include = _INCLUDE.fullmatch(text)
            if include:
                only_limits = limits or include[1] in ("-c", "--constraint")
                included = path.parent / include[2].strip("\"'")
                if not os.path.isfile(included):
                    if re.search("[:@]", include[2]):  # an address, which may hold a password
                        raise line.cannot_be_locked()
                    raise invalid(f"{line.place}: there is no {included} to include.", "Correct that line.")
                self._read(included, is_ours=is_ours, limits=only_limits, parents=(*parents, path.resolve()))
            elif lockfile.PROJECT_ITSELF.fullmatch(text) and path == self.application:  # as `uv export` writes it
                continue
            elif text.startswith("-"):
                self._read_options(line)
            else:
                self.entries.append(replace(entry_on(line), is_ours=is_ours, is_constraint=limits))

    def _read_options(self, line: Line) -> None:
        try:
            self.options += lockfile.read_options(line.text, line.path.parent)
        except lockfile.LineError:
            raise line.cannot_be_locked() from None
        index = _INDEX_OPTION.fullmatch(line.text)
        if index:
            option = "--index-url" if index[1] == "-i" else index[1]
            self.index_lines.append(f"{option} {_without_secrets(index[2])}")

    def _text(self, path: Path) -> str:
        if not path.is_file():
            fix = "Give --from your requirements.txt or pyproject.toml, or run `lock` beside a requirements/ folder."
            raise invalid(f"There is no {path}.", fix)
        with file_errors(path):
            text = read_text(path, megabytes=16)
        self._note_accepted(path, text)
        return text

    def _note_accepted(self, path: Path, text: str) -> None:
        for kind, words in lockfile.notes_in(text):
            if kind == "accept":
                self.accepted += words.replace(",", " ").split()
        unknown = without(self.accepted, advisories.known())
        if unknown:
            raise invalid(f"{path} accepts `{unknown[0][:40]}`, which is no known defect.", "`audit` names each one.")


def _loosened(ours: Entry) -> Entry:
    """Lets the application decide the versions of the runtime and its libraries."""
    clauses = ours.requirement.specifier
    if nvidia_library(ours.name):  # the chosen runtime brings in those for its own CUDA
        caps = ",".join(str(clause) for clause in clauses if clause.operator.startswith("<"))
        return replace(ours, requirement=Requirement(ours.name + caps), is_constraint=True)
    if ours.name not in RUNTIMES:
        return ours
    loose = for_build(ours.requirement, ours.name)
    loose.specifier = SpecifierSet()
    cuda = cuda_of_runtime(str(ours.version))
    if ours.name == GPU_RUNTIME and cuda:  # where we pin one release, any that is built for the same CUDA
        loose.specifier = SpecifierSet(runtimes_for_cuda(cuda))
    return replace(ours, requirement=loose)


def _without_secrets(address: str) -> str:
    """A lock gets committed and shipped, so the query is left out, and so is a login that is not in ${VARIABLES}."""
    if not _LOGIN_FROM_VARIABLES.search(address):  # one that is malformed may have a slash in its password
        address = without_credentials(address) if as_url(address, True) else re.sub(r"(?<=://).*@", "", address)
    return address.partition("?")[0]


@dataclass(frozen=True)
class Recipe:
    """One lock that is to be made."""

    name: str
    wanted: Requirements
    targets: list[Target]
    narrowing: Sequence[str] = ()  # the platforms and Pythons that were named
    out_of_scope: Sequence[Target] = ()  # what the application itself rules out, as with `requires-python`

    @property
    def is_optional(self) -> bool:
        """An application may do without a fallback's lock, since its dependencies may not resolve with that runtime."""
        return self.wanted.application is not None and self.name not in REQUIRED_LOCKS

    def stamp(self, pins: Iterable[Pin]) -> str:
        """Ties a lock's pins to what they were made from. Comments, order and spelling don't change it.

        Locks that are committed somewhere hold it, so its parts and their order must stay.
        """
        required, beside = {*self.wanted.index_lines, *self.wanted.accepted}, []
        limits: dict[str, SpecifierSet] = {}
        for entry in self.wanted.entries:
            plain, marker = for_build(entry.requirement, self.wanted.build), entry.requirement.marker
            if entry.is_constraint:
                limits[plain.name] = plain.specifier & limits.get(plain.name, "")
            elif not entry.is_outside_dependencies:
                required.add(f"{plain.name} {sorted(plain.extras)} {plain.specifier} {marker}")
            if entry.is_outside_dependencies or (entry.is_constraint and marker):
                beside.append(str(entry.requirement))
            if entry.is_kept:
                required.add(f"{entry.name} {sorted(entry.hashes)}")
        for name, limit in limits.items():
            required.add(f"limit {name} {limit}")
        parts = [hashlib.sha256("\n".join(sorted(required)).encode()).hexdigest(), *sorted(self.narrowing)]
        parts += [lockfile.digest(pins, {}), *sorted(beside), *map(str, self.out_of_scope)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def recipes_in(
    folder: Path, application: Path | None, narrowing: Sequence[str], export: Export | None = None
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
            wanted.free_the_runtime(export.project)  # the tool's release may have no build for this CUDA
        # A marker on the runtime limits the whole lock, as it must for CUDA 12, which has no build for aarch64.
        targets = candidates = list(filter(wanted.is_for, targets_of(build, narrowing)))
        for line, machines in wanted.scopes.items():
            left = [target for target in targets if target.machine in machines]
            if name == "cpu" and targets and not left:
                fix = "Widen it, or choose others with --python-version and --platform. `all` stands for every one."
                raise invalid(f"{line} allows none of the targets: {describe(targets)}.", fix)
            targets = left
        if targets:
            recipes.append(Recipe(name, wanted, targets, narrowing, without(candidates, targets)))
        elif name in REQUIRED_LOCKS:
            recipes.append(without_application(name, folder))
    return recipes


def without_application(name: str, folder: Path) -> Recipe:
    """For a lock that every folder must have, and that no target can use, as in an application only for Macs."""
    build = BUILD_OF_LOCK[name]
    return Recipe(name, Requirements(build, folder / f"{name}.txt"), targets_of(build))


def _has_another_cuda(export: Export) -> bool:
    """Whether a package such as PyTorch brings in another CUDA than the GPU build of the locked CPU build has."""
    versions = {entry.name: str(entry.version) for entry in export.entries if not entry.is_constraint}
    if GPU_RUNTIME in versions or CPU_RUNTIME not in versions:
        return False
    ours = cuda_of_runtime(versions[CPU_RUNTIME])
    return any(nvidia_library(name) == "cudnn" and cuda_suffix(name) != ours for name in versions)
