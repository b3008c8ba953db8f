"""Which installed packages must stay as they are for someone else's sake."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..lockfile.lock import Lock, Pin
from ..packages import CPU_RUNTIME, RUNTIMES, nvidia_library
from ..versions import same_version
from .inventory import Distribution, Inventory
from .neighbours import Neighbours


@dataclass(frozen=True)
class Hold:
    package: Distribution
    instead_of: Pin
    why: str
    is_expected: bool = False  # a guest leaves its host's packages alone, and need not say so


def find_holds(
    lock: Lock, pins: Sequence[Pin], inventory: Inventory, neighbours: Neighbours, going: Collection[str], exact: bool
) -> dict[str, Hold]:
    """`going` names what the lock would replace: its requirements count only once it is held itself.

    Unless the lock is to be followed `exact`ly, what others installed is held too, the runtime itself aside.
    """
    different = [(package, pin) for pin in pins for package in _in_place_of(pin, lock, inventory)]
    held: dict[str, Hold] = {}
    while True:
        ignoring, before = set(going) - set(held), len(held)
        for package, pin in different:
            if package.name in held:
                continue
            why = _objection(package, pin, neighbours, ignoring)
            # NVIDIA tests its libraries as a set, so one that is held holds the rest.
            of_the_set = [hold for name, hold in held.items() if nvidia_library(name) and nvidia_library(pin.name)]
            if why:
                held[package.name] = Hold(package, pin, why)
            elif of_the_set:
                held[package.name] = Hold(package, pin, of_the_set[0].why, of_the_set[0].is_expected)
            elif not (exact or package.ours or pin == lock.runtime):
                held[package.name] = Hold(package, pin, f"{package.installed_by} installed {package}", True)
        if len(held) == before:
            return held


def _in_place_of(pin: Pin, lock: Lock, inventory: Inventory) -> list[Distribution]:
    present = inventory.builds if pin == lock.runtime else [each for each in [inventory.get(pin.name)] if each]
    return [each for each in present if not _is_the_pin(each, pin)]


def _is_the_pin(package: Distribution, pin: Pin) -> bool:
    return package.inside and package.name == pin.name and same_version(package.version, pin.version)


def _objection(package: Distribution, pin: Pin, neighbours: Neighbours, ignoring: set[str]) -> str | None:
    if package.owner:
        return f"{package.owner} owns {package}"
    names = [package.name, CPU_RUNTIME] if pin.name in RUNTIMES else [package.name]
    for name in dict.fromkeys(names):
        for demand in neighbours.demands(name, ignoring):
            # Either build serves a package that asks for plain onnxruntime.
            served = name in (pin.name, CPU_RUNTIME) and demand.accepts(pin.version)
            if demand.accepts(package.version) and not served:
                return str(demand)
    return None
