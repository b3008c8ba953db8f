"""Warns of each index that is configured for an application and that its locks do not come from."""

import tomllib
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from .._plumbing.files import read_text
from ..errors import SetupError
from ..messages import Finding
from ..wheels.sources import Sources
from ..wheels.uv_files import is_project

_OTHER_TOOLS = {"poetry": "Poetry", "pdm": "PDM"}


def unheeded(sources: Sources, application: Path | None, locked: Collection[str]) -> Iterator[Finding]:
    yield from sources.passed_over
    yield from _sources_that_bind_nothing(sources, locked)
    if application and is_project(application):
        yield from _sources_of_other_tools(application)


def _sources_that_bind_nothing(sources: Sources, locked: Collection[str]) -> Iterator[Finding]:
    named = {route.package for route in sources.routes}
    bound = {route.package for route in sources.routes if route.is_binding}
    for name in sorted((named - bound) & set(locked)):
        yield Finding(
            "index_ignored",
            "warning",
            f"The entry for {name} in [tool.uv.sources] was not followed: "
            "uv follows it only for a direct dependency, and for an extra or a group only where that is chosen.",
            f"List {name} in the project's dependencies, with a source that names no extra or group.",
        )


def _sources_of_other_tools(project: Path) -> Iterator[Finding]:
    for key, tool in _OTHER_TOOLS.items():
        with suppress(OSError, ValueError, KeyError, TypeError, SetupError):
            if tomllib.loads(read_text(project, megabytes=16))["tool"][key]["source"]:
                yield Finding(
                    "index_ignored",
                    "warning",
                    f"{project} has {tool}'s sources, which are not followed. "
                    "A private package may have been locked from another index.",
                    "Name the same indexes under [[tool.uv.index]], and lock again.",
                )
