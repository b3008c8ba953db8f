"""What has to change for an environment to match a lock, without breaking anything else in it."""

from collections.abc import Collection

import msgspec

from ..errors import SetupError
from ..lockfile.lock import Lock, Pin, digest, same_version
from ..messages import Reason
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIME, left_out, nvidia_library, share_files
from .holds import Hold, find_conflict, find_holds, reinstall, rival_conflict
from .integrity import damage
from .inventory import Distribution, Inventory
from .neighbours import Neighbours


class Plan(msgspec.Struct, frozen=True):
    lock: Lock
    digest: str
    install: list[Pin]
    remove: list[Distribution]  # with the old copies of what is installed
    held: dict[str, Hold]
    damaged: dict[str, str]
    differs: bool  # it brings another runtime, as opposed to mending the one that is there
    conflict: Reason | None
    notes: list[str]  # what the user should hear if the plan is carried out

    @property
    def empty(self) -> bool:
        return not (self.install or self.remove)


class Planner:
    def __init__(self, inventory: Inventory, neighbours: Neighbours, without: tuple[str, ...]) -> None:
        self._inventory, self._neighbours, self._without = inventory, neighbours, without

    def plan(self, lock: Lock, hashed: Collection[str] = (), *, keep_runtime: bool = False) -> Plan:
        """`hashed` names are checked by hash. `keep_runtime` only mends and fills in around the runtime."""
        inventory, neighbours = self._inventory, self._neighbours
        pins = [pin for pin in lock.pins if not left_out(pin.name, self._without)]
        if keep_runtime:
            pins = [pin for pin in pins if pin != lock.runtime and not nvidia_library(pin.name)]
        builds = [] if keep_runtime else inventory.builds
        rivals = [each for each in inventory.nvidia if any(share_files(each.name, pin.name) for pin in pins)]
        going = {each.name for group in (pins, builds, rivals) for each in group}
        held = find_holds(lock, pins, inventory, neighbours, going)
        going -= set(held)
        pins = [pin for pin in pins if all(hold.instead_of != pin for hold in held.values())]

        present = [each for pin in pins for each in inventory.inside(pin.name)[:1]]
        damaged = damage(present + [hold.package for hold in held.values()], hashed)
        other = [pin for pin in pins if not keep_runtime and self._is_other(pin, lock)]
        install = [pin for pin in pins if pin in other or pin.name in damaged or self._is_unsound(pin, lock, rivals)]
        optional = [each for each in inventory.nvidia if each.ours and left_out(each.name, self._without)]
        dropped = neighbours.unneeded(optional, going) if lock.build == "gpu" and not keep_runtime else []
        old = [each for pin in install for each in (builds if pin == lock.runtime else inventory.inside(pin.name))]
        return Plan(
            lock=lock,
            digest=digest(pins, {name: hold.package.version for name, hold in held.items()}),
            install=install,
            remove=old + [each for each in rivals if each.inside] + dropped,
            held=held,
            damaged=damaged,
            differs=bool(other or dropped or rivals or any(hold.instead_of == lock.runtime for hold in held.values())),
            conflict=rival_conflict(rivals, neighbours, going) or find_conflict(lock, held, damaged, len(builds)),
            notes=self._notes(lock, install, held, damaged),
        )

    def cpu_build_returns(self) -> str:
        """Why the CPU build keeps coming back over the GPU build, and how to stop that."""
        culprits = sorted({demand.by.name for demand in self._neighbours.demands(CPU_RUNTIME)})
        if not culprits:
            return f"Don't `pip install {CPU_RUNTIME}` here: the GPU build runs on CPU too."
        return (
            f"pip brings {CPU_RUNTIME} back for {' and '.join(culprits)}. To stop that, install "
            f"{'them' if culprits[1:] else 'it'} with `pip install --no-deps` or from your own locks; "
            "or run `imprint-setup update` after each install."
        )

    def _is_other(self, pin: Pin, lock: Lock) -> bool:
        """Whether the environment has something else in this pin's place. For a library, nothing is too."""
        installed = self._inventory.inside(pin.name)
        if not installed:
            return pin == lock.runtime or bool(nvidia_library(pin.name))
        package = installed[0]
        unvouched = package.name == GPU_RUNTIME and not package.ours and not package.owner
        if unvouched and lock.cuda_major not in (None, self._inventory.cuda_major(package)):
            return True
        return not same_version(package.version, pin.version) or package.wheel_hash not in (None, *pin.hashes)

    def _is_unsound(self, pin: Pin, lock: Lock, rivals: list[Distribution]) -> bool:
        """Missing, there twice, or sharing its files with a package that is about to go."""
        copies = self._inventory.builds if pin == lock.runtime else self._inventory.inside(pin.name)
        return len(copies) != 1 or any(share_files(each.name, pin.name) and each.inside for each in rivals)

    def _notes(self, lock: Lock, install: list[Pin], held: dict[str, Hold], damaged: dict[str, str]) -> list[str]:
        notes = []
        builds = {each.name for each in self._inventory.builds}
        clobbered = lock.runtime in install and builds >= set(RUNTIME.values())
        if clobbered:
            advice = f" {self.cpu_build_returns()}" if lock.build == "gpu" else ""
            notes.append(f"Repaired: {CPU_RUNTIME} and {GPU_RUNTIME} had overwritten each other.{advice}")
        for name, fault in damaged.items():
            if name in held:
                notes.append(f"{held[name].package} is damaged ({fault}). {reinstall(held[name].package)}")
            elif not (clobbered and name in builds):
                notes.append(f"Repaired {name}: {fault}.")
        libraries = [hold for name, hold in held.items() if nvidia_library(name)]
        notes += [f"Kept the installed set of NVIDIA libraries, because {hold.why}." for hold in libraries[:1]]
        return notes + [
            f"Kept {hold.package} instead of {hold.instead_of}, because {hold.why}."
            for hold in held.values()
            if hold not in libraries
        ]


def refuse_other_vendors(inventory: Inventory) -> None:
    for build in inventory.builds:
        if build.name not in RUNTIME.values():
            raise SetupError(
                "other_vendor",
                f"This environment has {build}, another vendor's build of ONNX Runtime. It was left alone.",
                "Add --replace to swap it for ours, or use another environment with --venv.",
            )
