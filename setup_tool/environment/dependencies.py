"""What the installed packages require of each other."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.requirements import Requirement

from ..packages import canonical, versions_of
from .inventory import Distribution, Inventory


class Demand(NamedTuple):
    by: Distribution  # for a requirement behind an extra, the package that asked for the extra
    requirement: Requirement

    def __str__(self) -> str:
        return f"{self.by} requires {self.requirement.name}{self.requirement.specifier}"

    def accepts(self, version: str) -> bool:
        return accepts(self.requirement, version)

    def asks_for_newer_than(self, version: str) -> bool:
        for specifier in self.requirement.specifier:
            if specifier.operator in (">=", ">") and not specifier.contains(version, prereleases=True):
                return True
        return False


def accepts(requirement: Requirement, version: str) -> bool:
    return requirement.specifier.contains(version, prereleases=True)


def requirements(metadata: str, markers: Mapping[str, str]) -> list[Requirement]:
    """What a package requires here, with no extra."""
    return [requirement for requirement in _declared_in(metadata) if _applies(requirement, markers, extra="")]


class Neighbours:
    """Reads every package's metadata, and parses only what a question needs: there may be thousands."""

    def __init__(self, inventory: Inventory, markers: Mapping[str, str]) -> None:
        self._markers = markers
        self._headers: list[tuple[Distribution, str, str]] = []  # as they are, and with names spelled canonically
        self._requirers_of = cache(self._find_requirers)
        for package in inventory.all:
            if inventory.get(package.name) is package:
                headers = (package.read("METADATA") or package.read("PKG-INFO")).partition("\n\n")[0]
                self._headers.append((package, headers, headers.lower().replace("_", "-").replace(".", "-")))

    def demands(self, name: str, ignoring: Collection[str] = ()) -> list[Demand]:
        """What other packages require of this one. `ignoring` names packages whose requirements do not count."""
        found = []
        for declared in self._requirers_of(name):
            for package in self._in_force_for(declared, set()):
                if package.name != name and package.name not in ignoring:
                    found.append(Demand(package, declared.requirement))
        return found

    def unneeded(self, candidates: list[Distribution], ignoring: Collection[str] = ()) -> list[Distribution]:
        """The candidates that nothing requires, but for each other."""
        while True:
            leaving = {*ignoring, *versions_of(candidates)}
            free = [each for each in candidates if not self.demands(each.name, leaving)]
            if free == candidates:
                return free
            candidates = free  # one that stays may require another

    def _find_requirers(self, name: str) -> list[Demand]:
        """Every requirement that names this package, whatever its marker."""
        found = []
        for package, headers, searchable in self._headers:
            if name in searchable:
                for requirement in _declared_in(headers, mentioning=name):
                    if canonical(requirement.name) == name:
                        found.append(Demand(package, requirement))
        return found

    def _in_force_for(self, declared: Demand, seen: set[Demand]) -> list[Distribution]:
        """The package that declares it; or, behind an extra, those that ask for that. PyTorch pins in that way."""
        if _applies(declared.requirement, self._markers, extra=""):
            return [declared.by]
        askers = []
        for request in self._requirers_of(declared.by.name):
            for extra in request.requirement.extras:
                if request not in seen and _applies(declared.requirement, self._markers, extra):
                    seen.add(request)
                    askers += self._in_force_for(request, seen)
        return list(dict.fromkeys(askers))


def _declared_in(metadata: str, mentioning: str = "") -> list[Requirement]:
    declared = []
    for line in parse_email(metadata)[0].get("requires_dist", []):
        if mentioning in canonical(line):  # parsing a requirement is slow
            with suppress(ValueError):  # pip ignores metadata that it cannot parse, too
                declared.append(Requirement(line.strip()))
    return declared


def _applies(requirement: Requirement, markers: Mapping[str, str], extra: str) -> bool:
    if ("extra" in str(requirement.marker)) != bool(extra):
        return False
    try:
        return requirement.marker is None or requirement.marker.evaluate({**markers, "extra": extra})
    except (ValueError, KeyError):
        return False
