"""Asks a project's own tool which versions it keeps. With other versions, it and a run would undo each other."""

import json
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from .._plumbing.files import read_text
from .._plumbing.redaction import hide_addresses
from .._plumbing.words import listed, quoted
from ..errors import SetupError
from ..lockfile.lines import logical_lines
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
    project = project_in(application.absolute().parent) if application and application.is_file() else None
    tool = _tool_of(application, project) if application and project else None
    if not (application and project and tool):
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
    return _parsed(Export(tool, file, [], [], []), lock, needed, others)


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


def _parsed(export: Export, lock: Path, needed: str, others: list[str]) -> Export:
    entries, runtimes = export.entries, set()
    for _, text in logical_lines(needed):
        if text.startswith("-e "):
            export.folders.append(hide_addresses(text[3:].partition(";")[0].strip()))
        elif text.startswith("-"):
            export.options.append(Line(lock, None, text))
        else:
            entries.append(pinned(Line(lock, None, text), is_kept=True))
    for other in others:
        earlier = {entry.name for entry in entries if not entry.requirement.marker or entry.is_constraint}
        for _, text in logical_lines(other):
            with suppress(SetupError):  # a group's package from a folder or a repository is in no lock of ours
                entry = pinned(Line(lock, None, text), is_kept=True)
                if entry.name not in earlier:
                    entries.append(replace(entry, is_constraint=True))
                if entry.name in RUNTIMES and not entry.requirement.marker:
                    runtimes.add(f"{entry.name} {entry.version}")
    if len(runtimes) > len({pin.split()[0] for pin in runtimes}):
        fix = "Run `uv export --extra NAME -o pins.txt` for yours, then `imprint-setup lock --from pins.txt`."
        raise invalid(f"The project's extras or groups have different runtimes: {listed(sorted(runtimes))}.", fix)

    # A package from a folder or an address has no version here. It must not be taken from an index by its name.
    for name in sorted(_names_in(lock) - {entry.name for entry in entries}):
        entries.append(replace(pinned(Line(lock, None, name), is_kept=True), is_constraint=True))

    # `==2.8.0` admits 2.8.0+cpu, which the tool may have chosen for other platforms only.
    for name, local in [(entry.name, entry.version) for entry in entries if entry.version and entry.version.local]:
        for entry in entries:
            if entry.name == name and str(entry.version) == local.public:
                entry.requirement.specifier &= SpecifierSet(f"!={local}")
    return export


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
    packages = read_pyproject(lock).get("package") or []
    counts = Counter(name for name, _ in {(package["name"], package.get("version")) for package in packages})
    sources = [*(file.get("tool.poetry.source") or ()), *(file.get("tool.pdm.source") or ())]
    needed = [f"--extra-index-url {each['url']}" for each in sources if "url" in each]
    others = []
    for package in packages:
        if "groups" not in package:
            raise ToolError(f"{lock.name} is in an old format, which a current release writes anew")
        pin, markers = _pin_of(package), package.get("markers") or package.get("marker")
        hashes = "".join(f" --hash={each['hash']}" for each in package.get("files", []))
        for group in package["groups"]:
            marker = markers.get(group) if isinstance(markers, dict) else markers
            line = f"{pin} ; {marker}" if marker else pin
            if group in ("main", "default"):
                needed.append(line + hashes)
            others.append((line if counts[package["name"]] > 1 else pin) + hashes)  # a marker may name an extra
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
