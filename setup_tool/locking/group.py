"""Finds one version of each package for a group of targets: resolve, check every target, narrow, and resolve again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import SetupError
from ..host.hardware import cuda_of_runtime, runtimes_for_cuda, tables
from ..packages import GPU_RUNTIME, nvidia_library
from .catalogue import Catalogue
from .entries import Entry, cuda_of_package
from .explain import Demand, demands_on, failure, named, unmet
from .pip_compile import Conflict, resolve
from .requirements import Requirements
from .targets import Target, describe

_ROUNDS = 25
_NO_RELEASE = SpecifierSet("<0")


@dataclass
class Need:
    name: str
    specifiers: dict[Target, SpecifierSet] = field(default_factory=dict)  # for each target that needs it
    via: set[str] = field(default_factory=set)

    @property
    def targets(self) -> list[Target]:
        return list(self.specifiers)

    @property
    def specifier(self) -> SpecifierSet:
        """What one release must meet to serve all the targets."""
        merged = SpecifierSet()
        for specifier in self.specifiers.values():
            merged &= specifier
        return merged

    def add(self, target: Target, specifier: SpecifierSet) -> None:
        self.specifiers[target] = specifier & self.specifiers.get(target, "")


def without_gaps(catalogue: Catalogue, need: Need) -> SpecifierSet:
    """Rules out every release that lacks a wheel at once, since each round costs a resolution."""
    releases = catalogue.releases(need.name)
    gaps = [version for version in releases if catalogue.lacking(need.name, version, need.targets)]
    oldest_usable = min(need.specifier.filter(set(releases) - set(gaps)))
    later_gaps = [version for version in gaps if version > oldest_usable]
    # `!=1.0` would rule out a wanted `1.0+cpu` too. That sorts higher, so its `1.0` can stay.
    with_a_wanted_local_build = {Version(each.public) for each in releases if each.local and each not in later_gaps}
    clauses = [f"!={version}" for version in later_gaps if version not in with_a_wanted_local_build]
    return SpecifierSet(",".join([*clauses, f">={oldest_usable.public}"]))


class Split(Exception):
    """These targets need other versions than the rest of the group."""

    def __init__(self, targets: Collection[Target]) -> None:
        self.targets = targets


class Unmet(Exception):
    """The requirements cannot be met on these targets."""

    def __init__(self, targets: Collection[Target], error: SetupError) -> None:
        self.targets = targets
        self.error = error


class Group:
    """`among` are all the targets of the lock. After `solve`, `needs` and `chosen` have the result."""

    def __init__(
        self, wanted: Requirements, targets: Sequence[Target], among: Sequence[Target], catalogue: Catalogue
    ) -> None:
        self.needs: dict[str, Need] = {}
        self.chosen: dict[str, Version] = {}
        self.notes: list[str] = []
        self._wanted, self._targets, self._among, self._catalogue = wanted, targets, among, catalogue
        self._entries = {target: wanted.on(target) for target in targets}
        self._limits: dict[str, SpecifierSet] = {}
        self._if_limits_fail: Split | Unmet | None = None

    def solve(self, preferred: Mapping[str, Version], scratch: Path) -> None:
        """Raises `Split` or `Unmet` where no one choice suits every target."""
        self.needs = self._needs_of_the_files()  # most causes show in those, at no cost of a resolution
        direct = list(self.needs)
        self._require_wheels()
        self._split_where_caps_differ(direct)
        for _ in range(_ROUNDS):
            self.chosen = self._resolve(preferred, scratch)
            self.needs = self._needs_of_the_choice()
            if self._step_back():  # first, since an older release may need other packages
                continue
            self._require_wheels()
            self._split_where_caps_differ(direct)
            if not self._agree_on_cuda():
                return
        raise failure(f"{self._wanted.name} was not resolved in {_ROUNDS} rounds.", "Narrow its ranges.")

    def lines_that_cap(self, name: str) -> str:
        """The lines that rule out the newest release of a package, in words."""
        if name not in self.needs:
            return ""
        newest = self._catalogue.newest(name, SpecifierSet(), []) or self.chosen[name]
        demands = self._demands(name, self.needs[name].targets[0])
        return named(name, [demand for demand in demands if not demand.specifier.contains(newest, prereleases=True)])

    def _needs_of_the_files(self) -> dict[str, Need]:
        needs: dict[str, Need] = {}
        for target, entries in self._entries.items():
            for entry in entries:
                if not entry.is_constraint:
                    needs.setdefault(entry.name, Need(entry.name)).add(target, entry.requirement.specifier)
        return self._constrained(needs)

    def _needs_of_the_choice(self) -> dict[str, Need]:
        needs: dict[str, Need] = {}
        for target, entries in self._entries.items():
            roots = [(entry.line.path.name, entry.requirement) for entry in entries if not entry.is_constraint]
            for name, node in self._catalogue.closure(roots, [target], self.chosen, {}, {}).items():
                need = needs.setdefault(name, Need(name))
                need.add(target, node.specifier)
                need.via |= node.via
        return self._constrained(needs)

    def _constrained(self, needs: dict[str, Need]) -> dict[str, Need]:
        for target, entries in self._entries.items():
            for entry in entries:
                if entry.is_constraint and entry.name in needs and target in needs[entry.name].specifiers:
                    needs[entry.name].add(target, entry.requirement.specifier)
        return needs

    def _resolve(self, preferred: Mapping[str, Version], scratch: Path) -> dict[str, Version]:
        """Keeps the `preferred` versions, but for those that take part in a conflict."""
        entries: list[Entry] = []
        for target in self._targets:
            entries += self._entries[target]
        kept = {}
        for name, version in preferred.items():
            if self._limits.get(name, SpecifierSet()).contains(version, prereleases=True):
                kept[name] = version
        while True:
            try:
                return resolve(entries, self._limits, kept, self._catalogue, self._targets, scratch)
            except Conflict as conflict:
                sides = self._sides_of(conflict)
                involved = {cause.name for cause in conflict.causes}
                for demand in sides:
                    involved.update([demand.entry.name, demand.parent or ""])
                if involved.isdisjoint(kept):
                    raise self._if_limits_fail or self._outcome_of(conflict.causes[0].name, sides) from None
                kept = {name: version for name, version in kept.items() if name not in involved}

    def _sides_of(self, conflict: Conflict) -> dict[Demand, list[Target]]:
        """The demands that pip could not meet together, each with the targets on which it holds."""
        name = conflict.causes[0].name
        newest: dict[str | None, Version | None] = {None: None}  # of each parent; its older releases failed alike
        for cause in conflict.causes:
            if cause.name == name and cause.parent and cause.parents_version:
                version = Version(cause.parents_version)
                newest[cause.parent] = max(version, newest.get(cause.parent) or version)
        sides: dict[Demand, list[Target]] = {}
        for target, entries in self._entries.items():
            for demand in demands_on(target, entries, conflict.tried, self._catalogue).get(name, []):
                if (demand.parent, demand.parents_version) in newest.items():
                    sides.setdefault(demand, []).append(target)
        return sides

    def _outcome_of(self, name: str, sides: Mapping[Demand, list[Target]]) -> Split | Unmet:
        """A conflict is everyone's only if each side of it holds on every target."""
        for targets in sides.values():
            if set(targets) != set(self._targets):
                return Split(targets)
        return Unmet(self._targets, unmet(name, list(sides), self._targets, self._among, self._catalogue))

    def _demands(self, name: str, target: Target) -> list[Demand]:
        versions = {each: [version] for each, version in self.chosen.items()}
        return demands_on(target, self._entries[target], versions, self._catalogue).get(name, [])

    def _step_back(self) -> bool:
        """Rules out each chosen release for which a better one exists. Says whether there was any."""
        before = dict(self._limits)
        for name, need in self.needs.items():
            version = self.chosen[name]
            lacking = self._catalogue.lacking(name, version, need.targets)
            if lacking and self._catalogue.newest(name, need.specifier, need.targets):
                where = describe(lacking, self._among)
                self.notes.append(f"Stepped back from {name} {version}: it has no wheel for {where}.")
                self._limit(name, without_gaps(self._catalogue, need))
                if len(lacking) < len(self._targets):
                    self._if_limits_fail = Split(lacking)
            elif self._stands_for_an_excluded_release(need, version):
                self._limit(name, SpecifierSet(f"!={version}"))
        return self._limits != before

    def _stands_for_an_excluded_release(self, need: Need, version: Version) -> bool:
        """Whether the catalogue lists, under this number, the wheels of a release that a `!=` rules out."""
        offers = self._catalogue.releases(need.name)[version]
        exclusions = [clause for clause in need.specifier if clause.operator == "!="]
        return any(not clause.contains(offers[0].version, prereleases=True) for clause in exclusions)

    def _limit(self, name: str, limit: SpecifierSet) -> None:
        self._limits[name] = limit & self._limits.get(name, "")

    def _require_wheels(self) -> None:
        """Raises for the package that fails on the most targets, or else for one that needs two versions."""
        unserved: dict[str, list[Target]] = {}
        for name, need in self.needs.items():
            if name in tables().other_builds:
                unserved[name] = need.targets
            elif not self._has_one_release(need):
                unserved[name] = [target for target in need.targets if not self._newest(need, target)]
        if not unserved:
            return
        name = max(unserved, key=lambda name: len(unserved[name]))
        if unserved[name]:
            raise self._unmet(self.needs[name], unserved[name])
        need = self.needs[name]
        alike = self._served_like_the_first(need)
        if len(alike) == len(self._targets):  # so a split would not help
            raise self._unmet(need, alike)
        raise Split(alike)

    def _has_one_release(self, need: Need) -> bool:
        if need.name in self.chosen:
            return not self._catalogue.lacking(need.name, self.chosen[need.name], need.targets)
        return self._catalogue.newest(need.name, need.specifier, need.targets) is not None

    def _newest(self, need: Need, target: Target) -> Version | None:
        return self._catalogue.newest(need.name, need.specifiers[target], [target])

    def _served_like_the_first(self, need: Need) -> list[Target]:
        newest = self._newest(need, need.targets[0])
        return [target for target in need.targets if self._newest(need, target) == newest]

    def _unmet(self, need: Need, unserved: list[Target]) -> Unmet:
        """The failure of those targets that ask the same of the package as the first does."""
        targets = [target for target in unserved if need.specifiers[target] == need.specifiers[unserved[0]]]
        demands = self._demands(need.name, targets[0])
        if need.name in tables().other_builds:
            message = f"{need.name} would overwrite ONNX Runtime, as another build of it: {named(need.name, demands)}."
            return Unmet(targets, failure(message, "Require onnxruntime there instead."))
        return Unmet(targets, unmet(need.name, demands, targets, self._among, self._catalogue))

    def _split_where_caps_differ(self, direct: Sequence[str]) -> None:
        """A cap under a marker holds no other target back, if it is on the runtime or a package that a file names."""
        if not self._wanted.application:
            return
        for name in direct:
            need = self.needs[name]
            releases = self._catalogue.releases(name)
            caps = {}
            for target, specifier in need.specifiers.items():
                caps[target] = max(specifier.filter(releases))
            lowest = min(caps.values())
            if lowest != max(caps.values()):
                raise Split([target for target, cap in caps.items() if cap == lowest])

    def _agree_on_cuda(self) -> bool:
        """Rules out the runtime's CUDA, or else the other one that a package such as PyTorch brings in.

        Two majors' cuDNN write the same files. Says whether there was anything to rule out.
        """
        if not self._wanted.application or GPU_RUNTIME not in self.needs:
            return False
        runtime, version = self.needs[GPU_RUNTIME], self.chosen[GPU_RUNTIME]
        ours = cuda_of_runtime(str(version))
        for name, need in self.needs.items():
            theirs = cuda_of_package(name, str(self.chosen[name]))
            if nvidia_library(name) not in ("cudnn", "cuda-runtime") or theirs is None or theirs == ours:
                continue
            if len(need.targets) < len(self._targets):
                raise Split(need.targets)
            their_lines = named(name, self._demands(name, need.targets[0]))
            our_lines = named(GPU_RUNTIME, self._demands(GPU_RUNTIME, need.targets[0]))
            message = f"One lock cannot hold CUDA {theirs} and CUDA {ours}: {their_lines}; {our_lines}."
            self._if_limits_fail = Unmet(self._targets, failure(message, "Choose releases for the same CUDA."))
            suitable = SpecifierSet(runtimes_for_cuda(theirs)) if theirs in tables().cuda else _NO_RELEASE
            if self._catalogue.newest(GPU_RUNTIME, runtime.specifier & suitable, runtime.targets):
                self.notes.append(f"Stepped back to {GPU_RUNTIME} for CUDA {theirs}: {their_lines}.")
                self._limit(GPU_RUNTIME, suitable)
            else:
                self.notes.append(f"Stepped back from what needs CUDA {theirs}, for {GPU_RUNTIME} {version}.")
                self._limit(name, _NO_RELEASE)
            return True
        return False
