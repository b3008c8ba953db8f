"""What a project requires: the versions that its tool has locked, or else what pyproject.toml or pylock.toml says."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.markers import Marker
from packaging.pylock import Pylock, PylockValidationError
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from .._plumbing.files import read_text
from .._plumbing.redaction import hide_addresses
from .._plumbing.words import quoted
from ..errors import SetupError
from ..lockfile import logical_lines
from ..packages import CPU_RUNTIME, RUNTIMES, canonical
from ..project.pyproject import NAME, Pyproject, read_pyproject
from ..project.search import Project, project_in
from ..project.tools import HATCH, PIPENV, PIXI, TOOLS, UV, Tool, ToolError, ask, tools_of
from .entries import Entry, Line, entry_on, invalid, names_of
from .targets import marker_for, targets_of, without

# For each line such as `requires-python`, the platforms and Pythons that it allows.
Scopes = dict[Line, set[tuple[str, str]]]

_AGAIN = "Make it again with the tool that wrote it."


@dataclass(frozen=True)
class Export:
    tool: Tool
    project: Pyproject
    entries: list[Entry] = field(default_factory=list)  # what it needs; as constraints, what its groups and extras do
    options: list[Line] = field(default_factory=list)  # that name its indexes
    folders: list[str] = field(default_factory=list)  # of the packages from source, such as a workspace's members


def export_of(application: Path | None, *, offline: bool) -> Export | None:
    """None if no tool keeps this file's versions. With other versions, the tool and a run would undo each other."""
    if application is None or not application.is_file():
        return None
    project = project_in(application.absolute().parent)
    tool = _tool_of(application, project) if project else None
    if project is None or tool is None:
        return None
    lock, file = project.folder / tool.files[0], read_pyproject(application.absolute().with_name(NAME))
    try:
        if not lock.is_file():
            raise ToolError(f"there is no {lock.name}")
        # PDM would make an environment to answer, unless it is given a Python.
        ask([tool.name, *tool.check], file.path.parent, offline=offline, PDM_PYTHON=sys.executable)
        (needed, *others), names = _exported(tool, file, lock)
    except ToolError as error:
        message = f"{tool.name} decides this project's versions, and they are not known: {error}."
        raise invalid(message, f"Run `{tool.name} lock`, and then this again.") from None

    export = Export(tool, file)
    for _, text in logical_lines(needed):
        if text.startswith("-e "):
            export.folders.append(hide_addresses(text[3:].partition(";")[0].strip()))
        elif text.startswith("-"):
            export.options.append(Line(lock, None, text))
        else:
            export.entries.append(entry_on(Line(lock, None, text), is_kept=True))
    export.entries.extend(_constraints(others, lock))
    # A package from a folder or an address gets an entry with no version, so that no index serves its name.
    for name in sorted(set(map(canonical, names)) - names_of(export.entries)):
        export.entries.append(replace(entry_on(Line(lock, None, name), is_kept=True), is_constraint=True))
    _exclude_local_builds(export.entries)
    return export


def _tool_of(application: Path, project: Project) -> Tool | None:
    tools = [tool for tool in TOOLS if application.name in tool.files]
    if application.name == NAME:
        tools = without(tools_of(project.root), [HATCH])
        in_hatchs_file = read_pyproject(project.folder / "hatch.toml").has("envs.default")
        if not tools and (in_hatchs_file or project.root.has("tool.hatch.envs.default")):
            fix = "Run `hatch env lock default --export pylock.toml`, then `imprint-setup lock --from pylock.toml`."
            raise invalid(f"hatch decides the versions of {application}.", fix)
    if PIXI in tools:
        pip = f"{quoted(sys.executable)} -m pip --python {quoted(project.folder / PIXI.usual())}"
        steps = f"`pixi install`, then `{pip} list --format freeze --exclude-editable > versions.txt`"
        fix = f"Run {steps}, then `imprint-setup lock --from versions.txt`. Give that the project's indexes too."
        raise invalid(f"pixi decides the versions of {application}, and cannot export them.", fix)
    if len(tools) > 1:
        files = " or ".join(quoted(project.folder / tool.files[0]) for tool in tools)
        raise invalid(f"{application} has several tools.", f"Give --from the lock file of the one in use: {files}.")
    return next(iter(tools), None)


def _exported(tool: Tool, file: Pyproject, lock: Path) -> tuple[list[str], list[str]]:
    """Texts in pip's format, and every name in the lock file.

    The first text has what the project needs, and the others what its groups and extras add.
    """
    if tool is PIPENV:
        categories = json.loads(read_text(lock, megabytes=64))
        categories.pop("_meta", None)
        command = ["pipenv", "requirements", "--hash", "--categories"]
        texts = [ask([*command, "default"], lock.parent), ask([*command, ",".join(categories)], lock.parent)]
        return texts, list(chain(*categories.values()))
    packages = read_pyproject(lock).get("package") or []
    names = [package["name"] for package in packages]
    if tool is UV:
        return _of_uv(file), names
    if not all("groups" in package for package in packages):
        raise ToolError(f"{lock.name} is in an old format")
    return _of_poetry_or_pdm(file, packages), names


def _of_uv(file: Pyproject) -> list[str]:
    """Extras and groups can conflict, so each is exported by itself."""
    export, folder = ["uv", "export", "--format=requirements-txt", "--no-emit-project"], file.path.parent
    texts = [ask([*export, "--no-default-groups"], folder, offline=True), ask(export, folder, offline=True)]
    options = ["--all-packages"]
    for option, table in (("--extra", "project.optional-dependencies"), ("--group", "dependency-groups")):
        options += [f"{option}={name}" for name in file.table(table)]
    for option in options:
        with suppress(ToolError):
            texts.append(ask([*export, "--no-default-groups", option], folder, offline=True))
    return texts


def _of_poetry_or_pdm(file: Pyproject, packages: list[dict[str, Any]]) -> list[str]:
    """Their lock files have all that an export prints. Poetry's needs a plugin, and PDM's fails on an editable."""
    needed, others = [], []
    for source in file.get("tool.poetry.source") or file.get("tool.pdm.source") or ():
        if "url" in source:
            needed.append(f"--extra-index-url {source['url']}")
    for package in packages:
        pin, source = f"{package['name']}=={package.get('version')}", package.get("source", {})
        if source.get("type") == "directory" or package.get("path"):
            pin = f"-e {package.get('path') or source['url']}"
        elif source.get("type", "legacy") != "legacy" or package.keys() & {"url", "git", "hg", "svn", "bzr"}:
            pin = f"{package['name']} @ file:"  # which cannot be locked
        hashes = "".join(f" --hash={each['hash']}" for each in package.get("files", []))
        versions = {each.get("version") for each in packages if each["name"] == package["name"]}
        if len(versions) == 1:  # then it holds for any extra, which a marker could name
            others.append(pin + hashes)
        for group in package["groups"]:
            marker = package.get("markers") or package.get("marker")
            if isinstance(marker, dict):
                marker = marker.get(group)
            others.append(" ; ".join(filter(None, [pin, marker])) + hashes)
            if group in ("main", "default"):
                needed.append(others[-1])
    return ["\n".join(needed), "\n".join(others)]


def _constraints(texts: list[str], lock: Path) -> list[Entry]:
    """The versions in the groups and extras. For each package, the first export that has it decides."""
    constraints = []
    first_export: dict[str, int] = {}
    runtimes: dict[str, Version | None] = {}
    for number, exported in enumerate(texts):
        for _, text in logical_lines(exported):
            try:
                entry = entry_on(Line(lock, None, text), is_kept=True)
            except SetupError:  # an option, a folder or an address
                continue
            if first_export.setdefault(entry.name, number) == number:
                constraints.append(replace(entry, is_constraint=True))
            is_the_runtime = entry.name in RUNTIMES and not entry.requirement.marker
            if is_the_runtime and runtimes.setdefault(entry.name, entry.version) != entry.version:
                fix = "Run `uv export --extra NAME -o pins.txt` for yours, then `imprint-setup lock --from pins.txt`."
                raise invalid(f"The project's extras or groups have different versions of {entry.name}.", fix)
    return constraints


def _exclude_local_builds(entries: list[Entry]) -> None:
    """`==2.8.0` admits 2.8.0+cpu, which the tool may have chosen for other platforms only."""
    for local in entries:
        if local.version and local.version.local:
            for entry in entries:
                if entry.name == local.name and str(entry.version) == local.version.public:
                    entry.requirement.specifier &= f"!={local.version}"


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
