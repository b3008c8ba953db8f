"""The releases on offer, and their dependencies under each target's markers."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import SetupError
from ..lockfile import Pin
from ..packages import canonical
from ..wheels.index import Index, Offer
from .entries import as_build
from .releases import read_hash, read_metadata, served
from .targets import Target, describe

# The Requires-Dist lines of each wheel that was read, by its address. One run's locks share it.
MetadataCache = dict[str, list[str]]
# Stands for a dependency on an address, which no release of an index meets.
FROM_AN_ADDRESS = SpecifierSet("<0.dev0")


@dataclass
class Node:
    version: Version
    via: set[str] = field(default_factory=set)
    specifier: SpecifierSet = field(default_factory=SpecifierSet)  # all that is asked of it


class Catalogue:
    """The releases on offer, and what each requires."""

    def __init__(self, index: Index, metadata: MetadataCache | None = None) -> None:
        self.index = index
        self._metadata = {} if metadata is None else metadata
        self._releases: dict[str, dict[Version, list[Offer]]] = {}
        self._wheels: dict[tuple[str, Version, Target], Offer | None] = {}
        self._platforms_wheel: dict[tuple[str, Version, str], Offer] = {}

    def releases(self, name: str) -> dict[Version, list[Offer]]:
        """Newest first, without yanked wheels."""
        if name not in self._releases:
            self._releases[name] = dict(sorted(self._listed(name).items(), reverse=True))
        return self._releases[name]

    def wheel(self, name: str, version: Version, target: Target) -> Offer | None:
        key = name, version, target
        if key not in self._wheels:
            self._wheels[key] = target.best(self.releases(name).get(version, []))
        return self._wheels[key]

    def lacking(self, name: str, version: Version, targets: Collection[Target]) -> list[Target]:
        return [target for target in targets if not self.wheel(name, version, target)]

    def newest(self, name: str, allowed: SpecifierSet, targets: Collection[Target]) -> Version | None:
        """The newest allowed release that has a wheel for each of the targets."""
        complete = (version for version in self.releases(name) if not self.lacking(name, version, targets))
        return next(iter(allowed.filter(complete)), None)

    def pin(self, name: str, version: Version) -> Pin:
        offers = self.releases(name)[version]
        hashes = frozenset(read_hash(self.index, offer) for offer in offers)
        return Pin(name, str(offers[0].version), hashes, origin="the index")

    def requires(self, name: str, version: Version, target: Target) -> dict[str, list[Requirement]]:
        """A release's requirements on a target, without markers, by the extra that adds them; "" is for no extra."""
        offer = self.wheel(name, version, target)
        if offer is None:
            return {}
        # One wheel is read for each platform, since a release's wheels can differ in what they require.
        offer = self._platforms_wheel.setdefault((name, version, target.platform), offer)
        by_extra: dict[str, list[Requirement]] = {}
        for line in self._declared(name, offer):
            for extra, requirement in _evaluated(line, target):
                by_extra.setdefault(extra, []).append(requirement)
        return by_extra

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
                if name not in nodes:
                    allowed = requirement.specifier & limits.get(name, "")
                    nodes[name] = Node(chosen.get(name) or self._pick(name, allowed, preferred.get(name), target))
                node = nodes[name]
                node.via.add(by)
                node.specifier &= requirement.specifier
                for extra in ("", *sorted(map(canonical, requirement.extras))):
                    if (name, extra) not in seen:
                        seen.add((name, extra))
                        waiting += [(name, each) for each in self.requires(name, node.version, target).get(extra, [])]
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

    def _listed(self, name: str) -> dict[Version, list[Offer]]:
        found: dict[Version, list[Offer]] = {}
        for offer in served(self.index, name):
            offers = found.setdefault(offer.version, [])
            if not offer.link.is_yanked:
                offers.append(offer)
        return found

    def _declared(self, name: str, offer: Offer) -> list[str]:
        if offer.url not in self._metadata:
            fields, _ = parse_email(read_metadata(self.index, offer))
            self._metadata[offer.url] = fields.get("requires_dist", [])
        return self._metadata[offer.url]


@cache
def _evaluated(line: str, target: Target) -> list[tuple[str, Requirement]]:
    """A Requires-Dist line as it holds on a target: once for each extra that adds it, or once with ""."""
    with suppress(ValueError, KeyError):  # pip ignores metadata that it cannot parse, too
        requirement = Requirement(line.strip())
        marker = requirement.marker
        requirement.marker = None
        if requirement.url:  # an index may have a stranger's package of that name
            requirement.url = None
            requirement.specifier = FROM_AN_ADDRESS
        requirement = as_build(requirement, target.build)
        if marker is None or marker.evaluate(target.markers | {"extra": ""}):
            return [("", requirement)]
        found = []
        for word in set(re.findall(r'"([^"]+)"', str(marker))):
            if marker.evaluate(target.markers | {"extra": word}):
                found.append((canonical(word), requirement))
        return found
    return []
