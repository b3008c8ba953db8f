"""Finds one lock's pins. Its targets get the same versions, and are split into groups only where they must be."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from ..errors import SetupError
from ..lockfile.lock import Pin
from ..packages import canonical
from ..wheels.index import Index
from .application_catalogue import ApplicationCatalogue
from .closure import Catalogue, MetadataCache
from .explain import failure
from .group import Group, Split, Unmet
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
