"""Runs pip-compile, kept apart from this machine's constraints and local wheels."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..child import Child
from ..errors import SetupError, file_errors
from ..lockfile.lines import logical_lines
from ..lockfile.read import LineError, read_options
from ..packages import canonical
from ..storage import read_text
from ..wheels.sources import Sources

_TIMEOUT = 3600


class Requirements:
    """A requirements file with everything that it includes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.roots: list[tuple[str, Requirement]] = []
        self.limits: dict[str, SpecifierSet] = {}
        self.options: list[tuple[str, str]] = []
        self._read(path, constraints=False, parents=())

    def excludes(self, name: str, markers: Mapping[str, str]) -> bool:
        """Whether this package is asked for by name, but only on other platforms."""
        named = [each for _, each in self.roots if canonical(each.name) == name]
        return bool(named) and all(each.marker and not each.marker.evaluate(markers) for each in named)

    def _read(self, path: Path, *, constraints: bool, parents: tuple[Path, ...]) -> None:
        if not path.is_file() or path.resolve() in parents:
            raise SetupError(
                "requirements_invalid",
                f"{path} includes itself." if path.is_file() else f"There is no {path}.",
                "Run `lock` in a project that has requirements/cpu.txt and gpu.txt, or give --requirements DIR.",
            )
        with file_errors(path):
            text = read_text(path, megabytes=16)
        for number, line in logical_lines(text):
            try:
                if include := re.fullmatch(r"-(?:-(r)equirement|-(c)onstraint|(r)|(c))[=\s]*(.+)", line):
                    narrows = constraints or "c" in include.groups()[:4]
                    self._read(path.parent / include[5], constraints=narrows, parents=(*parents, path.resolve()))
                elif line.startswith("-"):
                    self.options += read_options(line, path.parent)
                elif (requirement := Requirement(line)).url:
                    raise LineError
                elif constraints:
                    name = canonical(requirement.name)
                    self.limits[name] = requirement.specifier & self.limits.get(name, "")
                else:
                    self.roots.append((path.name, requirement))
            except (InvalidRequirement, LineError):
                raise SetupError(
                    "requirements_invalid",
                    f"{path}, line {number}: `{line[:200]}` cannot be locked.",
                    "Name a package from an index, as in `numpy>=2`.",
                ) from None


def resolve(
    wanted: Requirements,
    limits: Mapping[str, SpecifierSet],
    preferred: Mapping[str, Version],
    sources: Sources,
    scratch: Path,
) -> dict[str, Version]:
    """Versions only. Asked for hashes, pip-compile would download every platform's wheel."""
    given, narrow, output = scratch / "requirements.in", scratch / "limits.txt", scratch / "pins.txt"
    given.write_text("".join(f"{requirement}\n" for _, requirement in wanted.roots), encoding="utf-8")
    narrow.write_text("".join(f"{name}{limit}\n" for name, limit in limits.items()), encoding="utf-8")
    output.write_text("".join(f"{name}=={version}\n" for name, version in preferred.items()), encoding="utf-8")
    command = [sys.executable, "-m", "piptools", "compile", str(given), "-c", str(narrow), "-o", str(output)]
    command += ["--no-config", "--quiet", "--allow-unsafe", "--strip-extras", "--no-annotate", "--no-emit-options"]
    command += ["--cache-dir", str(scratch)]
    run = Child(command, _TIMEOUT, env=_pip_variables(sources, scratch), with_stderr=True).wait()
    if run.code != 0:
        lines = [line.strip() for line in run.text.splitlines() if line.strip()]
        errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR")] or lines[-1:]
        raise SetupError(
            "resolution_failed",
            f"pip-compile could not resolve {wanted.path}: {' '.join(errors)[:600] or 'it timed out'}",
            "Loosen the requirements. Only releases with a wheel for every required platform can be chosen.",
        )
    pins = {}
    for _, line in logical_lines(output.read_text(encoding="utf-8")):
        with suppress(InvalidRequirement):
            pin = Requirement(line)
            pins[canonical(pin.name)] = Version(next(iter(pin.specifier)).version)
    return pins


def _pip_variables(sources: Sources, scratch: Path) -> dict[str, str]:
    """Variables and not arguments, so that a password in an address stays out of the process list."""
    indexes = [place.url for place in sources.places if place.is_index]
    settings = {
        "CONFIG_FILE": os.devnull,
        "ONLY_BINARY": ":all:",
        "NO_INPUT": "1",
        "NO_INDEX": None if indexes else "1",
        "INDEX_URL": " ".join(indexes[:1]),
        "EXTRA_INDEX_URL": " ".join(indexes[1:]),
        "FIND_LINKS": " ".join(place.url for place in sources.places if not place.is_index),
        "TRUSTED_HOST": " ".join(sources.trusted_hosts),
        "PROXY": sources.proxy,
        "CERT": sources.cert,
        "CLIENT_CERT": sources.client_cert,
        "TIMEOUT": str(sources.timeout),
        "RETRIES": str(sources.retries),
        "CACHE_DIR": str(scratch),
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    return inherited | {"TMPDIR": str(scratch)} | {f"PIP_{name}": value for name, value in settings.items() if value}
