"""Finds one lock's pins: resolve, check the result on every target, narrow what failed, and resolve again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


def solve(
    wanted: Requirements, targets: Sequence[Target], preferred: dict[str, Version], index: Index, scratch: Path
) -> Solution:
    build, limits, catalogue = targets[0].build, dict(wanted.limits), Catalogue(index)
    notes: list[str] = []
    catalogue.releases(build)  # an unreachable index gets our message, not pip's
    for _ in range(_ROUNDS):
        preferred = {name: v for name, v in preferred.items() if limits.get(name, SpecifierSet()).contains(v, True)}
        chosen = resolve(wanted, limits, preferred, index, scratch)
        nodes = catalogue.closure(wanted.roots, targets, chosen, preferred, limits)
        narrower = dict(_objections(catalogue, nodes, notes))
        if not narrower:
            break
        limits |= {name: limit & limits.get(name, "") for name, limit in narrower.items()}
    if narrower or build not in nodes:
        problem = f"cannot be met for {', '.join(narrower)}" if narrower else f"does not bring in {build}"
        raise SetupError("resolution_failed", f"{wanted.name} {problem}.", "Correct the requirements.")
    markers = {name: marker_for(node.targets, targets) for name, node in nodes.items()}
    # The runtime's marker tells any other machine that this lock is not for it.
    markers[build] = marker_for(nodes[build].targets, list(dict.fromkeys([*targets_of(build), *targets])))
    pins = [(catalogue.pin(name, node.version, markers[name]), node.via) for name, node in sorted(nodes.items())]
    return Solution(pins, notes)


def _objections(catalogue: Catalogue, nodes: dict[str, Node], notes: list[str]) -> Iterator[tuple[str, SpecifierSet]]:
    for name, node in nodes.items():
        if not node.specifier.contains(node.version, prereleases=True):
            yield name, node.specifier
        elif lacking := catalogue.lacking(name, node.version, node.targets):
            notes.append(f"Stepped back from {name} {node.version}: it has no wheel for {describe(lacking)}.")
            yield name, _without_gaps(catalogue, name, node, lacking)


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
