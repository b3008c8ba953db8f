"""A plan, what the planners for both placements share, and the packages that must stay for another's sake. Pure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._plumbing.words import count, quoted
from ...environment.advice import how_to_reinstall
from ...environment.contents import Contents
from ...environment.dependencies import Neighbours
from ...environment.inventory import Distribution, Inventory
from ...environment.overlays import Overlay
from ...lockfile import Lock, Pin, digest
from ...messages import Note, Reason
from ...packages import CPU_RUNTIME, CUDA_LIBRARIES, RUNTIMES, left_out, nvidia_library
from ...versions import same_version


@dataclass(frozen=True)
class Hold:
    package: Distribution
    instead_of: Pin
    why: str
    is_expected: bool = False  # a guest leaves its host's packages alone, and need not say so


def find_holds(
    contents: Contents, lock: Lock, pins: Sequence[Pin], outgoing: Collection[str], exact: bool
) -> dict[str, Hold]:
    """`outgoing` names what the lock would replace: its requirements count only once it is held itself.

    Unless the lock is to be followed `exact`ly, what others installed is held too, the runtime itself aside.
    """
    held: dict[str, Hold] = {}
    while True:  # each new hold can bring another
        ignoring, before = set(outgoing) - set(held), len(held)
        for pin in pins:
            for package in _others_in_place_of(pin, lock, contents.inventory):
                if package.name in held:
                    continue
                why = _objection(package, pin, contents.neighbours, ignoring)
                other_library = _held_library(held)
                if why:
                    held[package.name] = Hold(package, pin, why)
                elif other_library and nvidia_library(pin.name):  # NVIDIA tests its libraries as a set
                    held[package.name] = Hold(package, pin, other_library.why, other_library.is_expected)
                elif not (exact or package.ours or pin == lock.runtime):
                    held[package.name] = Hold(package, pin, f"{package.installed_by} installed {package}", True)
        if len(held) == before:
            return held


def cudnn_hold(contents: Contents, lock: Lock, pins: Sequence[Pin], outgoing: Collection[str]) -> dict[str, Hold]:
    """Someone else's cuDNN for an older CUDA has the same file names as the lock's, and serves in its place."""
    cudnn = contents.libraries(lock.cuda_major).get("cudnn")
    theirs = contents.package_of(cudnn) if cudnn else None
    if theirs is None:
        return {}
    for pin in pins:
        if nvidia_library(pin.name) != "cudnn" or pin.name == theirs.name:
            continue
        demands = contents.neighbours.demands(theirs.name, outgoing)
        if demands:
            return {theirs.name: Hold(theirs, pin, str(demands[0]))}
        if not theirs.ours:
            return {theirs.name: Hold(theirs, pin, f"{theirs.installed_by} installed it")}
    return {}


def _held_library(held: Mapping[str, Hold]) -> Hold | None:
    return next((hold for name, hold in held.items() if nvidia_library(name)), None)


def _others_in_place_of(pin: Pin, lock: Lock, inventory: Inventory) -> list[Distribution]:
    present = list(filter(None, [inventory.get(pin.name)]))
    if pin == lock.runtime:
        present = inventory.builds
    return [package for package in present if not _is_the_pin(package, pin)]


def _is_the_pin(package: Distribution, pin: Pin) -> bool:
    return package.inside and package.name == pin.name and same_version(package.version, pin.version)


def _objection(package: Distribution, pin: Pin, neighbours: Neighbours, ignoring: set[str]) -> str | None:
    """Why the pin must not replace the package: another tool owns it, or a neighbour accepts only the package."""
    if package.owner:
        return f"{package.owner} owns {package}"
    names = [package.name]
    if pin.name in RUNTIMES and package.name != CPU_RUNTIME:
        names.append(CPU_RUNTIME)
    for name in names:
        for demand in neighbours.demands(name, ignoring):
            # Either build serves a package that asks for plain onnxruntime.
            is_served = name in (pin.name, CPU_RUNTIME) and demand.accepts(pin.version)
            if demand.accepts(package.version) and not is_served:
                return str(demand)
    return None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What has to change for programs to get one runtime, and what they then have."""

    lock: Lock  # whose sources are asked
    build: str
    version: str
    digest: str  # for the verdict's key
    packages: dict[str, str]  # the versions that a smoke test's outcome depends on
    cuda_major: int | None = None  # that the build is for
    libraries: tuple[str, ...] = ()  # NVIDIA's, which the guard will require
    differs: bool = False  # it brings another runtime, and does not only repair the one that programs get

    install: Sequence[Pin] = ()  # into site-packages
    remove: Sequence[Distribution] = ()  # from there, with the old copies of what is installed
    new_overlay: Sequence[Pin] = ()
    overlay: Overlay | None = None  # or one that is there already

    held: Mapping[str, Hold] = field(default_factory=dict)
    repairs: Mapping[str, str] = field(default_factory=dict)  # the fault, by package
    conflict: Reason | None = None
    notes: Sequence[Note] = ()  # what the user should hear if the plan is carried out

    @property
    def has_overlay(self) -> bool:
        return bool(self.new_overlay or self.overlay)

    @property
    def to_unpack(self) -> list[Pin]:
        return [*self.install, *self.new_overlay]

    @property
    def changes_packages(self) -> bool:
        return bool(self.to_unpack or self.remove)

    def describe(self, pins: Sequence[Pin]) -> str:
        """Some packages, for a line of progress: the runtime by name, and the number of the others."""
        if len(pins) == 1:
            return str(pins[0])
        if self.lock.runtime in pins:
            return f"{self.lock.runtime} and {count(len(pins) - 1, 'other package')}"
        return count(len(pins), "package")


def with_unlisted_libraries(plan: Plan, contents: Contents) -> Plan:
    """Libraries outside any wheel, as in conda's `lib`, decide a test too. They are known by their size."""
    unlisted = {}
    for name, library in contents.libraries(plan.cuda_major, plan.remove).items():
        if contents.package_at(library.source) is None:
            size = sum(contents.library_sizes.get(path, 0) for path in library.files)
            unlisted[f"{name} (no wheel)"] = f"{size} bytes"
    if not unlisted:
        return plan
    return replace(plan, packages=plan.packages | unlisted, digest=digest([], {"wheels": plan.digest, **unlisted}))


def fingerprint(packages: Mapping[str, str], python: str) -> str:
    """Identifies a runtime that is installed, whoever installed it."""
    return digest([], {**packages, "python": python})


def wanted_pins(lock: Lock, without: tuple[str, ...]) -> list[Pin]:
    return [pin for pin in lock.pins if not left_out(pin.name, without)]


def libraries_among(names: Iterable[str]) -> tuple[str, ...]:
    present = set(map(nvidia_library, names))
    return tuple(library for library in CUDA_LIBRARIES if library in present)


def notes_on_repairs(repairs: Mapping[str, str]) -> list[Note]:
    return [Note(f"{name}: {fault}.", "repair") for name, fault in repairs.items()]


def conflict(message: str, ways: str = "Upgrade or remove that package") -> Reason:
    return Reason("conflict", f"{message}.", f"{ways}, or give ONNX Runtime an environment of its own with --venv.")


def advice_on_pin(lock: Lock, project_file: Path | None) -> str:
    """For a requirement of the project that rules out the lock's version of the runtime."""
    file = lock.application or project_file
    if file is None:
        unknown = "`imprint-setup lock --from FILE`, then `imprint-setup --locks locks`"
        return f"For that version's GPU build, run {unknown}. FILE has your requirements, with that package."
    locks = quoted(lock.path.parent if lock.application else file.with_name("locks"))
    steps = f"`imprint-setup lock --from {quoted(file)} --locks {locks}`, then `imprint-setup --locks {locks}`"
    return f"For that version's GPU build, run {steps}."


def damaged_conflict(contents: Contents, package: Distribution, fault: str, why: str) -> Reason:
    message = f"{package} is damaged ({fault}), and must stay at that version because {why}."
    return Reason("conflict", message, how_to_reinstall(contents, package))
