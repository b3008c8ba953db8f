"""What a lock is made from: requirements files with all that they include, and an application's dependencies."""

import copy
import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

from packaging.pylock import is_valid_pylock_path
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from .._plumbing.files import read_text
from ..errors import file_errors
from ..host import advisories
from ..lockfile.lines import logical_lines, notes_in
from ..lockfile.read import PROJECT_ITSELF, LineError, read_options, refuse_other_formats
from ..packages import RUNTIMES, canonical
from ..wheels.credentials import without_credentials
from ..wheels.source import as_url
from .entries import Entry, Line, Scope, invalid, pinned
from .export import Export
from .pylock import read_pylock
from .pyproject import ranges_for_the_runtime, read_pyproject, runtime_in_extras, scopes_of
from .runtime import as_build, loosened
from .targets import Target
from .toml_file import TomlFile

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
