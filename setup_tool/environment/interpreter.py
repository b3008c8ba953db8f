"""What the target's interpreter says about itself."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plumbing.children import ask
from ..errors import SetupError
from ..project import tools
from ..project.pyproject import why_not_allowed


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    prefix: str
    is_venv: bool
    home: str
    platform: str
    glibc: str | None
    scheme: dict[str, str]
    headers: str
    sites: list[str]
    user_site: str | None  # which an isolated child does not see, and a program does
    externally_managed: bool
    markers: dict[str, str]
    is_free_threaded: bool = False

    def __str__(self) -> str:
        return f"Python {self.version} on {self.platform}" + (f" (glibc {self.glibc})" if self.glibc else "")

    @property
    def own_sites(self) -> list[str]:
        """Where it installs packages. Often one folder under two names (lib and lib64)."""
        pure, platform = self.scheme["purelib"], self.scheme["platlib"]
        return [pure] if os.path.realpath(pure) == os.path.realpath(platform) else [pure, platform]

    @property
    def own_sites_first(self) -> list[str]:
        """Every folder of packages that programs see."""
        sites = list(self.sites)
        if self.user_site and not os.environ.get("PYTHONNOUSERSITE"):
            sites.insert(0, self.user_site)
        own = set(map(os.path.realpath, self.own_sites))
        return self.own_sites + [site for site in sites if os.path.realpath(site) not in own]

    @property
    def sites_of_programs(self) -> list[str]:
        """Those folders in Python's order, in which only a virtual environment comes before the user site."""
        return sorted(self.own_sites_first, key=lambda site: self.is_venv or site != self.user_site)

    def tags(self) -> list[str]:
        import packaging

        return list(_ask(self.executable, "tags", packaging=packaging.__path__[0]))


def describe(python: str) -> Interpreter:
    return Interpreter(**_ask(python, "describe"))


def python_for(folder: Path) -> Interpreter:
    """The Python for a new environment: the first that the folder's project allows, or else our own."""
    for python in _pythons_to_try(folder):
        with suppress(SetupError):
            found = describe(python)
            if not why_not_allowed(found.markers["python_full_version"], folder):
                return found
    return describe(sys.executable)


def _pythons_to_try(folder: Path) -> Iterator[str]:
    yield sys.executable
    with suppress(tools.ToolError):
        yield tools.ask(["uv", "python", "find", "--system"], folder, offline=True).strip()
    names = [f"python3.{minor}" for minor in range(11, 20)]
    yield from filter(None, map(shutil.which, [*names, "python3", "python"]))


def _ask(python: str, function: str, **request: Any) -> Any:
    try:
        answer = ask(python, f"interpreter.{function}", request, timeout=60, flags=["-B"]).wait().reply()
        cause = "it did not answer as Python 3.11 or later does"
    except OSError as error:
        answer, cause = None, str(error.strerror)
    if answer is None:
        fix = "Name a working Python with --python. If an environment has lost its base Python, make it again."
        raise SetupError("python_unusable", f"Cannot use {python}: {cause}.", fix)
    return answer
