"""Plans for site-packages: to follow a lock there, or to keep the runtime that is there.

These decide what gets deleted. A package goes only by one of four rules:

- a pin is installed in its place, and the runtime's pin in that of every build, since all write one folder;
- it is our own library for another CUDA major, has the files of a pin, and nothing needs it;
- it is our own library, is no longer wanted, and nothing needs it (`_unwanted_libraries`);
- it is our own build, and the one that stays has overwritten it.

A package that is held for someone else's sake (`_holds`) never goes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...environment.advice import how_to_reinstall
from ...environment.contents import Contents
from ...environment.inventory import Distribution, Inventory
from ...lockfile import Lock, Pin, digest
from ...messages import Note, Reason
from ...packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, is_part_of_runtime, left_out, nvidia_library, share_files
from ...providers import PLUGIN_DISTRIBUTIONS
from ...versions import major, same_version
from .plan import Hold, Plan, conflict, damaged_conflict, fingerprint, libraries_among, wanted_pins


def follow_lock(contents: Contents, lock: Lock, without: tuple[str, ...], *, exact: bool) -> Plan:
    """Unless the lock is to be followed `exact`ly, what others installed stays, the runtime itself aside."""
    assert lock.runtime
    inventory, wanted = contents.inventory, wanted_pins(lock, without)
    rivals = [library for library in inventory.nvidia if _shares_files(library, wanted)]  # for another CUDA major

    # What the lock would replace has no say in what must stay, unless it must stay itself.
    outgoing = _names([*wanted, *inventory.builds, *rivals])
    held = _holds(contents, lock, wanted, outgoing, exact) | _cudnn_hold(contents, lock, wanted, outgoing)
    outgoing -= set(held)
    stand_ins = {hold.instead_of: hold.package for hold in reversed(held.values())}
    pins = [pin for pin in wanted if pin not in stand_ins]
    rivals = [rival for rival in rivals if rival.name not in held]
    replaced_rivals = contents.neighbours.unneeded([rival for rival in rivals if rival.ours], outgoing)
    dropped = replaced_rivals + _unwanted_libraries(contents, lock, without, held, outgoing)
    repairs = _repairs(contents, pins, exact)

    install, remove = [], []
    differs = bool(dropped or lock.runtime in stand_ins or contents.active_overlay)
    for pin in pins:
        present = inventory.builds if pin == lock.runtime else inventory.inside(pin.name)
        is_another_version = _is_another_version(pin, lock, inventory)
        is_missing_or_doubled, loses_files = len(present) != 1, _shares_files(pin, replaced_rivals)
        differs |= is_another_version
        if is_another_version or is_missing_or_doubled or loses_files or pin.name in repairs:
            install.append(pin)
            remove += present
    remove = list(dict.fromkeys(remove + dropped))

    build = stand_ins.get(lock.runtime, lock.runtime)
    overwritten = [rival for rival in rivals if rival not in remove and _shares_files(rival, install)]
    plan = Plan(
        lock=lock,
        build=build.name,
        version=build.version,
        digest=digest(pins, {name: hold.package.version for name, hold in held.items()}),
        packages=_packages_after(inventory, install, remove),
        cuda_major=lock.cuda_major,
        libraries=libraries_among(_names(wanted)),
        differs=differs,
        install=install,
        remove=remove,
        held=held,
        repairs=repairs,
        conflict=_rival_conflict(contents, overwritten, outgoing) or _held_conflict(contents, lock, held),
    )
    return _with_notes(plan, contents).with_unlisted_libraries(contents)


def keep_runtime(
    contents: Contents, lock: Lock, build: Distribution | None, *, exact: bool, supply: Sequence[Pin] = ()
) -> Plan:
    """Leaves this build and its libraries as they are. With no `build`, it is a folder that no package lists.

    Around our own build, what is missing is filled in, such as numpy. Around someone else's, only what we installed is
    kept up. `supply` has NVIDIA libraries to add for it.
    """
    inventory = contents.inventory
    is_guest = not exact and not (build and build.ours)
    pins = []
    for pin in lock.pins:
        is_ours = any(package.ours for package in inventory.inside(pin.name))
        if pin.name not in RUNTIMES and not nvidia_library(pin.name) and (is_ours or not is_guest):
            pins.append(pin)
    held = _holds(contents, lock, pins, _names(pins), exact)
    pins = [pin for pin in pins if pin.name not in held]
    repairs = _repairs(contents, pins, exact)

    install, remove = [], []
    for pin in pins:
        present, is_outdated = inventory.inside(pin.name), is_guest and _is_another_version(pin, lock, inventory)
        if is_outdated or len(present) != 1 or pin.name in repairs:
            install.append(pin)
            remove += present
    install += supply
    remove += [other for other in inventory.builds if other.ours and other is not build]

    packages = _packages_after(inventory, install, remove)
    name, version, cuda_major = CPU_RUNTIME, inventory.unlisted_version or "unknown", None
    if build:
        name, version, cuda_major = build.name, build.version, build.cuda_major
        packages[name] = version
    at_hand = [f"nvidia-{library}" for library in contents.libraries(cuda_major)]
    plan = Plan(
        lock=lock,
        build=name,
        version=version,
        digest=fingerprint(packages, contents.environment.python.version),
        packages=packages,
        cuda_major=cuda_major,
        libraries=libraries_among([*at_hand, *_names(supply)]),
        differs=contents.active_overlay is not None,
        install=install,
        remove=remove,
        held=held,
        repairs=repairs,
    )
    return _with_notes(plan, contents).with_unlisted_libraries(contents)


def _holds(contents: Contents, lock: Lock, pins: Sequence[Pin], outgoing: set[str], exact: bool) -> dict[str, Hold]:
    """`outgoing` names what the lock would replace: its requirements count only once it is held itself.

    Unless the lock is to be followed `exact`ly, what others installed is held too, the runtime itself aside.
    """
    inventory, in_the_way = contents.inventory, []
    for pin in pins:
        present = list(filter(None, [inventory.get(pin.name)]))
        if pin == lock.runtime:
            present = inventory.builds
        for package in present:
            if not (package.inside and package.name == pin.name and same_version(package.version, pin.version)):
                in_the_way.append((package, pin))

    held: dict[str, Hold] = {}
    while True:  # each new hold can bring another
        ignoring, before = outgoing - set(held), len(held)
        for package, pin in in_the_way:
            if package.name in held:
                continue
            why, libraries = _objection(contents, package, pin, ignoring), list(filter(nvidia_library, held))
            if why:
                held[package.name] = Hold(package, pin, why)
            elif libraries and nvidia_library(pin.name):  # NVIDIA tests its libraries as a set
                held[package.name] = replace(held[libraries[0]], package=package, instead_of=pin)
            elif not (exact or package.ours or pin == lock.runtime):
                held[package.name] = Hold(package, pin, f"{package.installed_by} installed {package}", is_expected=True)
        if len(held) == before:
            return held


def _objection(contents: Contents, package: Distribution, pin: Pin, ignoring: set[str]) -> str | None:
    """Why the pin must not replace the package: another tool owns it, or a neighbour accepts only the package."""
    if package.owner:
        return f"{package.owner} owns {package}"
    names = [package.name]
    if pin.name in RUNTIMES:  # either build serves a package that asks for plain onnxruntime
        names.append(CPU_RUNTIME)
    for name in names:
        for demand in contents.neighbours.demands(name, ignoring):
            is_served = name in (pin.name, CPU_RUNTIME) and demand.accepts(pin.version)
            if demand.accepts(package.version) and not is_served:
                return str(demand)
    return None


def _cudnn_hold(contents: Contents, lock: Lock, pins: Sequence[Pin], outgoing: set[str]) -> dict[str, Hold]:
    """Someone else's cuDNN for an older CUDA has the same file names as the lock's, and serves in its place."""
    cudnn = contents.libraries(lock.cuda_major).get("cudnn")
    theirs = contents.package_of(cudnn) if cudnn else None
    for pin in pins:
        if theirs and nvidia_library(pin.name) == "cudnn" and pin.name != theirs.name:
            demands = contents.neighbours.demands(theirs.name, outgoing)
            if demands:
                return {theirs.name: Hold(theirs, pin, str(demands[0]))}
            if not theirs.ours:
                return {theirs.name: Hold(theirs, pin, f"{theirs.installed_by} installed it")}
    return {}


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


def _repairs(contents: Contents, pins: Sequence[Pin], exact: bool) -> dict[str, str]:
    """A guest repairs only its own packages and the runtime's: the user may have patched the others on purpose."""
    repairs = {}
    for pin in pins:
        for package in contents.inventory.inside(pin.name)[:1]:
            may_repair = exact or package.ours or package.name in RUNTIMES or nvidia_library(package.name)
            if may_repair and package in contents.damaged:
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


def _shares_files(package: Pin | Distribution, others: Sequence[Pin | Distribution]) -> bool:
    return any(share_files(package.name, other.name) for other in others)


def _names(packages: Sequence[Pin | Distribution]) -> set[str]:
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


def _rival_conflict(contents: Contents, rivals: Sequence[Distribution], outgoing: set[str]) -> Reason | None:
    """`rivals` are libraries for another CUDA major that stay, and whose files the lock's would overwrite."""
    for rival in rivals:
        demands = contents.neighbours.demands(rival.name, outgoing)
        why = f"{rival.installed_by} installed {rival}"
        if demands:
            why = str(demands[0])
        if demands or rival.inside:  # a base environment's is only shadowed
            message = f"The GPU build would overwrite {rival.name}'s files with another CUDA version's, and {why}"
            return conflict(message, "Use `--placement overlay`")
    return None


def _held_conflict(contents: Contents, lock: Lock, held: Mapping[str, Hold]) -> Reason | None:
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


def _with_notes(plan: Plan, contents: Contents) -> Plan:
    inventory, notes = contents.inventory, []
    replaces_runtime, builds = plan.lock.runtime in plan.install, _names(inventory.builds)
    had_both_builds = replaces_runtime and builds.issuperset(RUNTIMES)
    if had_both_builds:
        text = f"the runtime: {CPU_RUNTIME} and {GPU_RUNTIME} had overwritten each other."
        if plan.lock.build == GPU_RUNTIME:
            text += f" {why_the_cpu_build_returns(contents)}"
        notes.append(Note(text, "repair"))
    if replaces_runtime and inventory.link_target:
        text = f"the link {inventory.folder}. What it led to, {inventory.link_target}, is untouched."
        notes.append(Note(text, "replace"))
    for name, fault in plan.repairs.items():
        if not (had_both_builds and name in builds):  # that is their fault
            notes.append(Note(f"{name}: {fault}.", "repair"))

    libraries = [hold for name, hold in plan.held.items() if nvidia_library(name) and not hold.is_expected]
    is_a_set = len(libraries) > 1
    if is_a_set:
        notes.append(Note(f"the installed set of NVIDIA libraries, because {libraries[0].why}.", "keep"))
    for hold in plan.held.values():
        if hold.package in contents.damaged:
            fix = how_to_reinstall(contents, hold.package)
            notes.append(Note(f"{hold.package} is damaged ({contents.damaged[hold.package]}). {fix}"))
        if not hold.is_expected and not (is_a_set and hold in libraries):
            notes.append(Note(f"{hold.package} instead of {hold.instead_of}, because {hold.why}.", "keep"))
    return replace(plan, notes=notes)


def why_the_cpu_build_returns(contents: Contents) -> str:
    """Says which packages bring the CPU build back over the GPU build, and how to stop that."""
    advice = "With `--placement overlay`, other installers cannot undo the GPU build."
    culprits = sorted({demand.by.name for demand in contents.neighbours.demands(CPU_RUNTIME)})
    if culprits:
        return f"pip brings {CPU_RUNTIME} back for {' and '.join(culprits)}. {advice}"
    return advice
