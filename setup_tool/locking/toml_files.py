"""Reads the requirements in a pyproject.toml that no tool has locked, and in a pylock.toml."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.markers import Marker
from packaging.pylock import Package, Pylock, PylockValidationError
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .._plumbing.redaction import hide_addresses
from ..errors import SetupError
from ..host.hardware import markers_of
from ..packages import CPU_RUNTIME, RUNTIMES, canonical
from .entries import Declared, Entry, Line, Scope, every_machine, invalid, parse
from .targets import marker_for, targets_of

_QUOTE = "[\"']"
_EXTRAS = "project.optional-dependencies"
_AGAIN = "Make it again with the tool that wrote it."


class TomlFile:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self._lines = text.split("\n")
        try:
            self.data = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise invalid(f"{path} is not valid TOML: {error}.", "Correct it.") from None

    def table(self, name: str) -> dict[str, Any]:
        """The table with a name such as `tool.uv`, or an empty one."""
        table = self.data
        for key in name.split("."):
            table = table.get(key, {})
            if not isinstance(table, dict):
                raise invalid(f"{self.line_of_key(key).place}: `{key}` must be a table.", "Correct it.")
        return table

    def find(self, pattern: str, after: int = 0) -> int | None:
        """The number of the first line after line `after` that has the pattern and is no comment."""
        for number, text in enumerate(self._lines[after:], start=after + 1):
            if re.search(pattern, text) and not text.lstrip().startswith("#"):
                return number
        return None

    def line_of_key(self, key: str, table: str = "") -> Line:
        """The line that sets a key, looked for from its table's header on."""
        header = self.find(rf"^\s*\[\s*{re.escape(table)}\s*\]")
        number = self.find(rf"^\s*{_QUOTE}?{re.escape(key)}{_QUOTE}?\s*=", header or 0)
        if number is None:
            return Line(self.path, None, key)
        return Line(self.path, number, self._lines[number - 1].strip())

    def line_of_item(self, item: str, array: Line) -> Line:
        """The line that has a string of the array that starts on the line `array`."""
        start = re.split(r"""["'\\]""", item)[0]  # what follows a quote may be escaped in the file
        pattern = _QUOTE + re.escape(start)
        if start == item:
            pattern += _QUOTE
        number = self.find(pattern, after=(array.number or 1) - 1)
        return Line(self.path, number, item)


def as_list(value: Any) -> list[Any]:
    """For a key that takes one value or several."""
    if isinstance(value, list):
        return value
    return [value]


def requires_python(specifier: object, line: Line) -> Scope:
    """The machines whose Python series has a release that is allowed. So `>=3.12.4` allows 3.12."""
    try:
        allowed = SpecifierSet(str(specifier))
    except InvalidSpecifier:
        raise invalid(f"{line} is not a range of versions.", 'Write it as in ">=3.11".') from None
    machines = set()
    for platform, python in every_machine():
        if any(f"{python}.{patch}" in allowed for patch in range(50)):
            machines.add((platform, python))
    return Scope(line, frozenset(machines))


def read_pyproject(file: TomlFile) -> Declared:
    project = file.table("project")
    declared = Declared(scopes=scopes_of(file))
    if "dependencies" in project:
        array = file.line_of_key("dependencies", "project")
        if not isinstance(project["dependencies"], list):
            raise invalid(f"{array} must be a list.", 'Write it as in `dependencies = ["numpy>=2"]`.')
        for item in map(str, project["dependencies"]):
            line = file.line_of_item(item, array)
            declared.entries.append(Entry(parse(item, line), line))
    else:
        for name in as_list(file.table("tool.setuptools.dynamic.dependencies").get("file", [])):
            declared.includes.append(file.path.parent / str(name))
    has_dependencies = bool(declared.includes or declared.entries)

    required = {entry.name for entry in declared.entries}
    declared.entries += [entry for entry in runtime_in_extras(file) if entry.name not in required]
    for entry in _in_default_groups(file):
        declared.entries.append(replace(entry, is_constraint=entry.name not in RUNTIMES))
    is_computed = "dependencies" in as_list(project.get("dynamic", []))
    if not has_dependencies and (is_computed or not declared.entries):
        fix = "List them there, or give --from the requirements file that has them."
        raise invalid(f"{file.path} has no `dependencies` under [project].", fix)
    return declared


def scopes_of(file: TomlFile) -> list[Scope]:
    if "requires-python" not in file.table("project"):
        return []
    return [requires_python(file.table("project")["requires-python"], file.line_of_key("requires-python", "project"))]


def ranges_for_the_runtime(file: TomlFile) -> list[Entry]:
    """What the project asks of either build, in the lists that its tool heeds unasked."""
    entries = [*_in_list(file, "project", "dependencies"), *_in_list(file, "tool.uv", "constraint-dependencies")]
    entries += [*_in_default_groups(file), *_runtime_in_poetrys_tables(file)]
    return [entry for entry in entries if entry.name in RUNTIMES]


def runtime_in_extras(file: TomlFile) -> list[Entry]:
    """For each build, its requirements in the first extra that has any.

    The builds overwrite each other, so many projects leave the choice to extras such as `cpu` and `cuda`.
    """
    found: list[Entry] = []
    for extra in file.table(_EXTRAS):
        builds_left = set(RUNTIMES) - {entry.name for entry in found}
        found += [entry for entry in _in_list(file, _EXTRAS, extra) if entry.name in builds_left]
    return found


def _in_default_groups(file: TomlFile) -> list[Entry]:
    groups = {}
    for name, items in file.table("dependency-groups").items():  # PDM allows `-e` there
        groups[name] = [item for item in as_list(items) if not str(item).startswith("-e")]
    names = file.table("tool.uv").get("default-groups", ["dev"])
    names = [name for name in groups if names == "all" or name in as_list(names)]
    line = file.line_of_key(next(iter(groups), ""), "dependency-groups")
    try:
        items = resolve_dependency_groups(groups, *names)
    except Exception:  # it raises a group of errors, of several kinds
        fix = "Correct their requirements, and the groups that they include."
        raise invalid(f"{line.place}: the dependency groups cannot be read.", fix) from None
    return list(_entries_of(file, items, line))


def _in_list(file: TomlFile, table: str, key: str) -> Iterator[Entry]:
    return _entries_of(file, as_list(file.table(table).get(key, [])), file.line_of_key(key, table))


def _entries_of(file: TomlFile, items: Sequence[object], array: Line) -> Iterator[Entry]:
    """Without those that name no package of an index."""
    for item in map(str, items):
        line = file.line_of_item(item, array)
        with suppress(SetupError):
            yield Entry(parse(item, line), line, is_outside_dependencies=True)


def _runtime_in_poetrys_tables(file: TomlFile) -> Iterator[Entry]:
    tables = ["tool.poetry.dependencies"]
    for name, group in file.table("tool.poetry.group").items():
        if isinstance(group, dict) and not group.get("optional"):
            tables.append(f"tool.poetry.group.{name}.dependencies")
    for table in tables:
        for name, constraints in file.table(table).items():
            for constraint in as_list(constraints) if canonical(name) in RUNTIMES else ():
                from poetry.core.factory import Factory  # it is slow to import

                line = file.line_of_key(name, table)
                with suppress(Exception):  # which Poetry reports; its parsers' errors have no common base
                    text = Factory.create_dependency(name, constraint).to_pep_508()
                    yield Entry(parse(text, line), line, is_outside_dependencies=True)


def read_pylock(file: TomlFile) -> Declared:
    try:
        lock = Pylock.from_dict(file.data)
    except PylockValidationError as error:
        raise invalid(f"{file.path} is not a valid pylock.toml: {hide_addresses(str(error))}.", _AGAIN) from None

    declared = Declared()
    if lock.requires_python:
        declared.scopes.append(requires_python(lock.requires_python, file.line_of_key("requires-python")))
    if lock.environments:
        line = file.line_of_key("environments")
        declared.scopes.append(Scope(line, _machines_of(lock.environments, lock, line)))

    header = 0
    for package in lock.packages:
        header = file.find(r"^\s*\[\[\s*packages\s*\]\]", header) or 0
        number = file.find(rf"""name\s*=\s*["']{package.name}["']""", header)
        entry = _entry(package, lock, file, number)
        if entry:
            declared.entries.append(entry)
    return declared


def _entry(package: Package, lock: Pylock, file: TomlFile, number: int | None) -> Entry | None:
    """None for the project itself, and for a package that no target needs by default."""
    if package.directory and (package.directory.editable or package.directory.path == "."):
        return None
    pin = f"{package.name}=={package.version}" if package.version else package.name
    line = Line(file.path, number, pin)

    marker = None
    if package.marker:  # it can name extras and groups, which a requirement's marker cannot
        machines = _machines_of([package.marker], lock, line)
        everywhere = targets_of(CPU_RUNTIME, required=False)
        needed = [target for target in everywhere if target.machine in machines]
        if not needed:
            return None
        marker = marker_for(needed, everywhere)
    if package.is_direct or package.version is None:
        raise line.cannot_be_locked()

    hashes = set()
    for wheel in package.wheels or ():
        if "sha256" in wheel.hashes:
            hashes.add(wheel.hashes["sha256"].lower())
    if marker:
        pin += f" ; {marker}"
    return Entry(parse(pin, line), line, hashes=frozenset(hashes))


def _machines_of(markers: Sequence[Marker], lock: Pylock, line: Line) -> frozenset[tuple[str, str]]:
    """The machines on which one of the markers holds, with the default groups and no extra."""
    chosen = {"extras": frozenset[str](), "dependency_groups": frozenset(lock.default_groups or ())}
    machines = set()
    for machine in every_machine():
        values: Mapping[str, str | frozenset[str]] = {**markers_of(*machine), **chosen}
        try:
            if any(marker.evaluate(values, context="lock_file") for marker in markers):
                machines.add(machine)
        except (ValueError, KeyError):
            raise invalid(f"{line} has a marker that cannot be evaluated.", _AGAIN) from None
    return frozenset(machines)
