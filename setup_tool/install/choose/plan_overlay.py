"""Plans for an overlay: the runtime goes into a folder of its own, with the libraries that the environment lacks."""

from collections.abc import Sequence
from dataclasses import replace

from ...environment.contents import Contents
from ...environment.inventory import Distribution
from ...environment.overlays import Overlay
from ...lockfile import Lock, Pin, digest
from ...messages import Note, Reason
from ...packages import GPU_RUNTIME, RUNTIMES, is_part_of_runtime, nvidia_library, versions_of
from ...providers import MAIN
from ...versions import same_version
from .plan import Plan, advice_on_pin, damaged_conflict, fingerprint, libraries_among


def overlay_of_lock(contents: Contents, lock: Lock, wanted: Sequence[Pin], base: Plan, *, exact: bool) -> Plan:
    """`base` is the plan for the CPU runtime in site-packages, which the overlay rests on."""
    assert lock.runtime
    inventory = contents.inventory
    # The libraries of an earlier install in place move to the overlay, unless another package has come to need them.
    leaving = contents.neighbours.unneeded([library for library in inventory.nvidia if library.ours], [GPU_RUNTIME])
    available = contents.libraries(lock.cuda_major, leaving)

    pins: list[Pin] = []
    lenders: list[Distribution] = []  # the environment's packages that have the other libraries
    install, remove = [], list(leaving)
    for pin in wanted:
        library = available.get(nvidia_library(pin.name) or "")
        if library:
            lenders += filter(None, [contents.package_of(library)])
        elif is_part_of_runtime(pin.name):
            pins.append(pin)
        elif exact and not base.lock.pin(pin.name):  # what an application's lock adds for the GPU, such as CuPy
            present = inventory.get(pin.name)
            if not present or not same_version(present.version, pin.version) or present in contents.damaged:
                install.append(pin)
                remove += inventory.inside(pin.name)

    conflict = _version_conflict(contents, lock.runtime, lock)
    for lender in lenders:
        if lender in contents.damaged and not conflict:
            why = f"{lender.installed_by} installed it"
            conflict = damaged_conflict(contents, lender, contents.damaged[lender], why)

    around = _around(contents, base, leaving)
    plan = Plan(
        lock=lock,
        build=lock.build,
        version=lock.runtime.version,
        digest=digest(pins, versions_of(lenders) | {"numpy": around.get("numpy", "none")}),
        packages=around | versions_of(pins),
        cuda_major=lock.cuda_major,
        libraries=libraries_among(versions_of(wanted)),
        differs=not (contents.active_overlay and _holds_exactly(contents.active_overlay, pins)),
        install=install,
        remove=remove,
        conflict=conflict,
    )
    return _with_an_overlay_of(pins, plan, contents).with_unlisted_libraries(contents)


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
    return plan.with_unlisted_libraries(contents)


def overlay_of_plugin(contents: Contents, lock: Lock, plugin: Pin | Overlay, runtime: Plan) -> Plan:
    """An overlay with the plugin alone, so that it comes and goes without a change to the runtime that it is for.

    `plugin` is the lock's, or the overlay of one that is to stay.
    """
    under = {runtime.build: runtime.version, "numpy": runtime.packages.get("numpy", "none")}
    if isinstance(plugin, Overlay):
        packages = under | versions_of(plugin.packages)
        return Plan(lock, runtime.build, runtime.version, digest([], packages), packages, overlay=plugin)
    plan = Plan(lock, runtime.build, runtime.version, digest([plugin], under), under | versions_of([plugin]))
    return _with_an_overlay_of([plugin], plan, contents)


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
    notes = [Note(f"{name}: {fault}.", "repair") for name, fault in repairs.items()]
    return replace(plan, new_overlay=pins, repairs=repairs, notes=notes)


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
                is_a_fallback = lock.name != MAIN.lock and isinstance(build, Pin)
                if is_a_fallback and demand.asks_for_newer_than(build.version):  # no lock could give that
                    fix = f"Let {demand.by.name} allow {name} {build.version}, install it again, and repeat this run."
                if contents.environment.is_an_applications:  # which always takes the shipped locks
                    fix = f"The author of {demand.by.name} has to allow {name} {build.version}."
                return Reason("conflict", f"Programs would get {build}, but {demand}.", fix)
    return None
