"""Which installed packages must stay as they are for someone else's sake, and when that rules a lock out."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..host.hardware import numbers
from ..lockfile.lock import Lock, Pin, same_version
from ..messages import Reason
from ..packages import CPU_RUNTIME, RUNTIME, nvidia_library
from .inventory import Distribution, Inventory
from .neighbours import Neighbours

_ELSEWHERE = "give ONNX Runtime an environment of its own with --venv"


class Hold(NamedTuple):
    package: Distribution
    instead_of: Pin
    why: str


def find_holds(
    lock: Lock, pins: Sequence[Pin], inventory: Inventory, neighbours: Neighbours, going: Collection[str]
) -> dict[str, Hold]:
    """`going` names what the lock would replace: its requirements count only once it is held itself."""
    different = [
        (package, pin)
        for pin in pins
        for package in (inventory.builds if pin == lock.runtime else filter(None, [inventory.get(pin.name)]))
        if package.name != pin.name or not same_version(package.version, pin.version) or not package.inside
    ]
    held: dict[str, Hold] = {}
    while True:
        ignoring = set(going) - set(held)
        # NVIDIA tests its libraries as a set, so one that is held holds the rest.
        for_the_set = next((hold.why for name, hold in held.items() if nvidia_library(name)), None)
        more = {
            package.name: Hold(package, pin, why)
            for package, pin in different
            if package.name not in held
            if (why := _objection(package, pin, neighbours, ignoring) or (nvidia_library(pin.name) and for_the_set))
        }
        if not more:
            return held
        held |= more


def _objection(package: Distribution, pin: Pin, neighbours: Neighbours, ignoring: set[str]) -> str | None:
    if package.owner:
        return f"{package.owner} owns {package}"
    is_build = pin.name in RUNTIME.values()
    for name in dict.fromkeys([package.name, CPU_RUNTIME] if is_build else [package.name]):
        for demand in neighbours.demands(name, ignoring):
            # Either build serves a package that asks for plain onnxruntime.
            served = name in (pin.name, CPU_RUNTIME) and demand.accepts(pin.version)
            if demand.accepts(package.version) and not served:
                return str(demand)
    return None


def find_conflict(lock: Lock, held: Mapping[str, Hold], damaged: Mapping[str, str], builds: int) -> Reason | None:
    for name, (package, pin, why) in held.items():
        is_build, is_library = pin == lock.runtime, nvidia_library(name)
        if is_build and lock.build == "gpu":
            return conflict(f"{pin} cannot replace {package}, because {why}")
        if is_library and numbers(package.version)[:1] != numbers(pin.version)[:1]:
            return conflict(f"ONNX Runtime cannot use {package}, which must stay because {why}")
        if (is_build or is_library) and (name in damaged or (is_build and builds > 1)):
            fault = damaged.get(name, "another build shares its folder")
            message = f"{package} is damaged ({fault}), and must stay at that version because {why}."
            return Reason("conflict", message, reinstall(package))
    return None


def rival_conflict(rivals: Sequence[Distribution], neighbours: Neighbours, ignoring: Collection[str]) -> Reason | None:
    """`rivals` are libraries for another CUDA major, whose files the lock's would overwrite."""
    for rival in rivals:
        demands = neighbours.demands(rival.name, ignoring)
        if demands or rival.owner:
            why = demands[0] if demands else f"{rival.owner} owns {rival}"
            return conflict(
                f"The GPU build would overwrite {rival.name}'s files with another CUDA version's, and {why}",
                "Move that package to a release for the lock's CUDA (PyTorch 2.11 or later for CUDA 13), "
                "use --locks made for its CUDA",
            )
    return None


def conflict(message: str, ways: str = "Upgrade or remove that package") -> Reason:
    return Reason("conflict", f"{message}.", f"{ways}, or {_ELSEWHERE}.")


def reinstall(package: Distribution) -> str:
    return f"Run `pip install --force-reinstall --no-deps {package.name}=={package.version}`."
