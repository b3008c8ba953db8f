"""Asks a project's own tool which versions it keeps. With other versions, it and a run would undo each other."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._plumbing.files import read_text
from .._plumbing.redaction import hide_addresses
from .._plumbing.words import quoted
from ..errors import SetupError
from ..lockfile import logical_lines
from ..packages import RUNTIMES, canonical
from ..project.find import Project, project_in
from ..project.pyproject import NAME, Pyproject, read_pyproject
from ..project.tools import HATCH, PDM, PIPENV, PIXI, POETRY, TOOLS, UV, Tool, ToolError, ask, tools_of
from .entries import Entry, Line, invalid, pinned


@dataclass(frozen=True)
class Export:
    tool: Tool
    project: Pyproject
    entries: list[Entry]  # what the project needs; and as constraints, what its groups and extras do
    options: list[Line]  # that name its indexes
    folders: list[str]  # of the packages that the tool installs from source, such as a workspace's members


def export_of(application: Path | None, *, offline: bool) -> Export | None:
    """None if no tool keeps this file's versions."""
    if application is None or not application.is_file():
        return None
    project = project_in(application.absolute().parent)
    tool = _tool_of(application, project) if project else None
    if project is None or tool is None:
        return None
    lock_name, check, export = _EXPORTERS[tool.name]
    lock, file = project.folder / lock_name, read_pyproject(application.absolute().with_name(NAME))
    try:
        if not lock.is_file():
            raise ToolError(f"there is no {lock_name}")
        # PDM would make an environment to answer, unless it is given a Python.
        ask([tool.name, *check], file.path.parent, offline=offline, PDM_PYTHON=sys.executable)
        needed, *others = export(file, lock)
    except ToolError as error:
        message = f"{tool.name} decides this project's versions, and they are not known: {error}."
        raise invalid(message, f"Run `{tool.name} lock`, and then this again.") from None
    entries, options, folders = [], [], []
    for line in _lines_of(needed, lock):
        if line.text.startswith("-e "):
            folders.append(hide_addresses(line.text[3:].partition(";")[0].strip()))
        elif line.text.startswith("-"):
            options.append(line)
        else:
            entries.append(pinned(line, is_kept=True))
    entries += _constraints(entries, others, lock)
    _exclude_local_builds(entries)
    return Export(tool, file, entries, options, folders)


def _tool_of(application: Path, project: Project) -> Tool | None:
    tools = [tool for tool in TOOLS if application.name in tool.files]
    if application.name == NAME:
        tools = [tool for tool in tools_of(project.root) if tool is not HATCH]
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
        files = " or ".join(quoted(project.folder / _EXPORTERS[tool.name][0]) for tool in tools)
        raise invalid(f"{application} has several tools.", f"Give --from the lock file of the one in use: {files}.")
    return tools[0] if tools else None


def _lines_of(text: str, lock: Path) -> list[Line]:
    return [Line(lock, None, line) for _, line in logical_lines(text)]


def _constraints(needed: list[Entry], others: list[str], lock: Path) -> list[Entry]:
    """The versions in the groups and extras. For each package, the first export that has it decides."""
    constraints: list[Entry] = []
    runtimes: dict[str, Version | None] = {}
    for other in others:
        decided = {entry.name for entry in constraints}
        for line in _lines_of(other, lock):
            try:
                entry = pinned(line, is_kept=True)
            except SetupError:  # an option, a folder or an address
                continue
            if entry.name not in decided:
                constraints.append(replace(entry, is_constraint=True))
            is_the_runtime = entry.name in RUNTIMES and not entry.requirement.marker
            if is_the_runtime and runtimes.setdefault(entry.name, entry.version) != entry.version:
                fix = "Run `uv export --extra NAME -o pins.txt` for yours, then `imprint-setup lock --from pins.txt`."
                raise invalid(f"The project's extras or groups have different versions of {entry.name}.", fix)
    # A package from a folder or an address gets an entry with no version, so that no index serves its name.
    for name in sorted(_names_in(lock) - {entry.name for entry in (*needed, *constraints)}):
        constraints.append(Entry(Requirement(name), Line(lock, None, name), is_constraint=True, is_kept=True))
    return constraints


def _exclude_local_builds(entries: list[Entry]) -> None:
    """`==2.8.0` admits 2.8.0+cpu, which the tool may have chosen for other platforms only."""
    for local in entries:
        if local.version and local.version.local:
            for entry in entries:
                if entry.name == local.name and str(entry.version) == local.version.public:
                    entry.requirement.specifier &= SpecifierSet(f"!={local.version}")


def _names_in(lock: Path) -> set[str]:
    if lock.name == "Pipfile.lock":
        return {canonical(name) for category in _categories_in(lock).values() for name in category}
    return {canonical(package["name"]) for package in read_pyproject(lock).get("package") or ()}


def _categories_in(lock: Path) -> dict[str, dict[str, object]]:
    return {name: packages for name, packages in json.loads(read_text(lock, megabytes=64)).items() if name != "_meta"}


def _of_uv(file: Pyproject, lock: Path) -> list[str]:
    """Extras and groups can conflict, so each is exported by itself."""
    export, folder = ["uv", "export", "--format=requirements-txt", "--no-emit-project"], file.path.parent
    texts = [ask([*export, "--no-default-groups"], folder, offline=True), ask(export, folder, offline=True)]
    extras = [f"--extra={name}" for name in file.get("project.optional-dependencies") or ()]
    groups = [f"--group={name}" for name in file.get("dependency-groups") or ()]
    for option in ("--all-packages", *extras, *groups):
        with suppress(ToolError):
            texts.append(ask([*export, "--no-default-groups", option], folder, offline=True))
    return texts


def _of_poetry_or_pdm(file: Pyproject, lock: Path) -> list[str]:
    """Their lock files have all that an export prints. Poetry's needs a plugin, and PDM's fails on an editable."""
    needed, others = [], []
    for source in file.get("tool.poetry.source") or file.get("tool.pdm.source") or ():
        if "url" in source:
            needed.append(f"--extra-index-url {source['url']}")
    packages = read_pyproject(lock).get("package") or []
    for package in packages:
        if "groups" not in package:
            raise ToolError(f"{lock.name} is in an old format")
        pin, markers = _pin_of(package), package.get("markers") or package.get("marker")
        hashes = "".join(f" --hash={each['hash']}" for each in package.get("files", []))
        versions = {other.get("version") for other in packages if other["name"] == package["name"]}
        if len(versions) == 1:  # then it holds for any extra, which a marker could name
            others.append(pin + hashes)
        for group in package["groups"]:
            marker = markers.get(group) if isinstance(markers, dict) else markers
            line = " ; ".join(filter(None, [pin, marker])) + hashes
            others.append(line)
            if group in ("main", "default"):
                needed.append(line)
    return ["\n".join(needed), "\n".join(others)]


def _pin_of(package: dict[str, Any]) -> str:
    source = package.get("source", {})
    folder = source["url"] if source.get("type") == "directory" else package.get("path")
    if folder:
        return f"-e {folder}"
    if source.get("type", "legacy") != "legacy" or package.keys() & {"url", "git", "hg", "svn", "bzr"}:
        return f"{package['name']} @ file:"  # which cannot be locked
    return f"{package['name']}=={package['version']}"


def _of_pipenv(file: Pyproject, lock: Path) -> list[str]:
    categories = ("default", ",".join(_categories_in(lock)))
    return [ask(["pipenv", "requirements", "--hash", "--categories", each], lock.parent) for each in categories]


# For each tool: its lock file, the arguments that fail if that is out of date, and its export. The first text of an
# export has what the project needs, in pip's format, and the others what its groups and extras add.
_EXPORTERS = {
    UV.name: ("uv.lock", ["lock", "--check"], _of_uv),
    POETRY.name: ("poetry.lock", ["check", "--lock"], _of_poetry_or_pdm),
    PDM.name: ("pdm.lock", ["lock", "--check"], _of_poetry_or_pdm),
    PIPENV.name: ("Pipfile.lock", ["verify"], _of_pipenv),
}
