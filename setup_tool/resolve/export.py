"""Asks a project's own tool which versions it keeps. With other versions, it and a run would undo each other."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet

from .._plumbing.redaction import hide_addresses
from .._plumbing.words import quoted
from ..errors import SetupError
from ..lockfile.lines import logical_lines
from ..project.find import Project, project_in
from ..project.pyproject import NAME, Pyproject, read_pyproject
from ..project.tools import HATCH, PDM, PIPENV, PIXI, POETRY, SLOW, TOOLS, UV, Tool, ToolError, ask, tools_of
from .entries import Entry, Line, invalid, pinned

Ask = Callable[..., str]  # runs the tool with these arguments


@dataclass(frozen=True)
class Export:
    tool: Tool
    project: Pyproject
    entries: list[Entry]  # what the project needs; and as constraints, what its groups and extras do
    options: list[Line]  # that name its indexes
    folders: list[str]  # of the packages that the tool installs from source, such as a workspace's members

    @property
    def is_complete(self) -> bool:
        """Whether it has all that its packages need on any platform. Pipenv locks for the one that it runs on."""
        return self.tool is not PIPENV


@contextmanager
def exported(application: Path | None, *, offline: bool, may_lock: bool) -> Iterator[Export | None]:
    """None if no tool keeps this file's versions. A lock file that is made for it is removed again after an error."""
    project = project_in(application.absolute().parent) if application and application.is_file() else None
    tool = _tool_of(application, project) if application and project else None
    if not (application and project and tool):
        yield None
        return
    lock_name, check, read = _EXPORTERS[tool.name]
    lock, file = project.folder / lock_name, read_pyproject(application.absolute().with_name(NAME))
    is_new = not lock.exists()

    def run(*arguments: str) -> str:
        return ask([tool.name, *arguments], file.path.parent, SLOW, offline=offline)

    try:
        try:
            if is_new and not (may_lock and (tool is UV or not offline)):
                raise ToolError(f"there is no {lock_name}")
            run(*(["lock"] if is_new else check))
            needed, *others = read(run, file, lock)
        except ToolError as error:
            message = f"{tool.name} decides this project's versions, and they are not known: {error}."
            raise invalid(message, f"Run `{tool.name} lock`, and then this again.") from None
        yield _parsed(tool, file, lock, needed, others)
    except BaseException:
        if is_new:
            lock.unlink(missing_ok=True)
        raise


def _tool_of(application: Path, project: Project) -> Tool | None:
    tools = [tool for tool in TOOLS if application.name in tool.files]
    if application.name == NAME:
        tools = tools_of(project.root)
    if PIXI in tools:
        pip = f"{quoted(sys.executable)} -m pip --python {quoted(project.folder / PIXI.usual())}"
        steps = f"`pixi install`, then `{pip} list --format freeze --exclude-editable > versions.txt`"
        fix = f"Run {steps}, then `imprint-setup lock --from versions.txt`. Give that the project's indexes too."
        raise invalid(f"pixi decides the versions of {application}, and cannot export them.", fix)
    if tools == [HATCH] and project.root.has("tool.hatch.envs.default"):
        fix = "Run `hatch env lock default --export pylock.toml`, then `imprint-setup lock --from pylock.toml`."
        raise invalid(f"hatch decides the versions of {application}.", fix)
    tools = [tool for tool in tools if tool is not HATCH]
    if len(tools) > 1:
        files = " or ".join(quoted(project.folder / _EXPORTERS[tool.name][0]) for tool in tools)
        raise invalid(f"{application} has several tools.", f"Give --from the lock file of the one in use: {files}.")
    return tools[0] if tools else None


def _parsed(tool: Tool, file: Pyproject, lock: Path, needed: str, others: list[str]) -> Export:
    entries, options, folders = [], [], []
    for _, text in logical_lines(needed):
        line = Line(lock, None, text.partition(" --hash")[0].strip())
        if text.startswith(("-e", "--editable")):
            folders.append(hide_addresses(line.text.partition(" ")[2].partition(";")[0].strip()))
        elif text.startswith("-"):
            options.append(line)
        else:
            entries.append(pinned(text, line, is_kept=True))
    for other in others:
        earlier = {entry.name for entry in entries if not entry.requirement.marker or entry.is_constraint}
        for _, text in logical_lines(other):
            with suppress(SetupError):  # a group's package from a folder or a repository is in no lock of ours
                entry = pinned(text, Line(lock, None, text.partition(" --hash")[0].strip()), is_kept=True)
                if entry.name not in earlier:
                    entries.append(replace(entry, is_constraint=True))
    _tell_local_builds_apart(entries)
    return Export(tool, file, entries, options, folders)


def _tell_local_builds_apart(entries: list[Entry]) -> None:
    """`==2.8.0` admits 2.8.0+cpu, which the tool may have chosen for other platforms only."""
    local_builds = [(entry.name, entry.version) for entry in entries if entry.version and entry.version.local]
    for entry in entries:
        for name, version in local_builds:
            if name == entry.name and str(entry.version) == version.public:
                entry.requirement.specifier &= SpecifierSet(f"!={version}")


def _of_uv(run: Ask, file: Pyproject, lock: Path) -> list[str]:
    """Extras and groups can conflict, so each is exported by itself."""
    export = partial(run, "export", "--format=requirements-txt", "--no-emit-project")
    texts = [export("--no-default-groups"), export()]
    others = ["--all-packages"]
    others += [f"--extra={name}" for name in file.get("project.optional-dependencies") or ()]
    others += [f"--group={name}" for name in file.get("dependency-groups") or ()]
    for option in others:
        with suppress(ToolError):
            texts.append(export("--no-default-groups", option))
    return texts


def _of_poetry(run: Ask, file: Pyproject, lock: Path) -> list[str]:
    """Poetry exports only with a plugin, and its lock file has all that this would print."""
    packages = read_pyproject(lock).get("package") or []
    counts = Counter(package["name"] for package in packages)
    needed, others = [], []
    for package in packages:
        if "groups" not in package:
            raise ToolError(f"{lock.name} is from before Poetry 2")
        source, markers = package.get("source", {}), package.get("markers", "")
        if not isinstance(markers, dict):
            markers = dict.fromkeys(package["groups"], markers)
        pin = f"{package['name']}=={package['version']}"
        hashes = "".join(f" --hash={each['hash']}" for each in package.get("files", []))
        if source.get("type") == "legacy":
            needed.append(f"--extra-index-url {source['url']}")
        elif source.get("type") == "directory":
            pin = f"-e ./{source['url']}"
        elif source:
            pin = f"{package['name']} @ {source['url']}"
        for group in package["groups"]:
            line = f"{pin} ; {markers[group]}" if markers.get(group) else pin
            if group == "main":
                needed.append(line + hashes)
            others.append((line if counts[package["name"]] > 1 else pin) + hashes)
    return ["\n".join(dict.fromkeys(needed)), "\n".join(dict.fromkeys(others))]


def _of_pdm(run: Ask, file: Pyproject, lock: Path) -> list[str]:
    return [run("export", "--prod", "--no-extras"), run("export", "--no-extras")]


def _of_pipenv(run: Ask, file: Pyproject, lock: Path) -> list[str]:
    return [run("requirements", "--hash"), run("requirements", "--hash", "--dev-only")]


# For each tool: its lock file, the arguments that fail if that is out of date, and its export. The first text of an
# export has what the project needs, in pip's format, and the others what its groups and extras add.
_EXPORTERS = {
    UV.name: ("uv.lock", ["lock", "--check"], _of_uv),
    POETRY.name: ("poetry.lock", ["check", "--lock"], _of_poetry),
    PDM.name: ("pdm.lock", ["lock", "--check"], _of_pdm),
    PIPENV.name: ("Pipfile.lock", ["verify"], _of_pipenv),
}
