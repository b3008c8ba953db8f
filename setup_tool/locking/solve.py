"""Finds one lock's pins. Its targets get the same versions, and are split into groups only where they must be.

pip-compile knows nothing of targets. So its choice is checked on each, a release that does not suit is hidden from
it, and it resolves again. Each round hides a release that was chosen, so that ends.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._plumbing.words import listed
from ..errors import SetupError
from ..host.hardware import cuda_of_runtime, runtimes_for_cuda, tables
from ..lockfile import Pin
from ..packages import GPU_RUNTIME, canonical, nvidia_library
from ..wheels.index import Index
from .catalogue import FROM_AN_ADDRESS, Catalogue, MetadataCache, has_only_source_code, only_indexes_for
from .entries import Entry, cuda_of_package
from .pip_compile import Conflict, Stubs, resolve
from .requirements import Requirements
from .targets import Target, describe, marker_for, targets_of, without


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
    catalogue = Catalogue(index, metadata, wanted)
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


class Split(Exception):
    """These targets need other versions than the rest of the group, or can have none."""

    def __init__(self, targets: Collection[Target]) -> None:
        self.targets = targets


class Group:
    """After `solve`, `needs` and `chosen` have the result, and `notes` say why newer releases were passed over."""

    def __init__(self, entries: Mapping[Target, Sequence[Entry]], catalogue: Catalogue) -> None:
        self.needs = needs_of(entries, {}, catalogue)
        self.chosen: dict[str, Version] = {}
        self.notes: list[str] = []
        self._entries, self._catalogue = entries, catalogue
        self._direct = list(self.needs)
        self._hidden: set[tuple[str, Version]] = set()
        self._if_hiding_fails: Split | Unmet | None = None

    def solve(self, preferred: Mapping[str, Version], scratch: Path) -> None:
        """Raises `Split` or `Unmet` where no one choice suits every target."""
        self._require_common_releases()  # most causes show in the files, at no cost of a resolution
        while True:
            self.chosen = self._resolve(preferred, scratch)
            versions = {name: [version] for name, version in self.chosen.items()}
            self.needs = needs_of(self._entries, versions, self._catalogue)
            if self._step_back():  # first, since an older release may need other packages
                continue
            self._require_common_releases()
            if not self._step_to_one_cuda():
                return

    def _resolve(self, preferred: Mapping[str, Version], scratch: Path) -> dict[str, Version]:
        """Keeps the `preferred` versions, but for those that take part in a conflict."""
        kept = dict(preferred.items() - self._hidden)
        while True:
            stubs = Stubs(self._catalogue, list(self._entries), self._hidden)
            try:
                return resolve(self._entries, kept, stubs, scratch)
            except Conflict as conflict:
                need = needs_of(self._entries, stubs.made, self._catalogue).get(conflict.name, Need(conflict.name))
                for demands in need.on.values():  # without those of releases that pip gave up before the conflict
                    demands[:] = [each for each in demands if each.version in (None, conflict.parents.get(each.by))]
                involved = conflict.involved | {demand.entry.name for demand in need.demands}
            if involved.isdisjoint(kept):
                raise self._if_hiding_fails or self._obstacle(need)
            for name in involved:
                kept.pop(name, None)

    def _step_back(self) -> bool:
        """Hides each chosen release for which a better one exists. Says whether there was any."""
        for name, need in self.needs.items():
            version, allowed = self.chosen[name], allowed_by(need.demands)
            releases = self._catalogue.releases(name)
            lacking = self._catalogue.lacking(name, version, need.on)
            if lacking and self._catalogue.newest(name, allowed, need.on):
                self.notes.append(f"Stepped back from {name} {version}: it has no wheel for {describe(lacking)}.")
                self._if_hiding_fails = Split(lacking)
                for other in releases:  # all at once, since each round costs a resolution
                    if self._catalogue.lacking(name, other, need.on):
                        self._hidden.add((name, other))
            stand_in = releases[version][0].version  # another, where only the runtime's other build has this number
            for clause in allowed:
                if clause.operator == "!=" and not clause.contains(stand_in, prereleases=True):
                    self._hidden.add((name, version))
        return not self._hidden.isdisjoint(self.chosen.items())

    def _require_common_releases(self) -> None:
        for name, need in self.needs.items():
            if name in tables().other_builds:
                self._split_unless_on_all(need)
                message = f"{name} would overwrite ONNX Runtime, as another build of it: {named(need.demands)}."
                raise Unmet(message, "Require onnxruntime there instead.")
            if not self._catalogue.newest(name, allowed_by(need.demands), need.on):
                raise self._obstacle(need)
        if not self._catalogue.is_an_applications:
            return
        # A cap under a marker holds no other target back, if it is on the runtime or a package that a file names.
        for name in self._direct:
            caps = {}
            for target, demands in self.needs[name].on.items():
                caps[target] = max(allowed_by(demands).filter(self._catalogue.releases(name)))
            if len(set(caps.values())) > 1:
                raise Split(_having(caps, min(caps.values())))

    def _obstacle(self, need: Need) -> Split | Unmet:
        """A package's trouble is the whole group's only if each target could get the same, and asks the same."""
        allowed, newest = {}, {}
        for target, demands in need.on.items():
            allowed[target] = allowed_by(demands)
            newest[target] = self._catalogue.newest(need.name, allowed[target], [target])
        for target in _having(newest, None) or need.on:  # those that can get nothing are split off first
            for alike in (_having(newest, newest[target]), _having(allowed, allowed[target])):
                if len(alike) < len(self._entries):
                    return Split(alike)
        return why_unmet(need, self._catalogue)

    def _split_unless_on_all(self, need: Need) -> None:
        if len(need.on) < len(self._entries):
            raise Split(need.on)

    def _step_to_one_cuda(self) -> bool:
        """Hides the runtime's CUDA, or else the other one that a package such as PyTorch brings in.

        Two majors' cuDNN write the same files. Says whether there was anything to hide.
        """
        if not self._catalogue.is_an_applications or GPU_RUNTIME not in self.needs:
            return False
        runtime, version = self.needs[GPU_RUNTIME], self.chosen[GPU_RUNTIME]
        ours = cuda_of_runtime(str(version))
        for name, need in self.needs.items():
            theirs = cuda_of_package(name, str(self.chosen[name]))
            if nvidia_library(name) not in ("cudnn", "cuda-runtime") or theirs is None or theirs == ours:
                continue
            self._split_unless_on_all(need)
            message = f"One lock cannot hold CUDA {theirs} and CUDA {ours}: {named(need.demands)}"
            self._if_hiding_fails = Unmet(f"{message}; {named(runtime.demands)}.", "Choose releases for the same CUDA.")
            suitable = SpecifierSet(runtimes_for_cuda(theirs) if theirs in tables().cuda else "<0")
            if self._catalogue.newest(GPU_RUNTIME, suitable & allowed_by(runtime.demands), runtime.on):
                self.notes.append(f"Stepped back to {GPU_RUNTIME} for CUDA {theirs}: {named(need.demands)}.")
                for release in self._catalogue.releases(GPU_RUNTIME):
                    if cuda_of_runtime(str(release)) != theirs:
                        self._hidden.add((GPU_RUNTIME, release))
            else:
                self.notes.append(f"Stepped back from what needs CUDA {theirs}, for {GPU_RUNTIME} {version}.")
                self._hidden.update(product([name], self._catalogue.releases(name)))
            return True
        return False


def _having(values: Mapping[Target, object], value: object) -> list[Target]:
    return [target for target in values if values[target] == value]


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
