"""What the installed packages require of each other."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.requirements import Requirement

from ..packages import canonical
from .inventory import Distribution, Inventory


class Demand(NamedTuple):
    by: Distribution  # for a requirement behind an extra, the package that asked for the extra
    requirement: Requirement

    def __str__(self) -> str:
        return f"{self.by} requires {self.requirement.name}{self.requirement.specifier}"

    def accepts(self, version: str) -> bool:
        return accepts(self.requirement, version)

    def asks_for_newer_than(self, version: str) -> bool:
        floors = [each for each in self.requirement.specifier if each.operator in (">=", ">")]
        return not all(floor.contains(version, prereleases=True) for floor in floors)


def accepts(requirement: Requirement, version: str) -> bool:
    try:
        return requirement.specifier.contains(version, prereleases=True)
    except ValueError:
        return False


def requirements(metadata: str, markers: Mapping[str, str], extra: str = "") -> list[Requirement]:
    """What a package requires here; or, with `extra`, what that extra adds."""
    return [requirement for requirement in _declared_in(metadata) if _applies(requirement, markers, extra)]


class Neighbours:
    """Reads every package's metadata, and parses only what a question needs: there may be thousands."""

    def __init__(self, inventory: Inventory, markers: Mapping[str, str]) -> None:
        self._markers = markers
        self._headers: dict[Distribution, str] = {}  # the metadata without the description, which can be long
        self._searchable: dict[Distribution, str] = {}  # with names spelled as `canonical` does
        self._requirers: dict[str, list[Demand]] = {}
        for package in inventory.all:
            if inventory.get(package.name) is package:
                headers = (package.read("METADATA") or package.read("PKG-INFO")).partition("\n\n")[0]
                self._headers[package] = headers
                self._searchable[package] = headers.lower().replace("_", "-").replace(".", "-")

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
            leaving = {*ignoring, *(each.name for each in candidates)}
            free = [each for each in candidates if not self.demands(each.name, leaving)]
            if free == candidates:
                return free
            candidates = free  # one that stays may require another

    def _requirers_of(self, name: str) -> list[Demand]:
        """Every requirement that names this package, whatever its marker."""
        if name not in self._requirers:
            self._requirers[name] = []
            for package, text in self._searchable.items():
                if name in text:
                    for requirement in _declared_in(self._headers[package], mentioning=name):
                        if canonical(requirement.name) == name:
                            self._requirers[name].append(Demand(package, requirement))
        return self._requirers[name]

    def _in_force_for(self, declared: Demand, seen: set[Demand]) -> list[Distribution]:
        """The package that declares it; or, behind an extra, those that ask for that. PyTorch pins in that way."""
        if _applies(declared.requirement, self._markers, extra=""):
            return [declared.by]
        askers = []
        for request in self._requirers_of(declared.by.name):
            extras = request.requirement.extras
            if request not in seen and any(_applies(declared.requirement, self._markers, each) for each in extras):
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
