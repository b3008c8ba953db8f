"""Which installed packages must stay as they are for someone else's sake."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..lockfile.lock import Lock, Pin
from ..packages import CPU_RUNTIME, RUNTIMES, nvidia_library
from ..versions import same_version
from .contents import Contents
from .inventory import Distribution, Inventory
from .neighbours import Neighbours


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
