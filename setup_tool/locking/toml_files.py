"""Reads the requirements in a pyproject.toml that no tool has locked, and in a pylock.toml."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.markers import Marker
from packaging.pylock import Pylock, PylockValidationError
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .._plumbing.redaction import hide_addresses
from ..errors import SetupError
from ..packages import CPU_RUNTIME, RUNTIMES, canonical
from ..project.pyproject import Pyproject
from .entries import Entry, Line, entry_on, invalid, names_of
from .targets import marker_for, targets_of

# For each line such as `requires-python`, the platforms and Pythons that it allows.
Scopes = dict[Line, set[tuple[str, str]]]

_AGAIN = "Make it again with the tool that wrote it."


def dependencies_of(file: Pyproject) -> tuple[list[Entry], list[Path]]:
    """A project's entries, and the files in pip's format that setuptools takes its dependencies from."""
    entries, files = [], []
    for item in _as_list(file.get("project.dependencies")):
        entries.append(entry_on(_line(file, "project", "dependencies", str(item))))
    if not file.has("project.dependencies"):
        for name in _as_list(file.get("tool.setuptools.dynamic.dependencies.file")):
            files.append(file.path.parent / str(name))
    if "dependencies" in file.strings("project.dynamic") and not (entries or files):
        fix = "List them there, or give --from the requirements file that has them."
        raise invalid(f"{file.path} has no `dependencies` under [project].", fix)

    entries += runtime_in_extras(file, set(RUNTIMES) - names_of(entries))
    for entry in _in_default_groups(file):
        entries.append(replace(entry, is_constraint=entry.name not in RUNTIMES))
    return entries, files


def pythons_of(file: Pyproject, table: str = "project") -> Scopes:
    """The Python series of which `requires-python` allows a release. So `>=3.12.4` allows 3.12."""
    required = file.get(f"{table}.requires-python".lstrip("."))
    line = _line(file, table, "requires-python")
    try:
        allowed = SpecifierSet(str(required or ""))
    except InvalidSpecifier:
        raise invalid(f"{line} is not a range of versions.", 'Write it as in ">=3.11".') from None
    machines = set()
    for target, patch in product(targets_of(CPU_RUNTIME, required=False), range(50)):
        if f"{target.python}.{patch}" in allowed:
            machines.add(target.machine)
    return {line: machines}


def ranges_for_the_runtime(file: Pyproject) -> list[Entry]:
    """What the project asks of either build, in the lists that its tool heeds unasked."""
    entries: list[Entry] = []
    for table, key in (("project", "dependencies"), ("tool.uv", "constraint-dependencies")):
        entries += _usable(file, table, key, file.strings(f"{table}.{key}"))
    entries += [*_in_default_groups(file), *_runtime_in_poetrys_tables(file)]
    return [entry for entry in entries if entry.name in RUNTIMES]


def runtime_in_extras(file: Pyproject, builds: Iterable[str] = RUNTIMES) -> list[Entry]:
    """For each build, its requirements in the first extra that has any.

    The builds overwrite each other, so many projects leave the choice to extras such as `cpu` and `cuda`.
    """
    found: list[Entry] = []
    table = "project.optional-dependencies"
    for extra, items in file.table(table).items():
        builds_left = set(builds) - names_of(found)
        found += [entry for entry in _usable(file, table, extra, _as_list(items)) if entry.name in builds_left]
    return found


def _in_default_groups(file: Pyproject) -> Iterator[Entry]:
    groups = {}
    for name, items in file.table("dependency-groups").items():  # PDM allows `-e` there
        groups[name] = [item for item in _as_list(items) if not str(item).startswith("-e")]
    default = file.table("tool.uv").get("default-groups", ["dev"])
    first = next(iter(groups), "")
    try:
        items = resolve_dependency_groups(groups, *[name for name in groups if default == "all" or name in default])
    except Exception:  # it raises a group of errors, of several kinds
        message = f"{_line(file, 'dependency-groups', first).place}: the dependency groups cannot be read."
        raise invalid(message, "Correct their requirements, and the groups that they include.") from None
    return _usable(file, "dependency-groups", first, items)


def _usable(file: Pyproject, table: str, key: str, items: Iterable[object]) -> Iterator[Entry]:
    """The entries of a list beside the dependencies, without those that name no package of an index."""
    for item in items:
        with suppress(SetupError):
            yield replace(entry_on(_line(file, table, key, str(item))), is_outside_dependencies=True)


def _runtime_in_poetrys_tables(file: Pyproject) -> Iterator[Entry]:
    tables = ["tool.poetry.dependencies"]
    for group in file.table("tool.poetry.group"):
        if not file.get(f"tool.poetry.group.{group}.optional"):
            tables.append(f"tool.poetry.group.{group}.dependencies")
    for table in tables:
        for name, constraints in file.table(table).items():
            if canonical(name) not in RUNTIMES:
                continue
            from poetry.core.factory import Factory  # it is slow to import

            for constraint in _as_list(constraints):
                with suppress(Exception):  # which Poetry reports; its parsers' errors have no common base
                    text = Factory.create_dependency(name, constraint).to_pep_508()
                    yield replace(entry_on(replace(_line(file, table, name), text=text)), is_outside_dependencies=True)


def read_pylock(file: Pyproject) -> tuple[list[Entry], Scopes]:
    """Without the project itself, and the packages that no target needs by default."""
    try:
        lock = Pylock.from_dict(file.content)
    except PylockValidationError as error:
        raise invalid(f"{file.path} is not a valid pylock.toml: {hide_addresses(str(error))}.", _AGAIN) from None
    everywhere = targets_of(CPU_RUNTIME, required=False)
    chosen = {"extras": frozenset[str](), "dependency_groups": frozenset(lock.default_groups or ())}

    def machines_of(markers: Sequence[Marker], line: Line) -> set[tuple[str, str]]:
        machines = set()
        for target, marker in product(everywhere, markers):
            try:
                if marker.evaluate(target.markers | chosen, context="lock_file"):
                    machines.add(target.machine)
            except (ValueError, KeyError):
                raise invalid(f"{line} has a marker that cannot be evaluated.", _AGAIN) from None
        return machines

    scopes = pythons_of(file, table="")
    if lock.environments:
        line = _line(file, "", "environments")
        scopes[line] = machines_of(lock.environments, line)
    entries, number = [], None
    for package in lock.packages:
        number = _find(file, rf"""^\s*name\s*=\s*["']{package.name}["']""", (number or 0) + 1)
        line = Line(file.path, number, f"{package.name}=={package.version or '*'}")
        needed = everywhere
        if package.marker:  # it can name extras and groups, which a requirement's marker cannot
            machines = machines_of([package.marker], line)
            needed = [target for target in everywhere if target.machine in machines]
        if not needed or (package.directory and (package.directory.editable or package.directory.path == ".")):
            continue
        if package.is_direct or package.version is None:
            raise line.cannot_be_locked()
        if needed != everywhere:
            line = replace(line, text=f"{line.text} ; {marker_for(needed, everywhere)}")
        hashes = [wheel.hashes["sha256"].lower() for wheel in package.wheels or () if "sha256" in wheel.hashes]
        entries.append(replace(entry_on(line), hashes=frozenset(hashes)))
    return entries, scopes


def _as_list(value: Any) -> list[Any]:
    """For a key that takes one value or several."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _line(file: Pyproject, table: str, key: str, item: str | None = None) -> Line:
    """The line that sets a key of a table, or that has an `item` of its array. tomllib does not tell."""
    header = _find(file, rf"^\s*\[\s*{re.escape(table)}\s*\]", None)
    number = _find(file, rf"""^\s*["']?{re.escape(key)}["']?\s*=""", header)
    if item is not None:
        start = re.split(r"""["'\\]""", item)[0]  # what follows a quote may be escaped in the file
        return Line(file.path, _find(file, rf"""["']{re.escape(start)}["'\\]""", number), item)
    return Line(file.path, number, file.text.split("\n")[number - 1].strip() if number else key)


def _find(file: Pyproject, pattern: str, start: int | None) -> int | None:
    """The number of the first line from `start` on that has the pattern and is no comment."""
    for number, text in enumerate(file.text.split("\n"), start=1):
        if number >= (start or 1) and re.search(pattern, text) and not text.lstrip().startswith("#"):
            return number
    return None
