"""What the installed packages require of each other."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from packaging.requirements import Requirement

from ..packages import canonical
from .inventory import Distribution, Inventory

_REQUIRES = re.compile(r"^Requires-Dist:[ \t]*(([\w.-]+)[ \t]*(\[?).*)", re.MULTILINE | re.IGNORECASE)


class Demand(NamedTuple):
    by: Distribution  # for a requirement behind an extra, the package that asked for the extra
    requirement: Requirement

    def __str__(self) -> str:
        return f"{self.by} requires {self.requirement.name}{self.requirement.specifier}"

    def accepts(self, version: str) -> bool:
        return accepts(self.requirement, version)


def accepts(requirement: Requirement, version: str) -> bool:
    try:
        return requirement.specifier.contains(version, prereleases=True)
    except ValueError:
        return False


def requirements(metadata: str, markers: Mapping[str, str], extra: str = "") -> Iterator[Requirement]:
    """What a package requires here; or, with `extra`, what that extra adds."""
    return _applying([line for line, _, _ in _lines(metadata)], markers, extra)


class Neighbours:
    """Reads nothing until asked, and then parses only the lines that matter: there may be thousands of packages."""

    def __init__(self, inventory: Inventory, markers: Mapping[str, str]) -> None:
        self._inventory, self._markers = inventory, markers

    def demands(self, name: str, ignoring: Collection[str] = ()) -> list[Demand]:
        return [
            Demand(by, requirement)
            for package, line in self._mentions.get(name, ())
            for extra, by in [("", package), *self._extras.get(package.name, ())]
            if by.name not in ignoring and by.name != name
            for requirement in _applying([line], self._markers, extra)
        ]

    def unneeded(self, candidates: list[Distribution], ignoring: Collection[str] = ()) -> list[Distribution]:
        """The candidates that nothing requires, but for each other."""
        going = {*ignoring, *(each.name for each in candidates)}
        free = [each for each in candidates if not self.demands(each.name, going)]
        return free if free == candidates else self.unneeded(free, ignoring)

    @cached_property
    def _declared(self) -> dict[str, list[tuple[str, str, str]]]:
        visible = [each for each in self._inventory.all if self._inventory.get(each.name) is each]
        return {each.name: _lines(each.read("METADATA") or each.read("PKG-INFO") or "") for each in visible}

    @cached_property
    def _mentions(self) -> dict[str, list[tuple[Distribution, str]]]:
        found: dict[str, list[tuple[Distribution, str]]] = {}
        for name, lines in self._declared.items():
            package = self._inventory.get(name)
            assert package
            for line, required, _ in lines:
                found.setdefault(canonical(required), []).append((package, line))
        return found

    @cached_property
    def _extras(self) -> dict[str, list[tuple[str, Distribution]]]:
        """The extras that are asked of each package, and by whom: PyTorch pins through cuda-toolkit's."""
        found: dict[str, list[tuple[str, Distribution]]] = {}
        waiting = [(name, "", by) for name in self._declared if (by := self._inventory.get(name))]
        while waiting:
            name, extra, by = waiting.pop()
            lines = [line for line, _, bracket in self._declared.get(name, ()) if bracket]
            for requirement in _applying(lines, self._markers, extra) if lines else ():
                asked = found.setdefault(canonical(requirement.name), [])
                for new in [(each, by) for each in sorted(requirement.extras) if (each, by) not in asked]:
                    asked.append(new)
                    waiting.append((canonical(requirement.name), *new))
        return found


def _lines(metadata: str) -> list[tuple[str, str, str]]:
    return _REQUIRES.findall(metadata.replace("\r\n", "\n").partition("\n\n")[0])


def _applying(lines: list[str], markers: Mapping[str, str], extra: str) -> Iterator[Requirement]:
    for line in lines:
        if ("extra" in line.partition(";")[2]) == bool(extra):
            with suppress(ValueError, KeyError):  # pip ignores a package whose metadata it cannot parse, too
                requirement = Requirement(line.strip())
                if not requirement.marker or requirement.marker.evaluate({**markers, "extra": extra}):
                    yield requirement
