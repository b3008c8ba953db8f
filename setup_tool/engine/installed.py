"""The GPU runtime that programs get now, whoever installed it. One that works is not given up for one that does not.

Pure.
"""

from collections.abc import Sequence

from ..environment.inventory import Distribution
from ..environment.overlays import Overlay
from ..environment.plan import Plan, wanted_pins
from ..environment.plan_in_place import keep_runtime
from ..environment.plan_overlay import keep_overlay
from ..lockfile.lock import Pin
from ..packages import CUDA_LIBRARIES, GPU_RUNTIME, nvidia_library, share_files
from ..providers import FALLBACKS, MAIN, Provider, allowed_fallbacks
from .candidate import Candidate, gpu_candidate
from .survey import Snapshot


def installed_cuda(snapshot: Snapshot, base: Plan, supply: Sequence[Pin] = ()) -> Candidate | None:
    """None unless programs get a CUDA build, and it is whole. `supply` has NVIDIA's libraries to add for it."""
    contents, overlay = snapshot.contents, snapshot.contents.active_overlay
    build = overlay.build if overlay else contents.gpu_build
    if build is None or build.name != GPU_RUNTIME:
        return None
    cuda_major = build.cuda_major
    if overlay:
        if not _has_whole_libraries(snapshot, overlay, cuda_major):
            return None
        plan = keep_overlay(contents, overlay, snapshot.active.document.libraries, base)
    else:
        if not contents.is_intact([build, *contents.inventory.libraries_for(cuda_major)]):
            return None
        plan = keep_runtime(contents, base.lock, build, exact=snapshot.has_own_locks, supply=supply)
    return gpu_candidate("installed", _provider_of(snapshot, build, cuda_major), plan, snapshot.machine)


def installed_plugin(snapshot: Snapshot, base: Plan) -> Candidate | None:
    """None unless programs get a plugin that is still allowed, on the CPU build, and both are whole."""
    contents, overlay = snapshot.contents, snapshot.contents.active_overlay
    for provider in allowed_fallbacks(snapshot.settings.fallback):
        if provider.plugin is None or provider.backend != snapshot.active.document.backend:
            continue
        if overlay:
            packages = list(overlay.packages)
        else:
            packages = [*contents.inventory.builds, *contents.inventory.inside(provider.distribution)]
        names = [package.name for package in packages]
        if len(names) != 2 or provider.distribution not in names or not contents.is_intact(packages):
            return None
        if overlay and overlay.build:
            plan = keep_overlay(contents, overlay, (), base)
        else:
            plan = keep_runtime(contents, base.lock, packages[0], exact=snapshot.has_own_locks)
        return gpu_candidate("installed", provider, plan, snapshot.machine)
    return None


def libraries_to_supply(snapshot: Snapshot, installed: Candidate) -> list[Pin]:
    """The NVIDIA libraries that someone else's GPU build lacks, from the first lock for its CUDA major."""
    build = snapshot.contents.gpu_build
    if build is None or build.ours or installed.plan.has_overlay or installed.skipped:
        return []
    lacking = set(_libraries_needed(snapshot, installed)) - set(installed.plan.libraries)
    for provider in (MAIN, *allowed_fallbacks(snapshot.settings.fallback)):
        lock = snapshot.locks.get(provider.lock)
        if lock and lock.cuda_major == installed.plan.cuda_major:
            pins = [pin for pin in wanted_pins(lock, snapshot.settings.without) if nvidia_library(pin.name) in lacking]
            return [pin for pin in pins if not _would_overwrite_a_package(snapshot, pin)]
    return []


def _has_whole_libraries(snapshot: Snapshot, overlay: Overlay, cuda_major: int | None) -> bool:
    """Whether the overlay is whole, and so are the environment's libraries that it was proven with."""
    contents = snapshot.contents
    in_overlay = {nvidia_library(package.name) for package in overlay.packages}
    in_environment = contents.libraries(cuda_major)
    for name in snapshot.active.document.libraries:
        if name in in_environment:
            if contents.package_of(in_environment[name]) in contents.damaged:
                return False
        elif name not in in_overlay:
            return False
    return contents.is_intact(overlay.packages)


def _provider_of(snapshot: Snapshot, build: Distribution, cuda_major: int | None) -> Provider:
    """The fallback that we installed it as, if we did. Two of them can be for one CUDA major."""
    recorded = snapshot.active.document.backend
    for provider in FALLBACKS:
        is_for_this_major = provider.backend.startswith(MAIN.backend_for(cuda_major))
        if build.ours and provider.is_cuda and provider.backend == recorded and is_for_this_major:
            return provider
    return MAIN


def _libraries_needed(snapshot: Snapshot, installed: Candidate) -> list[str]:
    """The libraries that programs have had until now, so none on a first run: the system's CUDA may do.

    But all of them where no test will show whether it does.
    """
    is_untested = snapshot.verdicts.for_packages(installed.plan.packages, installed.key) is None
    if is_untested and not snapshot.options.smoke and snapshot.settings.placement != "overlay":
        return list(CUDA_LIBRARIES)
    return snapshot.active.document.libraries


def _would_overwrite_a_package(snapshot: Snapshot, pin: Pin) -> bool:
    inventory = snapshot.contents.inventory
    return bool(inventory.inside(pin.name)) or any(share_files(each.name, pin.name) for each in inventory.nvidia)
