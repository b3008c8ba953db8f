"""Says why a package cannot be locked, by the lines that ask for it."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._plumbing.words import listed
from ..errors import SetupError
from ..packages import canonical
from .catalogue import FROM_AN_ADDRESS, Catalogue
from .entries import Entry
from .releases import has_only_source_code, only_indexes_for
from .targets import Target, describe

_MOST_NAMED = 6


@dataclass(frozen=True)
class Demand:
    """A requirement on a package, and the line that leads to it."""

    entry: Entry
    specifier: SpecifierSet
    parent: str | None = None  # the package that has the requirement, unless the line itself has
    parents_version: Version | None = None

    def text(self, name: str) -> str:
        if self.parent is None:
            return str(self.entry)
        wanted = f"{name} from an address" if self.specifier == FROM_AN_ADDRESS else f"{name}{self.specifier}"
        return f"{self.entry} brings in {self.parent} {self.parents_version}, which requires {wanted}"


def demands_on(
    target: Target, entries: Sequence[Entry], versions: Mapping[str, Collection[Version]], catalogue: Catalogue
) -> dict[str, list[Demand]]:
    """What the entries, and these releases of all that they bring in, ask of each package on one target."""
    demands: dict[str, list[Demand]] = {}
    for entry in entries:
        demands.setdefault(entry.name, []).append(Demand(entry, entry.requirement.specifier))
    roots = [entry for entry in entries if not entry.is_constraint]
    roots.sort(key=lambda entry: entry.is_ours)  # the user's line gets the credit for what both bring in
    waiting = deque((entry, entry.requirement) for entry in roots)
    seen = set()
    while waiting:
        entry, requirement = waiting.popleft()
        name = canonical(requirement.name)
        for version in sorted(requirement.specifier.filter(versions.get(name, ()), prereleases=True), reverse=True):
            for extra in ("", *map(canonical, requirement.extras)):
                if (name, version, extra) in seen:
                    continue
                seen.add((name, version, extra))
                for needed in catalogue.requires(name, version, target).get(extra, []):
                    demand = Demand(entry, needed.specifier, name, version)
                    demands.setdefault(canonical(needed.name), []).append(demand)
                    waiting.append((entry, needed))
    return demands


def named(name: str, demands: Sequence[Demand]) -> str:
    """The demands that limit the versions; or if none does, the first of the user's."""
    limiting = [demand for demand in demands if demand.specifier]
    if not limiting:
        limiting = sorted(demands, key=lambda demand: demand.entry.is_ours)[:1]
    texts = list(dict.fromkeys(demand.text(name) for demand in limiting))
    return "; ".join(texts[:_MOST_NAMED])


def unmet(
    name: str, demands: Sequence[Demand], targets: Sequence[Target], among: Sequence[Target], catalogue: Catalogue
) -> SetupError:
    """The error for a package of which no release meets the demands and has a wheel for the targets."""
    releases = catalogue.releases(name)
    allowed = SpecifierSet()
    for demand in demands:
        allowed &= demand.specifier
    for demand in demands:  # one that cannot be met by itself is the whole cause
        if not any(catalogue.newest(name, demand.specifier, [target]) for target in targets):
            return _no_wheel(name, demand.specifier, [demand], describe(targets, among), catalogue)

    matching = list(allowed.filter(releases, prereleases=True))
    if matching and not any(catalogue.newest(name, allowed, [target]) for target in targets):
        return _no_wheel(name, allowed, _excluding_newer(demands, releases), describe(targets, among), catalogue)
    return failure(
        f"The requirements on {name} conflict: {named(name, _at_odds(demands, releases))}.",
        "Loosen one of them. Only a release that has a wheel can be chosen.",
    )


def failure(message: str, fix: str) -> SetupError:
    return SetupError("resolution_failed", message, fix)


def _at_odds(demands: Sequence[Demand], releases: Collection[Version]) -> Sequence[Demand]:
    """The first two demands that no release meets together, or else all."""
    for position, one in enumerate(demands):
        for other in demands[position + 1 :]:
            if not list((one.specifier & other.specifier).filter(releases, prereleases=True)):
                return [one, other]
    return demands


def _excluding_newer(demands: Sequence[Demand], releases: Collection[Version]) -> Sequence[Demand]:
    """The demands, with those that rule out the newest release first."""
    newest = max(releases)
    return sorted(demands, key=lambda demand: demand.specifier.contains(newest, prereleases=True))


def _no_wheel(
    name: str, allowed: SpecifierSet, demands: Sequence[Demand], where: str, catalogue: Catalogue
) -> SetupError:
    wanted = f"{name}{allowed}"
    lines = named(name, demands)
    if allowed == FROM_AN_ADDRESS:
        return failure(f"A lock holds only wheels from an index: {lines}.", "Install that one beside the lock.")
    if has_only_source_code(catalogue.index, name, allowed):
        return failure(
            f"{wanted} is published only as source code, and a lock holds only wheels: {lines}.",
            f'Build one with `pip wheel --no-deps "{wanted}" -w wheels`, and add `--wheelhouse wheels` here '
            "and when installing. Or leave it out, and install it with pip beside the lock.",
        )
    releases = catalogue.releases(name)
    matching = list(allowed.filter(releases, prereleases=True))
    if any(releases[version] for version in matching):
        fix = "Allow a release that has one, or choose the targets with --platform and --python-version."
        return failure(f"{wanted} has no wheel for {where}: {lines}.", fix)
    if matching:
        return failure(f"{wanted} was yanked: {lines}.", "Allow another release.")

    fix = "Check its name, and the index."
    if releases:
        fix = f"Check its version, and the index. The newest there is {max(releases)}."
    only = only_indexes_for(catalogue.index, name)
    if only is not None:
        fix += f" By uv's configuration, {name} comes only from {listed(only) or 'a source that is no index'}."
    return failure(f"No index has {wanted}: {lines}.", fix)
