"""What each lock is made from, and for which targets."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..host.hardware import cuda_of_runtime
from ..lockfile.lock import BUILD_OF_LOCK, GRAPH_LOCK, REQUIRED_LOCKS, Lock, Pin, digest
from ..packages import CPU_RUNTIME, GPU_RUNTIME, nvidia_library
from .entries import Entry, invalid
from .export import Export
from .requirements import Requirements
from .runtime import cuda_of_package
from .targets import Target, describe, narrowed, targets_of


@dataclass(frozen=True)
class Recipe:
    name: str
    wanted: Requirements
    targets: list[Target]
    narrowing: list[str]  # the platforms and Pythons that were named
    out_of_scope: Sequence[Target] = ()  # what the application itself rules out, as with `requires-python`

    def stamp(self, pins: Sequence[Pin]) -> str:
        """A digest that ties a lock's pins to what they were made from."""
        parts = [self.wanted.digest(), *sorted(self.narrowing), digest(pins, {})]
        parts += sorted(str(entry.requirement) for entry in self.wanted.entries if _is_not_in_the_digest(entry))
        parts += map(str, self.out_of_scope)
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]

    def matches(self, lock: Lock) -> bool:
        return lock.noted("inputs") == [self.stamp(lock.pins)]


def _is_not_in_the_digest(entry: Entry) -> bool:
    return entry.is_outside_dependencies or (entry.is_constraint and entry.requirement.marker is not None)


def recipes_in(
    folder: Path, application: Path | None, narrowing: list[str], export: Export | None = None
) -> list[Recipe]:
    """One for each requirements file in the folder, the CPU's first."""
    recipes = []
    for name, build in BUILD_OF_LOCK.items():
        path = folder / f"{name}.txt"
        if name not in REQUIRED_LOCKS and not path.is_file():
            continue
        if name == GRAPH_LOCK and application:  # its packages never meet the application's
            continue
        wanted = Requirements(build, path, application, export)
        if export and build == GPU_RUNTIME and (name not in REQUIRED_LOCKS or _has_another_cuda(export)):
            wanted.free_the_runtime()
        # A marker on the runtime limits the whole lock, as it must for CUDA 12, which has no build for aarch64.
        candidates = [target for target in narrowed(build, narrowing) if not wanted.excludes(target)]
        targets = _in_scope(wanted, candidates, must_have_any=name == "cpu")
        if targets:
            out_of_scope = [target for target in candidates if target not in targets]
            recipes.append(Recipe(name, wanted, targets, narrowing, out_of_scope))
        elif name in REQUIRED_LOCKS:
            recipes.append(without_application(name, folder))
    return recipes


def _has_another_cuda(export: Export) -> bool:
    """Whether a package such as PyTorch brings in another CUDA than the GPU build of the locked CPU build has."""
    versions = {entry.name: str(entry.version) for entry in export.entries if not entry.is_constraint}
    theirs = {cuda_of_package(name, version) for name, version in versions.items() if nvidia_library(name) == "cudnn"}
    if GPU_RUNTIME in versions or CPU_RUNTIME not in versions:
        return False
    return bool(theirs - {cuda_of_runtime(versions[CPU_RUNTIME])})


def without_application(name: str, folder: Path) -> Recipe:
    """For a lock that every folder must have, and that no target can use, as in an application only for Macs."""
    build = BUILD_OF_LOCK[name]
    return Recipe(name, Requirements(build, folder / f"{name}.txt"), targets_of(build), [])


def _in_scope(wanted: Requirements, candidates: list[Target], *, must_have_any: bool) -> list[Target]:
    targets = candidates
    for scope in wanted.scopes:
        allowed = [target for target in targets if target.machine in scope.machines]
        if must_have_any and targets and not allowed:
            raise invalid(
                f"{scope.line} allows none of the targets: {describe(targets)}.",
                "Widen it, or choose others with --python-version and --platform. `all` stands for every one.",
            )
        targets = allowed
    return targets
