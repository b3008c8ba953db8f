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


class Requirements:
    def __init__(self, build: str, path: Path, application: Path | None = None) -> None:
        self.name = str(application or path)
        self.roots: list[tuple[str, Requirement]] = []
        self.limits: dict[str, SpecifierSet] = {}
        self.options: list[tuple[str, str]] = []
        self.index_lines: list[str] = []  # for the lock to repeat
        self.accepted: list[str] = []
        self._build, self._application = build, application
        self._read(path, constraints=False, parents=())
        ours = len(self.roots)
        if application and application.suffix.lower() == ".toml":
            self._read_project(application)
        elif application:
            self._read(application, constraints=False, parents=())
        if application and len(self.roots) == ours:  # as an export that failed leaves it
            raise _invalid(f"{application} names no package.", "List your dependencies in it.")

    def excludes(self, markers: Mapping[str, str]) -> bool:
        """Whether the runtime is first asked for only on other platforms."""
        named = [(by, each) for by, each in self.roots if canonical(each.name) == self._build]
        first = [each for by, each in named if by == named[0][0]]
        return bool(first) and all(each.marker and not each.marker.evaluate(markers) for each in first)

    def digest(self) -> str:
        """Comments, order and spelling don't change it."""
        lines = [f"{canonical(r.name)} {sorted(r.extras)} {r.specifier} {r.marker}" for _, r in self.roots]
        lines += [f"limit {name} {limit}" for name, limit in self.limits.items()]
        return hashlib.sha256("\n".join(sorted({*lines, *self.index_lines, *self.accepted})).encode()).hexdigest()

    def _read(self, path: Path, *, constraints: bool, parents: tuple[Path, ...]) -> None:
        if path.resolve() in parents:
            raise _invalid(f"{path} includes itself.", "Remove that line.")
        text = self._text(path)
        refuse_other_formats(path, text)
        for number, line in logical_lines(text):
            try:
                if include := _INCLUDE.fullmatch(line):
                    narrows = constraints or include[1] in ("-c", "--constraint")
                    if re.search("[:@]", include[2]) and not os.path.isfile(path.parent / include[2]):  # an address
                        raise LineError
                    self._read(path.parent / include[2], constraints=narrows, parents=(*parents, path.resolve()))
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
        if not path.is_file():
            fix = "Give --from your requirements.txt or pyproject.toml, or run `lock` beside a requirements/ folder."
            raise _invalid(f"There is no {path}.", fix)
        with file_errors(path):
            text = read_text(path, megabytes=16)
        for name in (
            name for kind, words in notes_in(text) if kind == "accept" for name in words.replace(",", " ").split()
        ):
            if name not in advisories.names():
                raise _invalid(
                    f"{path} accepts `{name[:40]}`, which is no known defect.", "`audit` gives each one's name."
                )
            self.accepted.append(name)
        return text

    def _add(self, line: str, path: Path, constraints: bool) -> None:
        requirement = Requirement(line)
        if requirement.url:
            raise LineError
        name = canonical(requirement.name)
        if name in RUNTIMES and name != self._build:  # either build serves
            name, requirement.name, requirement.extras = self._build, self._build, set()
        if constraints:
            self.limits[name] = requirement.specifier & self.limits.get(name, "")
        else:
            self.roots.append((path.name, requirement))


def _without_secrets(line: str) -> list[str]:
    """A lock gets committed and shipped. ${VARIABLES} in an address stay as they are."""
    option = _INDEX_OPTION.fullmatch(line)
    if not option:
        return []
    address = option[2]
    if not re.search(r"://(\$\{\w+\}|[\w.-]+:\$\{\w+\}|\$\{\w+\}:\$\{\w+\})@", address):
        address = re.sub(r"(?<=://).*@", "", address)
    return [f"{'--index-url' if option[1] == '-i' else option[1]} {address.partition('?')[0]}"]


def _cannot_be_locked(place: str, line: str) -> SetupError:
    return _invalid(
        f"{place}: `{safe_line(line)}` cannot be locked.", "Name a package from an index, as in `numpy>=2`."
    )


def _invalid(message: str, fix: str) -> SetupError:
    return SetupError("requirements_invalid", message, fix)
