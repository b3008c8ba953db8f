"""Plans for site-packages: to follow a lock there, or to keep the runtime that is there."""

import os
from collections.abc import Mapping, Sequence

from .. import versions
from ..lockfile.lock import Lock, Pin, digest
from ..messages import Reason
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, left_out, nvidia_library, share_files
from ..providers import PLUGIN_DISTRIBUTIONS
from ..versions import same_version
from .holds import Hold, find_holds
from .inventory import Distribution, Inventory
from .plan import Contents, Plan, conflict, damaged_conflict, libraries_among, wanted_pins, with_unlisted_libraries


def follow_lock(contents: Contents, lock: Lock, without: tuple[str, ...], *, exact: bool) -> Plan:
    inventory, neighbours = contents.inventory, contents.neighbours
    wanted = wanted_pins(lock, without)
    rivals = [each for each in inventory.nvidia if any(share_files(each.name, pin.name) for pin in wanted)]
    going = {each.name for group in (wanted, inventory.builds, rivals) for each in group}
    held = find_holds(lock, wanted, inventory, neighbours, going, exact) | _cudnn_hold(contents, lock, wanted, going)
    going -= set(held)
    pins = [pin for pin in wanted if all(hold.instead_of != pin for hold in held.values())]
    rivals = [each for each in rivals if each.name not in held]
    replaceable = neighbours.unneeded([each for each in rivals if each.ours], going)

    repairs = _repairs(contents, pins, exact)
    other = [pin for pin in pins if _is_other(pin, lock, inventory)]
    install = [
        pin for pin in pins if pin in other or pin.name in repairs or _is_unsound(pin, lock, inventory, replaceable)
    ]
    unwanted = [each for each in inventory.nvidia if each.ours and _is_unwanted(each, without, held)]
    dropped = neighbours.unneeded(unwanted, going) if lock.build == GPU_RUNTIME else []
    old = [each for pin in install for each in _copies(pin, lock, inventory)]
    remove = list(dict.fromkeys([*old, *replaceable, *dropped]))

    assert lock.runtime
    kept_build = next((hold.package for hold in held.values() if hold.instead_of == lock.runtime), None)
    build = kept_build or lock.runtime
    in_the_way = [
        each for each in rivals if each not in remove and any(share_files(each.name, p.name) for p in install)
    ]
    plan = Plan(
        lock=lock,
        build=build.name,
        version=build.version,
        digest=digest(pins, {name: hold.package.version for name, hold in held.items()}),
        packages=_packages_after(inventory, install, remove),
        libraries=libraries_among(pin.name for pin in wanted),
        differs=bool(other or dropped or replaceable or kept_build or contents.active_overlay),
        install=install,
        remove=remove,
        held=held,
        repairs=repairs,
        conflict=_rival_conflict(contents, in_the_way, going) or _held_conflict(contents, lock, held),
        notes=_notes(contents, lock, install, held, repairs),
    )
    return with_unlisted_libraries(plan, contents, lock.cuda_major)


def keep_runtime(
    contents: Contents, lock: Lock, build: Distribution | None, *, exact: bool, supply: Sequence[Pin] = ()
) -> Plan:
    """Leaves this build and its libraries as they are. With no `build`, it is a folder that no package lists.

    Around our own build, what is missing is filled in. Around someone else's, only what we installed is kept up.
    `supply` has NVIDIA libraries to add for it.
    """
    inventory = contents.inventory
    pins = [pin for pin in lock.pins if pin.name not in RUNTIMES and not nvidia_library(pin.name)]
    is_guest = not (exact or (build and build.ours))
    if is_guest:
        pins = [pin for pin in pins if any(each.ours for each in inventory.inside(pin.name))]
    held = find_holds(lock, pins, inventory, contents.neighbours, {pin.name for pin in pins}, exact)
    pins = [pin for pin in pins if pin.name not in held]
    repairs = _repairs(contents, pins, exact)
    install = [
        pin
        for pin in pins
        if pin.name in repairs
        or _is_unsound(pin, lock, inventory, [])
        or (is_guest and _is_other(pin, lock, inventory))
    ]
    install += supply
    overwritten = [each for each in inventory.builds if each.ours and each is not build]
    remove = [each for pin in install for each in inventory.inside(pin.name)] + overwritten
    packages = _packages_after(inventory, install, remove)
    if build:
        packages[build.name] = build.version
    major = inventory.cuda_major(build) if build and build.name == GPU_RUNTIME else None
    found = [f"nvidia-{name}" for name in contents.libraries(major)] if major else []
    plan = Plan(
        lock=lock,
        build=build.name if build else CPU_RUNTIME,
        version=build.version if build else inventory.unlisted_version or "unknown",
        digest=fingerprint(packages, contents.environment.python.version),
        packages=packages,
        libraries=libraries_among([*found, *(pin.name for pin in supply)]),
        differs=bool(contents.active_overlay),
        install=install,
        remove=remove,
        held=held,
        repairs=repairs,
        notes=_notes(contents, lock, install, held, repairs),
    )
    return with_unlisted_libraries(plan, contents, major)


def fingerprint(packages: Mapping[str, str], python: str) -> str:
    """Identifies a runtime that is installed, whoever installed it."""
    return digest([], {**packages, "python": python})


def _repairs(contents: Contents, pins: Sequence[Pin], exact: bool) -> dict[str, str]:
    """A guest mends only its own packages and the runtime's: the user may have patched the others on purpose."""
    present = [each for pin in pins for each in contents.inventory.inside(pin.name)[:1]]
    present = [each for each in present if exact or each.ours or each.name in RUNTIMES or nvidia_library(each.name)]
    return {each.name: contents.damaged[each] for each in present if each in contents.damaged}


def _copies(pin: Pin, lock: Lock, inventory: Inventory) -> list[Distribution]:
    return inventory.builds if pin == lock.runtime else inventory.inside(pin.name)


def _is_other(pin: Pin, lock: Lock, inventory: Inventory) -> bool:
    """Whether the environment has something else in this pin's place. For a part of the runtime, nothing is too."""
    installed = inventory.inside(pin.name)
    if not installed:
        return pin == lock.runtime or pin.name in PLUGIN_DISTRIBUTIONS or bool(nvidia_library(pin.name))
    package = installed[0]
    is_their_gpu_build = package.name == GPU_RUNTIME and not package.ours and not package.owner
    if is_their_gpu_build and lock.cuda_major not in (None, inventory.cuda_major(package)):
        return True
    return not same_version(package.version, pin.version) or package.wheel_hash not in (None, *pin.hashes)


def _is_unsound(pin: Pin, lock: Lock, inventory: Inventory, going_rivals: Sequence[Distribution]) -> bool:
    """Missing, there twice, or sharing its files with a package that is about to go."""
    return len(_copies(pin, lock, inventory)) != 1 or any(share_files(each.name, pin.name) for each in going_rivals)


def _is_unwanted(library: Distribution, without: tuple[str, ...], held: Mapping[str, Hold]) -> bool:
    is_stood_in_for = library.name not in held and any(hold.instead_of.name == library.name for hold in held.values())
    return is_stood_in_for or left_out(library.name, without)


def _cudnn_hold(contents: Contents, lock: Lock, pins: Sequence[Pin], going: set[str]) -> dict[str, Hold]:
    """Someone else's cuDNN for an older CUDA has the same file names as the lock's, and serves in its place."""
    for pin in pins:
        if nvidia_library(pin.name) != "cudnn" or not lock.cuda_major:
            continue
        cudnn = contents.libraries(lock.cuda_major).get("cudnn")
        theirs = contents.package_of(cudnn) if cudnn else None
        if theirs and theirs.name != pin.name:
            demands = contents.neighbours.demands(theirs.name, going)
            if demands or not theirs.ours:
                why = str(demands[0]) if demands else f"{theirs.installed_by} installed it"
                return {theirs.name: Hold(theirs, pin, why)}
    return {}


def _packages_after(inventory: Inventory, install: Sequence[Pin], remove: Sequence[Distribution]) -> dict[str, str]:
    gone = {each.name for each in remove}
    packages = {name: version for name, version in inventory.versions().items() if name not in gone}
    for pin in install:
        if pin.name in (*RUNTIMES, *PLUGIN_DISTRIBUTIONS, "numpy") or libraries_among([pin.name]):
            packages[pin.name] = pin.version
    return packages


def _rival_conflict(contents: Contents, rivals: Sequence[Distribution], going: set[str]) -> Reason | None:
    """`rivals` are libraries for another CUDA major, whose files the lock's would overwrite."""
    for rival in rivals:
        demands = contents.neighbours.demands(rival.name, going)
        why = demands[0] if demands else f"{rival.installed_by} installed {rival}"
        if demands or rival.inside:
            return conflict(
                f"The GPU build would overwrite {rival.name}'s files with another CUDA version's, and {why}",
                "Use `--placement overlay`",
            )
    return None


def _held_conflict(contents: Contents, lock: Lock, held: Mapping[str, Hold]) -> Reason | None:
    for hold in held.values():
        package, pin = hold.package, hold.instead_of
        is_build, is_library = pin == lock.runtime, nvidia_library(package.name)
        if is_build and lock.build == GPU_RUNTIME:
            return conflict(f"{pin} cannot replace {package}, because {hold.why}")
        if is_library and versions.major(package.version) != versions.major(pin.version):
            return conflict(f"ONNX Runtime cannot use {package}, which must stay because {hold.why}")
        if (is_build or is_library) and package in contents.damaged:
            return damaged_conflict(contents, package, contents.damaged[package], hold.why)
        if is_build and len(contents.inventory.builds) > 1:
            return damaged_conflict(contents, package, "another build shares its folder", hold.why)
    return None


def _notes(
    contents: Contents, lock: Lock, install: Sequence[Pin], held: Mapping[str, Hold], repairs: Mapping[str, str]
) -> list[str]:
    notes, inventory = [], contents.inventory
    builds = {each.name for each in inventory.builds}
    overwritten = lock.runtime in install and builds >= set(RUNTIMES)
    if overwritten:
        advice = f" {why_the_cpu_build_returns(contents)}" if lock.build == GPU_RUNTIME else ""
        notes.append(f"Repaired: {CPU_RUNTIME} and {GPU_RUNTIME} had overwritten each other.{advice}")
    if lock.runtime in install and os.path.islink(inventory.folder):
        target = os.path.realpath(inventory.folder)
        notes.append(f"Replaced the link {inventory.folder}. What it led to, {target}, is untouched.")
    notes += [f"Repaired {name}: {fault}." for name, fault in repairs.items() if not (overwritten and name in builds)]
    for hold in held.values():
        package = hold.package
        if package in contents.damaged:
            notes.append(f"{package} is damaged ({contents.damaged[package]}). {contents.reinstall(package)}")
    unexpected = [hold for hold in held.values() if not hold.is_expected]
    libraries = [hold for hold in unexpected if nvidia_library(hold.package.name)]
    if len(libraries) > 1:
        notes.append(f"Kept the installed set of NVIDIA libraries, because {libraries[0].why}.")
        unexpected = [hold for hold in unexpected if hold not in libraries]
    return notes + [f"Kept {hold.package} instead of {hold.instead_of}, because {hold.why}." for hold in unexpected]


def why_the_cpu_build_returns(contents: Contents) -> str:
    """And how to stop it from coming back over the GPU build."""
    culprits = sorted({demand.by.name for demand in contents.neighbours.demands(CPU_RUNTIME)})
    cause = f"pip brings {CPU_RUNTIME} back for {' and '.join(culprits)}. " if culprits else ""
    return f"{cause}With `--placement overlay`, other installers cannot undo the GPU build."
