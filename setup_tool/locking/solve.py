"""Finds one lock's pins. Its targets get the same versions, and are split into groups only where they must be."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from ..errors import SetupError
from ..lockfile import Pin
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, canonical
from ..project.tools import PIPENV
from ..wheels.index import Index, Offer
from .catalogue import Catalogue, MetadataCache
from .entries import Entry, with_cuda_libraries
from .explain import failure
from .group import Group, Split, Unmet
from .releases import has_only_source_code, with_these_hashes
from .requirements import Requirements
from .targets import Target, marker_for, targets_of


@dataclass(frozen=True)
class Solution:
    pins: list[tuple[Pin, set[str]]]  # each with what brings it in
    stepped_back: list[str]
    targets: list[Target]  # that it serves
    left_out: dict[SetupError, list[Target]]  # the others, by their cause
    runtime_lines: str  # the user's lines that keep the runtime from its newest release, if any do


@dataclass
class _Use:
    """The targets that need a pin, and what brings it in."""

    targets: set[Target] = field(default_factory=set)
    via: set[str] = field(default_factory=set)


def solve(
    wanted: Requirements,
    targets: Sequence[Target],
    preferred: Sequence[Pin],
    index: Index,
    scratch: Path,
    metadata: MetadataCache | None = None,
) -> Solution:
    """The pins for these targets. Of one package's `preferred` pins, the last that applies is kept if it still fits.

    An application's lock leaves out the targets on which its requirements cannot be met, unless that is all of them.
    """
    catalogue = ApplicationCatalogue(index, metadata, wanted) if wanted.application else Catalogue(index, metadata)
    direct = {canonical(requirement.name) for _, requirement in wanted.roots}
    notes: list[str] = []
    uses: dict[Pin, _Use] = {}
    left_out: dict[SetupError, list[Target]] = {}
    runtime_lines = ""
    waiting = [list(targets)]
    while waiting:
        members = waiting.pop()
        if not members:
            continue
        shared = [pin for pin in uses if pin.name not in direct]  # so that the groups agree where they can
        group = Group(wanted, members, targets, catalogue)
        try:
            group.solve(_versions_for(members, [*shared, *preferred]), scratch)
        except Split as split:
            rest = _without(members, split.targets)
            waiting.append(rest)
            waiting.append(_without(members, rest))
        except Unmet as unmet:
            if not wanted.application:
                raise unmet.error from None
            left_out[unmet.error] = list(unmet.targets)
            waiting.append(_without(members, unmet.targets))
        else:
            notes += group.notes
            notes += _add_pins(group, catalogue, uses)
            runtime_lines = runtime_lines or group.lines_that_cap(targets[0].build)

    if left_out and not uses:
        raise list(left_out)[-1]  # the earlier ones would have cost only some targets
    if not any(pin.name == targets[0].build for pin in uses):
        raise failure(f"{wanted.name} does not bring in {targets[0].build}.", "Correct the requirements.")
    served = list(targets)
    for lost in left_out.values():
        served = _without(served, lost)
    return Solution(_with_markers(uses, served), notes, served, left_out, runtime_lines)


def _without(targets: Sequence[Target], others: Collection[Target]) -> list[Target]:
    return [target for target in targets if target not in others]


def _add_pins(group: Group, catalogue: Catalogue, uses: dict[Pin, _Use]) -> list[str]:
    """Adds a group's pins to `uses`. Returns a note for each build that stands in for a release that it lacks."""
    notes = []
    for name, need in group.needs.items():
        pin = catalogue.pin(name, group.chosen[name])
        if not need.specifier.contains(pin.version, prereleases=True):
            notes.append(f"There is no {name} {group.chosen[name]}, so the nearest release, {pin.version}, is locked.")
        use = uses.setdefault(pin, _Use())
        use.targets.update(need.targets)
        use.via |= need.via
    return notes


def _with_markers(uses: dict[Pin, _Use], served: Sequence[Target]) -> list[tuple[Pin, set[str]]]:
    build = served[0].build
    every_target = list(dict.fromkeys([*targets_of(build), *served]))
    names = [pin.name for pin in uses]
    pins = []
    for pin in sorted(uses, key=lambda pin: (pin.name, Version(pin.version))):
        # The runtime's marker tells any other machine that this lock is not for it, and two pins must never both hold.
        if pin.name == build or names.count(pin.name) > 1:
            marker = marker_for(uses[pin].targets, every_target)
        else:
            marker = marker_for(uses[pin].targets, served)
        pins.append((replace(pin, marker=marker), uses[pin].via))
    return pins


def _versions_for(targets: Sequence[Target], pins: Sequence[Pin]) -> dict[str, Version]:
    """For each package, the version of its last pin that applies to one of the targets."""
    versions = {}
    for pin in pins:
        if any(pin.applies(target.markers) for target in targets):
            versions[pin.name] = Version(pin.version)
    return versions


class ApplicationCatalogue(Catalogue):
    """Each release of the GPU build requires its CUDA's libraries, and each build has the other's version numbers.

    A patch release is often published for one build only. There is no onnxruntime-gpu 1.22.1, so that number stands
    for the nearest release of the series, 1.22.0, and every requirement that 1.22.1 meets is met.
    """

    def __init__(self, index: Index, metadata: MetadataCache | None, wanted: Requirements) -> None:
        super().__init__(index, metadata)
        self._wanted = wanted
        roots = [entry for entry in wanted.entries if entry.is_kept and not entry.is_constraint]
        self._exported = {entry.name for entry in roots if any(map(entry.holds_on, targets_of(CPU_RUNTIME)))}

    def _listed(self, name: str) -> dict[Version, list[Offer]]:
        own = self._allowed(name)
        if name not in RUNTIMES:
            return own
        other = CPU_RUNTIME if name == GPU_RUNTIME else GPU_RUNTIME
        usable = [version for version, offers in own.items() if offers and not version.is_prerelease]
        for version in self._allowed(other):
            nearest = _nearest_in_series(version, usable)
            if nearest and version not in own and not version.is_prerelease:
                own[version] = own[nearest]
        return own

    def _allowed(self, name: str) -> dict[Version, list[Offer]]:
        """Where the application's file has a package's hashes, they say which index it comes from."""
        found: dict[Version, list[Offer]] = {}
        pins = {entry.version: entry for entry in self._wanted.entries if entry.name == name and entry.has_a_source}
        for entry in pins.values():
            for offer in self._wheels_of(entry):
                found.setdefault(offer.version, []).append(offer)
        return found if pins else super()._listed(name)

    def _wheels_of(self, entry: Entry) -> list[Offer]:
        offers = with_these_hashes(self.index, entry.name, entry.version, entry.hashes)
        if not offers and not entry.version:
            message = f"The runtime needs {entry.name}, which {entry.line.path.name} has from a folder or an address."
            raise failure(message, "Put its wheel into a folder, as `pip wheel` does, and add --wheelhouse.")
        if not offers and not has_only_source_code(self.index, entry.name, entry.requirement.specifier):
            fix = "Name the index that they came from: with --index-url, or in pip's or uv's configuration."
            raise failure(f"No index has the wheels that were locked for {entry}.", fix)
        return offers

    def _declared(self, name: str, offer: Offer) -> list[str]:
        declared = super()._declared(name, offer)
        if name == GPU_RUNTIME:
            return with_cuda_libraries(declared, str(offer.version))
        export = self._wanted.export
        if export and export.tool is not PIPENV and name in self._exported and name != CPU_RUNTIME:
            return list(self._as_the_tool_has_them(declared))  # Pipenv locks only for the platform that it runs on
        return declared

    def _as_the_tool_has_them(self, declared: list[str]) -> Iterator[str]:
        """The requirements without their ranges, and without the packages that the tool has overridden or left out."""
        for line in declared:
            name = canonical(re.split(r"[^\w.-]", line.strip())[0])
            if name in RUNTIMES:
                yield line
            elif name in self._exported:
                yield name + "".join(line.partition(";")[1:])


def _nearest_in_series(version: Version, releases: list[Version]) -> Version | None:
    """The last earlier patch release, so that a cap still holds; or else the first later one."""
    series = [release for release in releases if release.release[:2] == version.release[:2]]
    earlier = [release for release in series if release < version]
    if earlier:
        return max(earlier)
    return min(series, default=None)
