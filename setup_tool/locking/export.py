"""Asks a project's own tool which versions it keeps. With other versions, it and a run would undo each other."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from packaging.version import Version

from .._plumbing.files import read_text
from .._plumbing.redaction import hide_addresses
from .._plumbing.words import quoted
from ..errors import SetupError
from ..lockfile import logical_lines
from ..packages import RUNTIMES, canonical
from ..project.pyproject import NAME, Pyproject, read_pyproject
from ..project.search import Project, project_in
from ..project.tools import HATCH, PIPENV, PIXI, TOOLS, UV, Tool, ToolError, ask, tools_of
from .entries import Entry, Line, entry_on, invalid, names_of
from .targets import without


@dataclass(frozen=True)
class Export:
    tool: Tool
    project: Pyproject
    entries: list[Entry] = field(default_factory=list)  # what it needs; as constraints, what its groups and extras do
    options: list[Line] = field(default_factory=list)  # that name its indexes
    folders: list[str] = field(default_factory=list)  # of the packages from source, such as a workspace's members


def export_of(application: Path | None, *, offline: bool) -> Export | None:
    """None if no tool keeps this file's versions."""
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
    locked = read_pyproject(lock)
    names = [package["name"] for package in locked.get("package") or ()]
    if tool is UV:
        return _of_uv(file), names
    return _of_poetry_or_pdm(file, locked), names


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


def _of_poetry_or_pdm(file: Pyproject, lock: Pyproject) -> list[str]:
    """Their lock files have all that an export prints. Poetry's needs a plugin, and PDM's fails on an editable."""
    needed, others = [], []
    for source in file.get("tool.poetry.source") or file.get("tool.pdm.source") or ():
        if "url" in source:
            needed.append(f"--extra-index-url {source['url']}")
    packages = lock.get("package") or []
    versions: dict[str, set[str | None]] = {}
    for package in packages:
        versions.setdefault(package["name"], set()).add(package.get("version"))
    for package in packages:
        if "groups" not in package:
            raise ToolError(f"{lock.path.name} is in an old format")
        pin, source = f"{package['name']}=={package.get('version')}", package.get("source", {})
        if source.get("type") == "directory" or package.get("path"):
            pin = f"-e {package.get('path') or source['url']}"
        elif source.get("type", "legacy") != "legacy" or package.keys() & {"url", "git", "hg", "svn", "bzr"}:
            pin = f"{package['name']} @ file:"  # which cannot be locked
        hashes = "".join(f" --hash={each['hash']}" for each in package.get("files", []))
        if len(versions[package["name"]]) == 1:  # then it holds for any extra, which a marker could name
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
