"""Reads the dependencies in a pyproject.toml that no tool has locked, and any project's range for the runtime."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.dependency_groups import resolve_dependency_groups

from ..errors import SetupError
from ..packages import RUNTIMES, canonical
from .entries import Declared, Entry, Line, Scope, invalid, parse
from .toml_file import TomlFile, as_list, requires_python

_EXTRAS = "project.optional-dependencies"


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
