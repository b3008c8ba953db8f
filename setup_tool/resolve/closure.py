"""Follows dependencies under every target's markers. A resolver follows them for its own platform only."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..environment.neighbours import requirements
from ..errors import SetupError
from ..lockfile.lock import Pin
from ..packages import RUNTIMES, canonical
from ..wheels.index import Index, Offer
from ..wheels.metadata import read_hash, read_metadata
from ..wheels.ranks import served
from .targets import Target, describe


@dataclass
class Node:
    version: Version
    targets: set[Target] = field(default_factory=set)  # that need it
    via: set[str] = field(default_factory=set)
    specifier: SpecifierSet = field(default_factory=SpecifierSet)  # all that is asked of it


class Catalogue:
    """The releases on offer, and what each requires. A package's index can depend on the `markers`."""

    def __init__(self, index: Index, markers: Mapping[str, str]) -> None:
        self.index, self.markers = index, markers
        self._releases: dict[str, dict[Version, list[Offer]]] = {}
        self._metadata: dict[tuple[str, Version, str], str] = {}
        self.read_metadata = cache(partial(read_metadata, index))

    def releases(self, name: str) -> dict[Version, list[Offer]]:
        """Newest first, without yanked wheels."""
        if name not in self._releases:
            found: dict[Version, list[Offer]] = {}
            for offer in sorted(served(self.index, name, self.markers), key=lambda offer: offer.version, reverse=True):
                found.setdefault(offer.version, []).extend([] if offer.link.is_yanked else [offer])
            self._releases[name] = found
        return self._releases[name]

    def lacking(self, name: str, version: Version, targets: Collection[Target]) -> list[Target]:
        return [target for target in targets if not target.best(self.releases(name).get(version, []))]

    def pin(self, name: str, version: Version) -> Pin:
        hashes = frozenset(read_hash(self.index, offer) for offer in self.releases(name)[version])
        return Pin(name, str(version), hashes, origin="the index")

    def closure(
        self,
        roots: Sequence[tuple[str, Requirement]],
        targets: Sequence[Target],
        chosen: Mapping[str, Version],
        preferred: Mapping[str, Version],
        limits: Mapping[str, SpecifierSet],
    ) -> dict[str, Node]:
        """Everything that `roots` need. What the resolver has not `chosen` gets its `preferred` or newest release."""
        nodes: dict[str, Node] = {}
        for target in targets:
            markers, seen = target.markers, set()
            waiting = [(by, each) for by, each in roots if not each.marker or each.marker.evaluate(markers)]
            while waiting:
                by, requirement = waiting.pop()
                name = canonical(requirement.name)
                extras = sorted(requirement.extras)
                if name in RUNTIMES and name != target.build:  # either build serves
                    name, extras = target.build, []
                if name not in nodes:
                    allowed = requirement.specifier & limits.get(name, "")
                    nodes[name] = Node(chosen.get(name) or self._pick(name, allowed, preferred.get(name), target))
                node = nodes[name]
                node.targets.add(target)
                node.via.add(by)
                node.specifier &= requirement.specifier
                for extra in ("", *extras):
                    if (name, extra) not in seen:
                        seen.add((name, extra))
                        metadata = self.metadata_of(name, node.version, target)
                        waiting += [(name, each) for each in requirements(metadata, markers, extra)]
        return nodes

    def _pick(self, name: str, allowed: SpecifierSet, preferred: Version | None, target: Target) -> Version:
        for version in sorted(allowed.filter(self.releases(name)), key=lambda version: version != preferred):
            if not self.lacking(name, version, [target]):
                return version
        raise SetupError(
            "wheel_missing",
            f"No release of {name}{allowed} has a wheel for {describe([target])}, which needs it.",
            "Check the index, or the requirement that brings it in.",
        )

    def metadata_of(self, name: str, version: Version, target: Target) -> str:
        """From one wheel for each platform, since a release's wheels can differ in what they require."""
        key = name, version, target.platform
        if key not in self._metadata and (offer := target.best(self.releases(name).get(version, []))):
            self._metadata[key] = self.read_metadata(offer)
        return self._metadata.get(key, "")
