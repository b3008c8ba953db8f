"""What is asked of each package on each target, and by which line. That also says why one cannot be locked."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._plumbing.words import listed
from ..errors import SetupError
from ..packages import canonical
from .catalogue import FROM_AN_ADDRESS, Catalogue
from .entries import Entry
from .releases import has_only_source_code, only_indexes_for
from .targets import Target, describe, without


class Unmet(SetupError):
    """The requirements cannot be met on a group of targets. They may be on others."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__("resolution_failed", message, fix)


@dataclass(frozen=True)
class Demand:
    """A requirement on a package, and the line that leads to it."""

    entry: Entry
    requirement: Requirement
    by: str  # the package that has the requirement, or else the name of the line's file
    version: Version | None = None  # of that package

    def __str__(self) -> str:
        if self.version is None:
            return str(self.entry)
        wanted = str(self.requirement).replace(str(FROM_AN_ADDRESS), " from an address")
        return f"{self.entry} brings in {self.by} {self.version}, which requires {wanted}"


@dataclass
class Need:
    name: str
    on: dict[Target, list[Demand]] = field(default_factory=dict)  # for each target that needs the package
    via: set[str] = field(default_factory=set)  # the packages and the files that bring it in

    @property
    def demands(self) -> list[Demand]:
        return list(dict.fromkeys(chain(*self.on.values())))


def needs_of(
    entries: Mapping[Target, Sequence[Entry]], versions: Mapping[str, Collection[Version]], catalogue: Catalogue
) -> dict[str, Need]:
    """What each target's entries ask, and what these releases of all that they bring in do."""
    needs: dict[str, Need] = {}
    for target, holding in entries.items():
        users_first = sorted(holding, key=lambda entry: entry.is_ours)  # they get the credit for what both bring in
        lines = [Demand(entry, entry.requirement, entry.line.path.name) for entry in users_first]
        waiting = deque(line for line in lines if not line.entry.is_constraint)
        followed = set()
        while waiting:
            demand = waiting.popleft()
            name = demand.requirement.name
            needs.setdefault(name, Need(name)).on.setdefault(target, []).append(demand)
            needs[name].via.add(demand.by)
            allowed = demand.requirement.specifier.filter(versions.get(name, ()), prereleases=True)
            for version, extra in product(allowed, ["", *map(canonical, demand.requirement.extras)]):
                if (name, version, extra) not in followed:
                    followed.add((name, version, extra))
                    for requirement in catalogue.requires(name, version, target).get(extra, []):
                        waiting.append(Demand(demand.entry, requirement, name, version))
        for line in lines:
            need = needs.get(line.entry.name)
            if line.entry.is_constraint and need and target in need.on:
                need.on[target].append(line)
    return needs


def allowed_by(demands: Iterable[Demand]) -> SpecifierSet:
    allowed = SpecifierSet()
    for demand in demands:
        allowed &= demand.requirement.specifier
    return allowed


def named(demands: Sequence[Demand]) -> str:
    """The demands that limit the versions; or if none does, the first."""
    limiting = [demand for demand in demands if demand.requirement.specifier] or demands[:1]
    return "; ".join(list(dict.fromkeys(map(str, limiting)))[:6])


def why_unmet(need: Need, catalogue: Catalogue) -> Unmet:
    """The error for a package of which no release meets the demands and has a wheel."""
    name, releases = need.name, catalogue.releases(need.name)

    def can_be_met(demands: list[Demand]) -> bool:
        return any(catalogue.newest(name, allowed_by(demands), [target]) for target in need.on)

    culprits = need.demands
    for demand in reversed(need.demands):  # each is let off if the others fail without it
        if len(culprits) > 1 and not can_be_met(without(culprits, [demand])):
            culprits.remove(demand)
    allowed, lines = allowed_by(culprits), named(culprits)
    wanted, matching = f"{name}{allowed}", list(allowed.filter(releases, prereleases=True))

    if allowed == FROM_AN_ADDRESS:
        return Unmet(f"A lock holds only wheels from an index: {lines}.", "Install that one beside the lock.")
    if has_only_source_code(catalogue.index, name, allowed):
        return Unmet(
            f"{wanted} is published only as source code, and a lock holds only wheels: {lines}.",
            f'Build one with `pip wheel --no-deps "{wanted}" -w wheels`, and add `--wheelhouse wheels` here '
            "and when installing. Or leave it out, and install it with pip beside the lock.",
        )
    if can_be_met(culprits) or (len(culprits) > 1 and not matching):
        return Unmet(f"The requirements on {name} conflict: {lines}.", "Loosen one of them.")
    if any(map(releases.get, matching)):
        fix = "Allow a release that has one, or choose the targets with --platform and --python-version."
        return Unmet(f"{wanted} has no wheel for {describe(need.on)}: {lines}.", fix)
    if matching:
        return Unmet(f"{wanted} was yanked: {lines}.", "Allow another release.")
    fix = "Check its name, and the index."
    if releases:
        fix = f"Check its version, and the index. The newest there is {max(releases)}."
    only = only_indexes_for(catalogue.index, name)
    if only is not None:
        fix += f" By uv's configuration, {name} comes only from {listed(only) or 'a source that is no index'}."
    return Unmet(f"No index has {wanted}: {lines}.", fix)
