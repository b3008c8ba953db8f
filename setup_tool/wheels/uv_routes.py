"""`[tool.uv.sources]`: the packages that name the index they come from."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from packaging.markers import Marker

from .._plumbing.redaction import printable
from ..errors import SetupError
from ..packages import canonical
from .source import Role, Source
from .uv_config import UvConfig
from .uv_files import Project, Settings, SourceTable, invalid, is_set


@dataclass(frozen=True)
class Route:
    """Where one package must come from, wherever the marker holds."""

    package: str
    marker: Marker | None
    source: Source | None
    refusal: SetupError | None  # why it has no source. It matters only if the package is needed
    is_binding: bool  # whether uv follows it for these requirements

    def applies(self, markers: Mapping[str, str]) -> bool:
        try:
            return self.marker is None or self.marker.evaluate({**markers, "extra": ""})
        except (ValueError, KeyError):
            raise invalid(f"The marker of {self.package} in [tool.uv.sources] cannot be evaluated.") from None


def read_routes(uv: UvConfig, required: Collection[str]) -> list[Route]:
    """Strongest first. `required` are the packages that are being locked by name."""
    workspace = uv.files.workspace
    if workspace is None or _sources_are_off(uv):
        return []
    routes = []
    for member in workspace.members:
        direct = {canonical(re.split(r"[^\w.-]", line.strip())[0]) for line in member.declared}
        if member is workspace.project:
            direct |= set(required)
        for package, (owner, tables) in (_sources_of(workspace.root) | _sources_of(member)).items():
            if package in _packages_without_sources(uv):
                continue
            for table in tables:
                # A requirements file says for itself which packages come from a path or a repository.
                if table.index is None and not uv.for_project:
                    continue
                is_binding = package in direct and not _is_one_choice_of_several(table, owner)
                routes.append(_route(uv, package, table, [owner, workspace.root], is_binding))
    return routes


def _route(uv: UvConfig, package: str, table: SourceTable, projects: list[Project], is_binding: bool) -> Route:
    """`projects` may define the index. The first has the source."""
    where = f"{projects[0].path}: the source of {printable(package)}"
    try:
        marker = Marker(table.marker) if table.marker else None
    except (ValueError, SyntaxError, RecursionError):
        uv.problems.append(invalid(f"{where} has a marker that is not valid."))
        marker = None
    if table.index is None:
        refusal = SetupError(
            "requirements_invalid",
            f"{where} is a path, a repository, a URL or a workspace's member, and a lock holds only an index's wheels.",
            "Publish its wheel on an index and name that one, or leave it out and install it beside the lock.",
        )
        return Route(package, marker, None, refusal, is_binding)
    if source := _index_named(uv, table.index, projects):
        return Route(package, marker, source, None, is_binding)
    refusal = invalid(
        f"{where} names an index that is not defined.",
        "Define it under [[tool.uv.index]] in that file, with the same `name`.",
    )
    return Route(package, marker, None, refusal, is_binding)


def _index_named(uv: UvConfig, name: str, projects: list[Project]) -> Source | None:
    """An index in a uv.toml cannot be named."""
    if name in uv.named_by_variables:
        return uv.named_by_variables[name]
    for project in projects:
        if project.table is None:
            continue
        for index in project.table.index:
            if index.name == name:
                return uv.source(index, Settings(project.path, project.table, of_project=True), Role.SPARE)
    return None


def _sources_of(project: Project) -> dict[str, tuple[Project, list[SourceTable]]]:
    found = {}
    if project.table:
        for package, tables in project.table.sources.items():
            found[canonical(package)] = project, tables if isinstance(tables, list) else [tables]
    return found


def _is_one_choice_of_several(table: SourceTable, owner: Project) -> bool:
    """A source for an extra or a group holds for the whole project, unless those are declared to conflict."""
    return bool((table.extra or table.group) and owner.table and owner.table.conflicts)


def _sources_are_off(uv: UvConfig) -> bool:
    if is_set("UV_NO_SOURCES"):
        return True
    for settings in uv.files.settings:
        if settings.table.no_sources is not None:
            return settings.table.no_sources
    return False


def _packages_without_sources(uv: UvConfig) -> set[str]:
    names = os.environ.get("UV_NO_SOURCES_PACKAGE", "").split()
    for settings in uv.files.settings:
        names += settings.table.no_sources_package
    return {canonical(name) for name in names}
