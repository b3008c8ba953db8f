"""Plans for site-packages: to follow a lock there, or to keep the runtime that is there.

These decide what gets deleted. A package goes only by one of three rules:

- a pin is installed in its place (`_replaced_by`);
- it is our own library for another CUDA major, has the files of a pin, and nothing needs it (`_replaceable_rivals`);
- it is our own library, is no longer wanted, and nothing needs it (`_unwanted_libraries`).

A package that is held for someone else's sake (`holds.py`) never goes.
"""

from collections.abc import Collection, Mapping, Sequence

from ...environment.advice import how_to_reinstall
from ...environment.contents import Contents
from ...environment.inventory import Distribution, Inventory
from ...lockfile import Lock, Pin, digest
from ...messages import Note, Reason
from ...packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, is_part_of_runtime, left_out, nvidia_library, share_files
from ...providers import PLUGIN_DISTRIBUTIONS
from ...versions import major, same_version
from .plan import (
    Hold,
    Plan,
    conflict,
    cudnn_hold,
    damaged_conflict,
    find_holds,
    fingerprint,
    libraries_among,
    notes_on_repairs,
    wanted_pins,
    with_unlisted_libraries,
)


def follow_lock(contents: Contents, lock: Lock, without: tuple[str, ...], *, exact: bool) -> Plan:
    """Unless the lock is to be followed `exact`ly, what others installed stays, the runtime itself aside."""
    inventory = contents.inventory
    wanted = wanted_pins(lock, without)
    rivals = _rivals_of(wanted, inventory)

    # What the lock would replace has no say in what must stay, unless it must stay itself.
    outgoing = _names(wanted) | _names(inventory.builds) | _names(rivals)
    held = find_holds(contents, lock, wanted, outgoing, exact) | cudnn_hold(contents, lock, wanted, outgoing)
    outgoing -= set(held)
    pins = _not_held(wanted, held)
    rivals = [rival for rival in rivals if rival.name not in held]
    replaceable_rivals = _replaceable_rivals(contents, rivals, outgoing)
    unwanted_libraries = _unwanted_libraries(contents, lock, without, held, outgoing)
    repairs = _repairs(contents, pins, exact)

    install: list[Pin] = []
    remove: list[Distribution] = []
    brings_another_version = False
    for pin in pins:
        is_another_version = _is_another_version(pin, lock, inventory)
        brings_another_version |= is_another_version
        if (
            is_another_version
            or pin.name in repairs
            or _is_missing_or_doubled(pin, lock, inventory)
            or _shares_files(pin, replaceable_rivals)  # and so loses some when those go
        ):
            install.append(pin)
            remove += _replaced_by(pin, lock, inventory)
    remove = list(dict.fromkeys([*remove, *replaceable_rivals, *unwanted_libraries]))

    assert lock.runtime
    held_build = _held_instead_of(lock.runtime, held)
    build = held_build or lock.runtime
    overwritten_rivals = [rival for rival in rivals if rival not in remove and _shares_files(rival, install)]
    drops_libraries = bool(replaceable_rivals or unwanted_libraries)
    plan = Plan(
        lock=lock,
        build=build.name,
        version=build.version,
        digest=digest(pins, {name: hold.package.version for name, hold in held.items()}),
        packages=_packages_after(inventory, install, remove),
        cuda_major=lock.cuda_major,
        libraries=libraries_among(_names(wanted)),
        differs=bool(brings_another_version or drops_libraries or held_build or contents.active_overlay),
        install=install,
        remove=remove,
        held=held,
        repairs=repairs,
        conflict=rival_conflict(contents, overwritten_rivals, outgoing) or held_conflict(contents, lock, held),
        notes=notes_on(contents, lock, install, held, repairs),
    )
    return with_unlisted_libraries(plan, contents)


def keep_runtime(
    contents: Contents, lock: Lock, build: Distribution | None, *, exact: bool, supply: Sequence[Pin] = ()
) -> Plan:
    """Leaves this build and its libraries as they are. With no `build`, it is a folder that no package lists.

    Around our own build, what is missing is filled in. Around someone else's, only what we installed is kept up.
    `supply` has NVIDIA libraries to add for it.
    """
    inventory = contents.inventory
    is_guest = not exact and not (build and build.ours)
    pins = _pins_around_a_runtime(lock, inventory, only_ours=is_guest)
    held = find_holds(contents, lock, pins, _names(pins), exact)
    pins = _not_held(pins, held)
    repairs = _repairs(contents, pins, exact)

    install = []
    for pin in pins:
        is_outdated = is_guest and _is_another_version(pin, lock, inventory)
        if is_outdated or pin.name in repairs or _is_missing_or_doubled(pin, lock, inventory):
            install.append(pin)
    install += supply
    remove = []
    for pin in install:
        remove += inventory.inside(pin.name)
    for other in inventory.builds:
        if other.ours and other is not build:  # `build` has overwritten its files
            remove.append(other)

    packages = _packages_after(inventory, install, remove)
    name, version, cuda_major = CPU_RUNTIME, inventory.unlisted_version or "unknown", None
    if build:
        name, version, cuda_major = build.name, build.version, build.cuda_major
        packages[name] = version
    present = [f"nvidia-{library}" for library in contents.libraries(cuda_major)]
    plan = Plan(
        lock=lock,
        build=name,
        version=version,
        digest=fingerprint(packages, contents.environment.python.version),
        packages=packages,
        cuda_major=cuda_major,
        libraries=libraries_among([*present, *_names(supply)]),
        differs=contents.active_overlay is not None,
        install=install,
        remove=remove,
        held=held,
        repairs=repairs,
        notes=notes_on(contents, lock, install, held, repairs),
    )
    return with_unlisted_libraries(plan, contents)


def _replaced_by(pin: Pin, lock: Lock, inventory: Inventory) -> list[Distribution]:
    """Every build of the runtime writes the same folder, so its pin replaces them all."""
    if pin == lock.runtime:
        return inventory.builds
    return inventory.inside(pin.name)


def _rivals_of(pins: Sequence[Pin], inventory: Inventory) -> list[Distribution]:
    """The libraries for another CUDA major whose files these pins would overwrite."""
    return [library for library in inventory.nvidia if _shares_files(library, pins)]


def _replaceable_rivals(contents: Contents, rivals: Sequence[Distribution], outgoing: set[str]) -> list[Distribution]:
    ours = [rival for rival in rivals if rival.ours]
    return contents.neighbours.unneeded(ours, outgoing)


def _unwanted_libraries(
    contents: Contents, lock: Lock, without: tuple[str, ...], held: Mapping[str, Hold], outgoing: set[str]
) -> list[Distribution]:
    """Our libraries that --without leaves out, or that someone else's copy stands in for."""
    if lock.build != GPU_RUNTIME:  # going to the CPU keeps them, for the way back
        return []
    stood_in_for = {hold.instead_of.name for hold in held.values()} - set(held)
    unwanted = []
    for library in contents.inventory.nvidia:
        if library.ours and (library.name in stood_in_for or left_out(library.name, without)):
            unwanted.append(library)
    return contents.neighbours.unneeded(unwanted, outgoing)


def _pins_around_a_runtime(lock: Lock, inventory: Inventory, *, only_ours: bool) -> list[Pin]:
    """All pins but the build's and NVIDIA's, such as numpy's."""
    pins = []
    for pin in lock.pins:
        if pin.name in RUNTIMES or nvidia_library(pin.name):
            continue
        if not only_ours or any(package.ours for package in inventory.inside(pin.name)):
            pins.append(pin)
    return pins


def _not_held(pins: Sequence[Pin], held: Mapping[str, Hold]) -> list[Pin]:
    return [pin for pin in pins if _held_instead_of(pin, held) is None]


def _held_instead_of(pin: Pin, held: Mapping[str, Hold]) -> Distribution | None:
    for hold in held.values():
        if hold.instead_of == pin:
            return hold.package
    return None


def _repairs(contents: Contents, pins: Sequence[Pin], exact: bool) -> dict[str, str]:
    """A guest repairs only its own packages and the runtime's: the user may have patched the others on purpose."""
    repairs = {}
    for pin in pins:
        installed = contents.inventory.inside(pin.name)
        if not installed or installed[0] not in contents.damaged:
            continue
        package = installed[0]
        if exact or package.ours or package.name in RUNTIMES or nvidia_library(package.name):
            repairs[package.name] = contents.damaged[package]
    return repairs


def _is_another_version(pin: Pin, lock: Lock, inventory: Inventory) -> bool:
    """Whether installing this pin gives programs another runtime. A missing numpy is only a repair."""
    installed = inventory.inside(pin.name)
    if not installed:
        return pin == lock.runtime or pin.name in PLUGIN_DISTRIBUTIONS or bool(nvidia_library(pin.name))
    package = installed[0]
    is_their_gpu_build = package.name == GPU_RUNTIME and not package.ours and not package.owner
    if is_their_gpu_build and lock.cuda_major not in (None, package.cuda_major):  # one version, built for several
        return True
    is_another_wheel = package.wheel_hash is not None and package.wheel_hash not in pin.hashes
    return is_another_wheel or not same_version(package.version, pin.version)


def _is_missing_or_doubled(pin: Pin, lock: Lock, inventory: Inventory) -> bool:
    return len(_replaced_by(pin, lock, inventory)) != 1


def _shares_files(package: Pin | Distribution, others: Sequence[Pin | Distribution]) -> bool:
    return any(share_files(package.name, other.name) for other in others)


def _names(packages: Collection[Pin | Distribution]) -> set[str]:
    return {package.name for package in packages}


def _packages_after(inventory: Inventory, install: Sequence[Pin], remove: Sequence[Distribution]) -> dict[str, str]:
    """The versions that a smoke test's outcome depends on, once the plan is carried out."""
    packages = inventory.versions()
    for package in remove:
        packages.pop(package.name, None)
    for pin in install:
        if pin.name == "numpy" or is_part_of_runtime(pin.name):
            packages[pin.name] = pin.version
    return packages


def rival_conflict(contents: Contents, rivals: Sequence[Distribution], outgoing: set[str]) -> Reason | None:
    """`rivals` are libraries for another CUDA major that stay, and whose files the lock's would overwrite."""
    for rival in rivals:
        demands = contents.neighbours.demands(rival.name, outgoing)
        if demands:
            why = str(demands[0])
        elif rival.inside:
            why = f"{rival.installed_by} installed {rival}"
        else:  # a base environment's is only shadowed
            continue
        message = f"The GPU build would overwrite {rival.name}'s files with another CUDA version's, and {why}"
        return conflict(message, "Use `--placement overlay`")
    return None


def held_conflict(contents: Contents, lock: Lock, held: Mapping[str, Hold]) -> Reason | None:
    """A package that must stay, and with which the lock's runtime cannot work."""
    for hold in held.values():
        package, pin = hold.package, hold.instead_of
        is_build, is_library = pin == lock.runtime, nvidia_library(package.name)
        if is_build and lock.build == GPU_RUNTIME:
            return conflict(f"{pin} cannot replace {package}, because {hold.why}")
        if is_library and major(package.version) != major(pin.version):
            return conflict(f"ONNX Runtime cannot use {package}, which must stay because {hold.why}")
        if (is_build or is_library) and package in contents.damaged:
            return damaged_conflict(contents, package, contents.damaged[package], hold.why)
        if is_build and len(contents.inventory.builds) > 1:
            return damaged_conflict(contents, package, "another build shares its folder", hold.why)
    return None


def notes_on(
    contents: Contents, lock: Lock, install: Sequence[Pin], held: Mapping[str, Hold], repairs: Mapping[str, str]
) -> list[Note]:
    inventory, notes = contents.inventory, []
    builds = {build.name for build in inventory.builds}
    if lock.runtime in install and builds.issuperset(RUNTIMES):
        notes.append(_note_on_overwritten_builds(contents, lock))
        repairs = {name: fault for name, fault in repairs.items() if name not in builds}  # that is their fault
    if lock.runtime in install and inventory.link_target:
        text = f"the link {inventory.folder}. What it led to, {inventory.link_target}, is untouched."
        notes.append(Note(text, "replace"))
    return [*notes, *notes_on_repairs(repairs), *_notes_on_holds(contents, list(held.values()))]


def why_the_cpu_build_returns(contents: Contents) -> str:
    """Says which packages bring the CPU build back over the GPU build, and how to stop that."""
    advice = "With `--placement overlay`, other installers cannot undo the GPU build."
    culprits = sorted({demand.by.name for demand in contents.neighbours.demands(CPU_RUNTIME)})
    if culprits:
        return f"pip brings {CPU_RUNTIME} back for {' and '.join(culprits)}. {advice}"
    return advice


def _note_on_overwritten_builds(contents: Contents, lock: Lock) -> Note:
    text = f"the runtime: {CPU_RUNTIME} and {GPU_RUNTIME} had overwritten each other."
    if lock.build == GPU_RUNTIME:
        text += f" {why_the_cpu_build_returns(contents)}"
    return Note(text, "repair")


def _notes_on_holds(contents: Contents, holds: Sequence[Hold]) -> list[Note]:
    notes = []
    for hold in holds:
        package = hold.package
        if package in contents.damaged:
            fix = how_to_reinstall(contents, package)
            notes.append(Note(f"{package} is damaged ({contents.damaged[package]}). {fix}"))
    unexpected = [hold for hold in holds if not hold.is_expected]
    libraries = [hold for hold in unexpected if nvidia_library(hold.package.name)]
    is_a_set = len(libraries) > 1
    if is_a_set:
        notes.append(Note(f"the installed set of NVIDIA libraries, because {libraries[0].why}.", "keep"))
    for hold in unexpected:
        if not (is_a_set and hold in libraries):
            notes.append(Note(f"{hold.package} instead of {hold.instead_of}, because {hold.why}.", "keep"))
    return notes
