"""Finds one lock's pins: resolve, check the result on every target, narrow what failed, and resolve again."""

from collections.abc import Collection, Iterator, Sequence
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
    targets: set[Target] = field(default_factory=set)
    via: set[str] = field(default_factory=set)


def solve(
    wanted: Requirements, targets: Sequence[Target], preferred: Sequence[Pin], index: Index, scratch: Path
) -> Solution:
    """Of the `preferred` pins of one package, the last that applies is kept if it still fits."""
    build = targets[0].build
    notes: list[str] = []
    uses: dict[Pin, _Use] = {}
    for group in _with_the_same_indexes(targets, index):
        catalogue = Catalogue(index, group[0].markers)
        versions = {}
        for pin in [*uses, *preferred]:  # so that the groups agree on what they share
            if any(pin.applies(target.markers) for target in group):
                versions[pin.name] = Version(pin.version)
        for name, node in _solve_group(wanted, group, versions, catalogue, notes, scratch).items():
            use = uses.setdefault(catalogue.pin(name, node.version), _Use())
            use.targets |= node.targets
            use.via |= node.via
    pins = []
    for pin in sorted(uses, key=lambda pin: (pin.name, Version(pin.version))):
        everywhere = list(targets)
        if pin.name == build:  # the runtime's marker tells any other machine that this lock is not for it
            everywhere = list(dict.fromkeys([*targets_of(build), *targets]))
        pins.append((replace(pin, marker=marker_for(uses[pin].targets, everywhere)), uses[pin].via))
    return Solution(pins, notes)


def _with_the_same_indexes(targets: Sequence[Target], index: Index) -> list[list[Target]]:
    """A source with a marker gives a package another index on some targets, and so maybe another version."""
    routes = [route for route in index.sources.routes if route.is_binding]
    groups: dict[tuple[bool, ...], list[Target]] = {}
    for target in targets:
        groups.setdefault(tuple(route.applies(target.markers) for route in routes), []).append(target)
    return list(groups.values())


def _solve_group(
    wanted: Requirements,
    targets: Sequence[Target],
    preferred: dict[str, Version],
    catalogue: Catalogue,
    notes: list[str],
    scratch: Path,
) -> dict[str, Node]:
    build, limits = targets[0].build, dict(wanted.limits)
    catalogue.releases(build)  # an unreachable index gets our message, not pip's
    for _ in range(_ROUNDS):
        preferred = {name: v for name, v in preferred.items() if limits.get(name, SpecifierSet()).contains(v, True)}
        chosen = resolve(wanted, limits, preferred, catalogue, targets, scratch)
        nodes = catalogue.closure(wanted.roots, targets, chosen, preferred, limits)
        narrower = dict(_objections(catalogue, nodes, limits, notes))
        if not narrower:
            break
        limits |= {name: limit & limits.get(name, "") for name, limit in narrower.items()}
    if narrower or build not in nodes:
        problem = f"cannot be met for {', '.join(narrower)}" if narrower else f"does not bring in {build}"
        raise SetupError("resolution_failed", f"{wanted.name} {problem}.", "Correct the requirements.")
    return nodes


def _objections(
    catalogue: Catalogue, nodes: dict[str, Node], limits: dict[str, SpecifierSet], notes: list[str]
) -> Iterator[tuple[str, SpecifierSet]]:
    for name, node in nodes.items():
        if not node.specifier.contains(node.version, prereleases=True):
            yield name, node.specifier
        elif lacking := catalogue.lacking(name, node.version, node.targets):
            notes.append(f"Stepped back from {name} {node.version}: it has no wheel for {describe(lacking)}.")
            yield name, _without_gaps(catalogue, name, node, lacking)
        elif catalogue.index.sources.strategy == "unsafe-first-match":
            outranked = _outranked(catalogue, name, node, node.specifier & limits.get(name, ""))
            if node.version in outranked:
                yield name, _without(outranked, catalogue.releases(name))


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
    """`!=1.0` would rule out a wanted `1.0+cpu` too. That sorts higher, so its `1.0` can stay."""
    with_builds = {Version(version.public) for version in releases if version.local and version not in unwanted}
    return SpecifierSet(",".join(f"!={version}" for version in unwanted if version not in with_builds))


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
    excluded = [f"!={version}" for version in gaps if version > min(usable) or version == node.version]
    return SpecifierSet(",".join([*excluded, f">={min(usable).public}"]))
