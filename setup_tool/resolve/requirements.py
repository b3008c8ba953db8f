"""What a lock is made from: requirements files with all that they include, or a project's dependencies."""

import hashlib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from .._plumbing.files import read_text
from .._plumbing.redaction import safe_line
from ..errors import SetupError, file_errors
from ..host import advisories
from ..lockfile.lines import logical_lines, notes_in
from ..lockfile.read import PROJECT_ITSELF, LineError, read_options, refuse_other_formats
from ..packages import RUNTIMES, canonical

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[=\s]*(.+)")
_INDEX_OPTION = re.compile(r"(-i|--index-url|--extra-index-url|--trusted-host)[=\s]+[\"']?([^\s\"']+)[\"']?")
_LOGIN_FROM_VARIABLES = re.compile(r"://(\$\{\w+\}|[\w.-]+:\$\{\w+\}|\$\{\w+\}:\$\{\w+\})@")


class Requirements:
    def __init__(self, build: str, path: Path, application: Path | None = None) -> None:
        self.name = str(application or path)
        self.roots: list[tuple[str, Requirement]] = []
        self.limits: dict[str, SpecifierSet] = {}
        self.options: list[tuple[str, str]] = []
        self.index_lines: list[str] = []  # for the lock to repeat
        self.accepted: list[str] = []
        self._build = build
        self._application = application
        self._read(path, constraints=False, parents=())
        if application:
            self._read_application(application)

    def excludes(self, markers: Mapping[str, str]) -> bool:
        """Whether the first file that requires the runtime does so only for other platforms."""
        requirements = self._first_runtime_requirements()
        if not requirements:
            return False
        return all(requirement.marker and not requirement.marker.evaluate(markers) for requirement in requirements)

    def digest(self) -> str:
        """A hash of what is required. Comments, order and spelling don't change it."""
        lines = {*self.index_lines, *self.accepted}
        for _, root in self.roots:
            lines.add(f"{canonical(root.name)} {sorted(root.extras)} {root.specifier} {root.marker}")
        for name, limit in self.limits.items():
            lines.add(f"limit {name} {limit}")
        return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()

    def _first_runtime_requirements(self) -> list[Requirement]:
        """The requirements on the runtime, in the first file that has any."""
        by_file: dict[str, list[Requirement]] = {}
        for file, requirement in self.roots:
            if canonical(requirement.name) == self._build:
                by_file.setdefault(file, []).append(requirement)
        return next(iter(by_file.values()), [])

    def _read_application(self, application: Path) -> None:
        roots_before = len(self.roots)
        if application.suffix.lower() == ".toml":
            self._read_project(application)
        else:
            self._read(application, constraints=False, parents=())
        if len(self.roots) == roots_before:  # as an export that failed leaves it
            raise _invalid(f"{application} names no package.", "List your dependencies in it.")

    def _read(self, path: Path, *, constraints: bool, parents: tuple[Path, ...]) -> None:
        if path.resolve() in parents:
            raise _invalid(f"{path} includes itself.", "Remove that line.")
        text = self._text(path)
        refuse_other_formats(path, text)
        for number, line in logical_lines(text):
            include = _INCLUDE.fullmatch(line)
            try:
                if include:
                    option, location = include.groups()
                    included = _included_file(location, path.parent)
                    is_constraint = constraints or option in ("-c", "--constraint")
                    self._read(included, constraints=is_constraint, parents=(*parents, path.resolve()))
                elif PROJECT_ITSELF.fullmatch(line) and path == self._application:  # as `uv export` writes it
                    continue
                elif line.startswith("-"):
                    self.options += read_options(line, path.parent)
                    self.index_lines += _without_secrets(line)
                else:
                    self._add(line.partition(" --hash")[0], path, constraints)
            except (InvalidRequirement, LineError):
                raise _cannot_be_locked(f"{path}, line {number}", line) from None

    def _read_project(self, path: Path) -> None:
        try:
            dependencies = tomllib.loads(self._text(path)).get("project", {}).get("dependencies")
        except (ValueError, AttributeError) as error:
            raise _invalid(f"{path} is not a valid pyproject.toml: {error}.", "Correct it.") from None
        if not isinstance(dependencies, list):
            fix = "List them there, or export them (`poetry export`, `uv export`) and give that file to --from."
            raise _invalid(f"{path} has no `dependencies` under [project].", fix)
        for line in map(str, dependencies):
            try:
                self._add(line, path, constraints=False)
            except (InvalidRequirement, LineError):
                raise _cannot_be_locked(str(path), line) from None

    def _text(self, path: Path) -> str:
        """Reads a file, and takes note of the defects that it accepts."""
        if not path.is_file():
            fix = "Give --from your requirements.txt or pyproject.toml, or run `lock` beside a requirements/ folder."
            raise _invalid(f"There is no {path}.", fix)
        with file_errors(path):
            text = read_text(path, megabytes=16)
        for name in _accepted_in(text):
            if name not in advisories.names():
                message = f"{path} accepts `{name[:40]}`, which is no known defect."
                raise _invalid(message, "`audit` gives each one's name.")
            self.accepted.append(name)
        return text

    def _add(self, line: str, path: Path, constraints: bool) -> None:
        requirement = Requirement(line)
        if requirement.url:
            raise LineError
        name = canonical(requirement.name)
        if name in RUNTIMES and name != self._build:  # either build serves
            name = self._build
            requirement.name = self._build
            requirement.extras = set()
        if constraints:
            self.limits[name] = requirement.specifier & self.limits.get(name, "")
        else:
            self.roots.append((path.name, requirement))


def _included_file(location: str, folder: Path) -> Path:
    """The file that `-r` or `-c` names. An address cannot be included."""
    path = folder / location
    if re.search("[:@]", location) and not os.path.isfile(path):
        raise LineError
    return path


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
    if not _LOGIN_FROM_VARIABLES.search(address):
        address = re.sub(r"(?<=://).*@", "", address)
    return [f"{option} {address.partition('?')[0]}"]


def _cannot_be_locked(place: str, line: str) -> SetupError:
    return _invalid(
        f"{place}: `{safe_line(line)}` cannot be locked.", "Name a package from an index, as in `numpy>=2`."
    )


def _invalid(message: str, fix: str) -> SetupError:
    return SetupError("requirements_invalid", message, fix)
