"""Plans for an overlay: the runtime goes into a folder of its own, with the libraries that the environment lacks."""

from collections.abc import Sequence
from dataclasses import replace

from ...environment.contents import Contents
from ...environment.inventory import Distribution
from ...environment.overlays import Overlay
from ...lockfile import Lock, Pin, digest
from ...messages import Reason
from ...packages import GPU_RUNTIME, RUNTIMES, is_part_of_runtime, nvidia_library, versions_of
from ...providers import MAIN
from ...versions import same_version
from .plan import (
    Plan,
    advice_on_pin,
    damaged_conflict,
    fingerprint,
    libraries_among,
    notes_on_repairs,
    wanted_pins,
    with_unlisted_libraries,
)


def overlay_of_lock(contents: Contents, lock: Lock, without: tuple[str, ...], base: Plan, *, exact: bool) -> Plan:
    """`base` is the plan for the CPU runtime in site-packages, which the overlay rests on."""
    assert lock.runtime
    wanted = wanted_pins(lock, without)
    leaving = _our_libraries_in_site(contents)
    pins, lenders = _own_and_borrowed(contents, lock, wanted, leaving)

    install = _only_in_this_lock(contents, wanted, base.lock) if exact else []
    remove = list(leaving)
    for pin in install:
        remove += contents.inventory.inside(pin.name)

    around = _around(contents, base, leaving)
    relied_on = versions_of(lenders) | {"numpy": around.get("numpy", "none")}
    plan = Plan(
        lock=lock,
        build=lock.build,
        version=lock.runtime.version,
        digest=digest(pins, relied_on),
        packages=around | versions_of(pins),
        cuda_major=lock.cuda_major,
        libraries=libraries_among(pin.name for pin in wanted),
        differs=not (contents.active_overlay and _holds_exactly(contents.active_overlay, pins)),
        install=install,
        remove=remove,
        conflict=_version_conflict(contents, lock.runtime, lock) or _lender_conflict(contents, lenders),
    )
    return with_unlisted_libraries(_with_an_overlay_of(pins, plan, contents), contents)


def keep_overlay(contents: Contents, overlay: Overlay, libraries: Sequence[str], base: Plan) -> Plan:
    assert overlay.build
    packages = _around(contents, base, []) | versions_of(overlay.packages)
    plan = Plan(
        lock=base.lock,
        build=overlay.build.name,
        version=overlay.build.version,
        digest=fingerprint(packages, contents.environment.python.version),
        packages=packages,
        cuda_major=overlay.build.cuda_major,
        libraries=tuple(libraries),
        overlay=overlay,
        conflict=_version_conflict(contents, overlay.build, base.lock),
    )
    return with_unlisted_libraries(plan, contents)


def overlay_of_plugin(contents: Contents, lock: Lock, plugin: Pin, runtime: Plan) -> Plan:
    """An overlay with the plugin alone, so that it comes and goes without a change to the runtime that it is for."""
    relied_on = _under_a_plugin(runtime)
    plan = Plan(
        lock=lock,
        build=runtime.build,
        version=runtime.version,
        digest=digest([plugin], relied_on),
        packages=relied_on | versions_of([plugin]),
    )
    return _with_an_overlay_of([plugin], plan, contents)


def keep_plugin(overlay: Overlay, runtime: Plan) -> Plan:
    packages = _under_a_plugin(runtime) | versions_of(overlay.packages)
    return Plan(
        lock=runtime.lock,
        build=runtime.build,
        version=runtime.version,
        digest=digest([], packages),
        packages=packages,
        overlay=overlay,
    )


def _under_a_plugin(runtime: Plan) -> dict[str, str]:
    """The versions that a plugin's test rests on."""
    return {runtime.build: runtime.version, "numpy": runtime.packages.get("numpy", "none")}


def _with_an_overlay_of(pins: Sequence[Pin], plan: Plan, contents: Contents) -> Plan:
    """A whole one that is there already, the one in use if possible. Otherwise a new one: none is ever changed."""
    same = [overlay for overlay in contents.overlays if _holds_exactly(overlay, pins)]
    same.sort(key=lambda overlay: overlay not in contents.overlays_in_use)
    repairs = {}
    for overlay in same:
        if contents.is_intact(overlay.packages):
            return replace(plan, overlay=overlay)
        for package in overlay.packages:
            if package in contents.damaged:
                repairs[package.name] = contents.damaged[package]
    return replace(plan, new_overlay=pins, repairs=repairs, notes=notes_on_repairs(repairs))


def _own_and_borrowed(
    contents: Contents, lock: Lock, wanted: Sequence[Pin], leaving: Sequence[Distribution]
) -> tuple[list[Pin], list[Distribution]]:
    """The pins that the overlay holds, and the environment's packages that lend it the other libraries."""
    available = contents.libraries(lock.cuda_major, leaving)
    pins: list[Pin] = []
    lenders: list[Distribution] = []
    for pin in wanted:
        library = available.get(nvidia_library(pin.name) or "")
        if library:
            lenders += filter(None, [contents.package_of(library)])
        elif is_part_of_runtime(pin.name):
            pins.append(pin)
    return pins, lenders


def _our_libraries_in_site(contents: Contents) -> list[Distribution]:
    """What an earlier install in place left. They move to the overlay, unless another package has come to need them."""
    ours = [library for library in contents.inventory.nvidia if library.ours]
    return contents.neighbours.unneeded(ours, [GPU_RUNTIME])


def _only_in_this_lock(contents: Contents, pins: Sequence[Pin], cpu_lock: Lock) -> list[Pin]:
    """What an application's lock adds for the GPU, such as CuPy, has to be importable."""
    in_cpu_lock = versions_of(cpu_lock.pins)
    missing = []
    for pin in pins:
        if is_part_of_runtime(pin.name) or pin.name in in_cpu_lock:
            continue
        present = contents.inventory.get(pin.name)
        if not (present and same_version(present.version, pin.version) and contents.is_intact([present])):
            missing.append(pin)
    return missing


def _holds_exactly(overlay: Overlay, pins: Sequence[Pin]) -> bool:
    hashes = {package.name: package.wheel_hash for package in overlay.packages}
    return len(hashes) == len(pins) and all(hashes.get(pin.name) in pin.hashes for pin in pins)


def _around(contents: Contents, base: Plan, leaving: Sequence[Distribution]) -> dict[str, str]:
    """The versions in site-packages that matter to a runtime in an overlay."""
    versions = versions_of([library for library in contents.inventory.nvidia if library not in leaving])
    if "numpy" in base.packages:
        versions["numpy"] = base.packages["numpy"]
    return versions


def _version_conflict(contents: Contents, build: Pin | Distribution, lock: Lock) -> Reason | None:
    """pip cannot see the overlay, so it would not notice that a package refuses this version."""
    for name in RUNTIMES:
        for demand in contents.neighbours.demands(name, RUNTIMES):
            if not demand.accepts(build.version):
                fix = advice_on_pin(lock, contents.project_file)
                is_a_fallback = lock.path.name != f"{MAIN.lock}.lock.txt" and isinstance(build, Pin)
                if is_a_fallback and demand.asks_for_newer_than(build.version):  # no lock could give that
                    fix = f"Let {demand.by.name} allow {name} {build.version}, install it again, and repeat this run."
                return Reason("conflict", f"Programs would get {build}, but {demand}.", fix)
    return None


def _lender_conflict(contents: Contents, lenders: Sequence[Distribution]) -> Reason | None:
    for package in lenders:
        if package in contents.damaged:
            why = f"{package.installed_by} installed it"
            return damaged_conflict(contents, package, contents.damaged[package], why)
    return None
