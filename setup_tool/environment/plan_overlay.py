"""Plans for an overlay: the runtime goes into a folder of its own, with the libraries that the environment lacks."""

from collections.abc import Sequence

from ..lockfile.lock import Lock, Pin, digest
from ..messages import Reason
from ..packages import CPU_RUNTIME, GPU_RUNTIME, RUNTIMES, is_part_of_runtime, nvidia_library
from ..versions import same_version
from .inventory import Distribution
from .overlays import Overlay
from .plan import Contents, Plan, conflict, damaged_conflict, libraries_among, wanted_pins, with_unlisted_libraries
from .plan_in_place import fingerprint


def overlay_of_lock(contents: Contents, lock: Lock, without: tuple[str, ...], base: Plan, *, exact: bool) -> Plan:
    """`base` is the plan for the CPU runtime in site-packages, which the overlay rests on."""
    assert lock.runtime
    wanted = wanted_pins(lock, without)
    leaving = _our_libraries_in_site(contents)
    pins: list[Pin] = []
    borrowed: list[Distribution] = []
    available = contents.libraries(lock.cuda_major, leaving) if lock.cuda_major else {}
    for pin in filter(belongs_in_overlay, wanted):
        theirs = available.get(nvidia_library(pin.name) or "")
        if theirs:
            borrowed += filter(None, [contents.package_of(theirs)])
        else:
            pins.append(pin)
    extra = _only_in_this_lock(contents, wanted, base.lock) if exact else []

    same = [overlay for overlay in contents.overlays if _holds_exactly(overlay, pins)]
    same.sort(key=lambda overlay: overlay is not contents.active_overlay)
    usable = next((overlay for overlay in same if contents.is_intact(overlay.packages)), None)
    to_mend = [] if usable else [package for overlay in same for package in overlay.packages]
    repairs = {package.name: contents.damaged[package] for package in to_mend if package in contents.damaged}
    around = _around(contents, base, leaving)
    relied_on = {each.name: each.version for each in borrowed} | {"numpy": around.get("numpy", "none")}
    plan = Plan(
        lock=lock,
        build=lock.build,
        version=lock.runtime.version,
        digest=digest(pins, relied_on),
        packages=around | {pin.name: pin.version for pin in pins},
        libraries=libraries_among(pin.name for pin in wanted),
        differs=not (same and same[0] is contents.active_overlay),
        install=extra,
        remove=leaving + [each for pin in extra for each in contents.inventory.inside(pin.name)],
        new_overlay=() if usable else pins,
        overlay=usable,
        repairs=repairs,
        conflict=_capped(contents, lock.runtime.name, lock.runtime.version) or _damaged(contents, borrowed),
        notes=[f"Repaired {name}: {fault}." for name, fault in repairs.items()],
    )
    return with_unlisted_libraries(plan, contents, lock.cuda_major)


def keep_overlay(contents: Contents, overlay: Overlay, libraries: Sequence[str], base: Plan) -> Plan:
    assert overlay.build
    packages = _around(contents, base, []) | {each.name: each.version for each in overlay.packages}
    plan = Plan(
        lock=base.lock,
        build=overlay.build.name,
        version=overlay.build.version,
        digest=fingerprint(packages, contents.environment.python.version),
        packages=packages,
        libraries=tuple(libraries),
        overlay=overlay,
        conflict=_capped(contents, overlay.build.name, overlay.build.version),
    )
    if overlay.build.name != GPU_RUNTIME:
        return plan
    return with_unlisted_libraries(plan, contents, contents.inventory.cuda_major(overlay.build))


def belongs_in_overlay(pin: Pin) -> bool:
    return is_part_of_runtime(pin.name)


def _our_libraries_in_site(contents: Contents) -> list[Distribution]:
    """From an earlier install in place. They move to the overlay, unless another package has come to need them."""
    ours = [each for each in contents.inventory.nvidia if each.ours]
    return contents.neighbours.unneeded(ours, [GPU_RUNTIME]) if ours else []


def _only_in_this_lock(contents: Contents, pins: Sequence[Pin], cpu_lock: Lock) -> list[Pin]:
    """What an application's lock adds for the GPU, such as CuPy, has to be importable."""
    in_cpu_lock = {pin.name for pin in cpu_lock.pins}
    missing = []
    for pin in pins:
        if not belongs_in_overlay(pin) and pin.name not in in_cpu_lock:
            present = contents.inventory.get(pin.name)
            if not (present and same_version(present.version, pin.version) and contents.is_intact([present])):
                missing.append(pin)
    return missing


def _holds_exactly(overlay: Overlay, pins: Sequence[Pin]) -> bool:
    hashes = {package.name: package.wheel_hash for package in overlay.packages}
    return len(hashes) == len(pins) and all(hashes.get(pin.name) in pin.hashes for pin in pins)


def _around(contents: Contents, base: Plan, leaving: Sequence[Distribution]) -> dict[str, str]:
    """The versions in site-packages that matter to a runtime in an overlay."""
    versions = {each.name: each.version for each in contents.inventory.nvidia if each not in leaving}
    if "numpy" in base.packages:
        versions["numpy"] = base.packages["numpy"]
    return versions


def _capped(contents: Contents, build: str, version: str) -> Reason | None:
    for name in (CPU_RUNTIME, GPU_RUNTIME):
        for demand in contents.neighbours.demands(name, RUNTIMES):
            if not demand.accepts(version):
                return conflict(f"Programs would get {build} {version}, but {demand}")
    return None


def _damaged(contents: Contents, borrowed: Sequence[Distribution]) -> Reason | None:
    for package in borrowed:
        if package in contents.damaged:
            return damaged_conflict(
                contents, package, contents.damaged[package], f"{package.installed_by} installed it"
            )
    return None
