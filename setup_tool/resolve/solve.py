"""Finds one lock's pins: resolve, check the result on every target, narrow what failed, and resolve again."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import SetupError
from ..lockfile.lock import Pin
from ..wheels.index import Index
from .closure import Catalogue, Node
from .requirements import Requirements
from .resolver import resolve
from .targets import Target, describe, marker_for, targets_of

_ROUNDS = 25


@dataclass(frozen=True)
class Solution:
    pins: list[tuple[Pin, set[str]]]  # each with what brings it in
    stepped_back: list[str]


@dataclass
class _Use:
    """The targets that need a pin, and what brings it in."""

    targets: set[Target] = field(default_factory=set)
    via: set[str] = field(default_factory=set)


def solve(
    wanted: Requirements, targets: Sequence[Target], preferred: Sequence[Pin], index: Index, scratch: Path
) -> Solution:
    """The pins for these targets. Of one package's `preferred` pins, the last that applies is kept if it still fits."""
    build = targets[0].build
    notes: list[str] = []
    uses: dict[Pin, _Use] = {}
    for group in _with_the_same_indexes(targets, index):
        catalogue = Catalogue(index, group[0].markers)
        versions = _versions_for(group, [*uses, *preferred])  # so that the groups agree on what they share
        nodes = _solve_group(wanted, group, versions, catalogue, notes, scratch)
        for name, node in nodes.items():
            use = uses.setdefault(catalogue.pin(name, node.version), _Use())
            use.targets |= node.targets
            use.via |= node.via

    pins = []
    for pin in sorted(uses, key=lambda pin: (pin.name, Version(pin.version))):
        everywhere = list(targets)
        if pin.name == build:  # the runtime's marker tells any other machine that this lock is not for it
            everywhere = list(dict.fromkeys([*targets_of(build), *targets]))
        marker = marker_for(uses[pin].targets, everywhere)
        pins.append((replace(pin, marker=marker), uses[pin].via))
    return Solution(pins, notes)


def _versions_for(targets: Sequence[Target], pins: Sequence[Pin]) -> dict[str, Version]:
    """For each package, the version of its last pin that applies to one of the targets."""
    versions = {}
    for pin in pins:
        if any(pin.applies(target.markers) for target in targets):
            versions[pin.name] = Version(pin.version)
    return versions


def _with_the_same_indexes(targets: Sequence[Target], index: Index) -> list[list[Target]]:
    """Groups the targets by the routes that apply to them.

    A source with a marker gives a package another index on some targets, and so maybe another version.
    """
    routes = [route for route in index.sources.routes if route.is_binding]
    groups: dict[tuple[bool, ...], list[Target]] = {}
    for target in targets:
        which_apply = tuple(route.applies(target.markers) for route in routes)
        groups.setdefault(which_apply, []).append(target)
    return list(groups.values())


def _solve_group(
    wanted: Requirements,
    targets: Sequence[Target],
    preferred: dict[str, Version],
    catalogue: Catalogue,
    notes: list[str],
    scratch: Path,
) -> dict[str, Node]:
    """Resolves with ever narrower limits, until the result suits every target."""
    build = targets[0].build
    limits = dict(wanted.limits)
    catalogue.releases(build)  # an unreachable index gets our message, not pip's
    for _ in range(_ROUNDS):
        preferred = _within_limits(preferred, limits)
        chosen = resolve(wanted, limits, preferred, catalogue, targets, scratch)
        nodes = catalogue.closure(wanted.roots, targets, chosen, preferred, limits)
        new_limits = _new_limits(catalogue, nodes, limits, notes)
        if not new_limits:
            break
        for name, limit in new_limits.items():
            limits[name] = limit & limits.get(name, "")
    if new_limits:
        raise _unsolvable(wanted, f"cannot be met for {', '.join(new_limits)}")
    if build not in nodes:
        raise _unsolvable(wanted, f"does not bring in {build}")
    return nodes


def _unsolvable(wanted: Requirements, problem: str) -> SetupError:
    return SetupError("resolution_failed", f"{wanted.name} {problem}.", "Correct the requirements.")


def _within_limits(versions: dict[str, Version], limits: dict[str, SpecifierSet]) -> dict[str, Version]:
    allowed = {}
    for name, version in versions.items():
        if limits.get(name, SpecifierSet()).contains(version, prereleases=True):
            allowed[name] = version
    return allowed


def _new_limits(
    catalogue: Catalogue, nodes: dict[str, Node], limits: dict[str, SpecifierSet], notes: list[str]
) -> dict[str, SpecifierSet]:
    """A limit for each package whose chosen release will not do. Adds a note for each release that lacks a wheel."""
    new_limits = {}
    for name, node in nodes.items():
        if not node.specifier.contains(node.version, prereleases=True):
            new_limits[name] = node.specifier
            continue
        lacking = catalogue.lacking(name, node.version, node.targets)
        if lacking:
            notes.append(f"Stepped back from {name} {node.version}: it has no wheel for {describe(lacking)}.")
            new_limits[name] = _without_gaps(catalogue, name, node, lacking)
        elif catalogue.index.sources.strategy == "unsafe-first-match":
            outranked = _outranked(catalogue, name, node, node.specifier & limits.get(name, ""))
            if node.version in outranked:
                new_limits[name] = _without(outranked, catalogue.releases(name))
    return new_limits


def _outranked(catalogue: Catalogue, name: str, node: Node, allowed: SpecifierSet) -> list[Version]:
    """The releases of the indexes that come after the first with a release that fits."""
    ranks = {}
    for version, offers in catalogue.releases(name).items():
        if not catalogue.lacking(name, version, node.targets):
            ranks[version] = min(offer.rank for offer in offers)
    fitting = list(allowed.filter(ranks))
    if not fitting:
        return []
    first = min(ranks[version] for version in fitting)
    return [version for version, rank in ranks.items() if rank > first]


def _without(unwanted: list[Version], releases: Collection[Version]) -> SpecifierSet:
    """A specifier that rules out the `unwanted` releases.

    `!=1.0` would rule out a wanted `1.0+cpu` too. That sorts higher, so its `1.0` can stay.
    """
    has_wanted_local_build = set()
    for version in releases:
        if version.local and version not in unwanted:
            has_wanted_local_build.add(Version(version.public))
    clauses = [f"!={version}" for version in unwanted if version not in has_wanted_local_build]
    return SpecifierSet(",".join(clauses))


def _without_gaps(catalogue: Catalogue, name: str, node: Node, lacking: list[Target]) -> SpecifierSet:
    """Rules out every release that lacks a wheel at once, since each round costs a resolution."""
    releases = catalogue.releases(name)
    gaps = [version for version in {node.version, *releases} if catalogue.lacking(name, version, node.targets)]
    usable = [version for version in node.specifier.filter(releases) if version not in gaps]
    if not usable:
        raise SetupError(
            "resolution_failed",
            f"No allowed release of {name} has every required wheel: {node.version} has none for {describe(lacking)}.",
            "Allow other releases, or leave those targets out with --platform and --python-version.",
        )
    oldest_usable = min(usable)
    clauses = []
    for version in gaps:
        if version > oldest_usable or version == node.version:
            clauses.append(f"!={version}")
    clauses.append(f">={oldest_usable.public}")
    return SpecifierSet(",".join(clauses))
