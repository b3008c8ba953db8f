"""Finds one lock's pins. Its targets get the same versions, and are split into groups only where they must be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from packaging.version import Version

from ..lockfile import Pin
from ..wheels.index import Index
from .catalogue import ApplicationCatalogue, Catalogue, MetadataCache
from .group import Group, Split
from .needs import Demand, Need, Unmet, allowed_by, named
from .requirements import Requirements
from .targets import Target, marker_for, targets_of, without


@dataclass
class Solution:
    targets: list[Target]  # that it serves
    left_out: dict[Unmet, list[Target]] = field(default_factory=dict)  # the others, by their cause
    pins: list[tuple[Pin, set[str]]] = field(default_factory=list)  # each with what brings it in
    stepped_back: list[str] = field(default_factory=list)
    runtime_lines: str = ""  # those that limit the runtime's version, in words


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
    direct = {requirement.name for _, requirement in wanted.roots}
    solution = Solution(list(targets))
    needs: dict[Pin, Need] = {}
    runtime: list[Demand] = []
    waiting = [list(targets)]
    while waiting:
        members = waiting.pop()
        shared = [pin for pin in needs if pin.name not in direct]  # so that the groups agree where they can
        versions = {}
        for pin, target in product([*shared, *preferred], members):
            if pin.applies(target.markers):
                versions[pin.name] = Version(pin.version)
        group = Group({target: wanted.on(target) for target in members}, catalogue)
        try:
            group.solve(versions, scratch)
        except Split as split:
            waiting += [without(members, split.targets), list(split.targets)]
            continue
        except Unmet as unmet:
            solution.left_out[unmet] = members
            solution.targets = without(solution.targets, members)
            if wanted.application and solution.targets:
                continue
            raise
        solution.stepped_back += group.notes
        for name, need in group.needs.items():
            pin = catalogue.pin(name, group.chosen[name])
            needs.setdefault(pin, Need(name)).on.update(need.on)
            needs[pin].via |= need.via
            if name == wanted.build:
                runtime += need.demands
            if not allowed_by(need.demands).contains(pin.version, prereleases=True):
                note = f"There is no {name} {group.chosen[name]}, so the nearest release, {pin.version}, is locked."
                solution.stepped_back.append(note)

    if not runtime:
        raise Unmet(f"{wanted.name} does not bring in {wanted.build}.", "Correct the requirements.")
    solution.runtime_lines = named(runtime)
    solution.pins = _with_markers(needs, solution.targets, wanted.build)
    return solution


def _with_markers(needs: Mapping[Pin, Need], served: Sequence[Target], build: str) -> list[tuple[Pin, set[str]]]:
    names = [pin.name for pin in needs]
    pins = []
    for pin in sorted(needs, key=lambda pin: (pin.name, Version(pin.version))):
        among = set(served)
        # The runtime's marker tells any other machine that this lock is not for it, and two pins must never both hold.
        if pin.name == build or names.count(pin.name) > 1:
            among.update(targets_of(build))
        pins.append((replace(pin, marker=marker_for(needs[pin].on, among)), needs[pin].via))
    return pins
