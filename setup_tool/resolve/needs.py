"""What a group of targets needs of one package, and the limits that rule out releases of it."""

from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .closure import Catalogue
from .targets import Target


@dataclass
class Need:
    name: str
    specifiers: dict[Target, SpecifierSet] = field(default_factory=dict)  # for each target that needs it
    via: set[str] = field(default_factory=set)

    @property
    def targets(self) -> list[Target]:
        return list(self.specifiers)

    @property
    def specifier(self) -> SpecifierSet:
        """What one release must meet to serve all the targets."""
        merged = SpecifierSet()
        for specifier in self.specifiers.values():
            merged &= specifier
        return merged

    def add(self, target: Target, specifier: SpecifierSet) -> None:
        self.specifiers[target] = specifier & self.specifiers.get(target, "")


def without_gaps(catalogue: Catalogue, need: Need) -> SpecifierSet:
    """Rules out every release that lacks a wheel at once, since each round costs a resolution."""
    releases = catalogue.releases(need.name)
    gaps = [version for version in releases if catalogue.lacking(need.name, version, need.targets)]
    oldest_usable = min(need.specifier.filter(set(releases) - set(gaps)))
    later_gaps = [version for version in gaps if version > oldest_usable]
    # `!=1.0` would rule out a wanted `1.0+cpu` too. That sorts higher, so its `1.0` can stay.
    with_a_wanted_local_build = {Version(each.public) for each in releases if each.local and each not in later_gaps}
    clauses = [f"!={version}" for version in later_gaps if version not in with_a_wanted_local_build]
    return SpecifierSet(",".join([*clauses, f">={oldest_usable.public}"]))
