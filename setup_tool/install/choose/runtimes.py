"""Lists the candidates, in the order in which they are tried. Pure: all that it needs is in the snapshot.

Pure.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...environment.inventory import Distribution, Inventory
from ...environment.overlays import Overlay
from ...lockfile import Lock, Pin
from ...messages import Note
from ...options import Placement
from ...packages import (
    CPU_RUNTIME,
    CUDA_LIBRARIES,
    CUDNN_OPTIONAL_FROM,
    GPU_RUNTIME,
    HELPER,
    RUNTIMES,
    nvidia_library,
    share_files,
)
from ...providers import FALLBACKS, MAIN, ON_CPU, Provider, allowed_fallbacks
from ...state.survey import Snapshot
from .candidate import Candidate, Role, cpu_test_for, gpu_candidate, unavailable, with_test_or_reason
from .plan import Plan, wanted_pins
from .plan_in_place import follow_lock, keep_runtime
from .plan_overlay import keep_overlay, overlay_of_lock
from .refusals import optional_libraries_allowed, require_support

_ALWAYS_THERE = ("pip", "setuptools", HELPER)


def choose(snapshot: Snapshot) -> list[Candidate]:
    """The GPU's runtimes, best first, and then the CPU's."""
    require_support(snapshot)
    plans = cpu_plans(snapshot)
    on_cpu = [_on_cpu(snapshot, "cpu", plan) for plan in plans]
    if snapshot.settings.profile == "cpu":
        return on_cpu

    base = likely_base(plans)
    main = _of_lock(snapshot, "main", MAIN, base)
    on_gpu = [main]
    for provider in allowed_fallbacks(snapshot.settings.fallback):
        on_gpu.append(_of_lock(snapshot, "fallback", provider, base))

    cuda_build = installed_cuda(snapshot, base)
    if cuda_build:
        installed = installed_cuda(snapshot, base, libraries_to_supply(snapshot, cuda_build))
    else:
        installed = installed_plugin(snapshot, base)
    if installed and all(candidate.plan.differs for candidate in on_gpu):  # otherwise it is a lock's candidate
        installed = with_test_or_reason(snapshot, _under_its_last_key(snapshot, installed))
        on_gpu.insert(_place_of(snapshot, installed, on_gpu), installed)
    if cuda_build and _keeps_a_gpu_build_without_a_gpu(snapshot, main):
        on_cpu.insert(0, _on_cpu(snapshot, "shared", cuda_build.plan))

    hint = _hint(snapshot, base)
    return on_gpu + [replace(candidate, hint=hint) for candidate in on_cpu]


def _on_cpu(snapshot: Snapshot, role: Role, plan: Plan) -> Candidate:
    test = cpu_test_for(snapshot, plan)
    return Candidate(role=role, provider=ON_CPU, backend=ON_CPU.backend, plan=plan, skipped=plan.conflict, test=test)


def _of_lock(snapshot: Snapshot, role: Role, provider: Provider, base: Plan) -> Candidate:
    """`base` is the plan for the CPU runtime that an overlay would rest on."""
    lock = snapshot.locks.get(provider.lock)
    if lock is None or lock.runtime is None:
        return unavailable(snapshot, role, provider)
    plan = _plan_of_lock(snapshot, lock, base)
    return with_test_or_reason(snapshot, gpu_candidate(role, provider, plan, snapshot.machine))


def _plan_of_lock(snapshot: Snapshot, lock: Lock, base: Plan) -> Plan:
    without, notes = snapshot.settings.without, []
    if without and not optional_libraries_allowed(lock):
        text = f"--without does not apply to {lock.runtime}: those libraries are optional from {CUDNN_OPTIONAL_FROM}."
        without, notes = (), [Note(text)]
    if placement_for(snapshot) == "overlay":
        plan = overlay_of_lock(snapshot.contents, lock, without, base, exact=snapshot.has_own_locks)
    else:
        plan = follow_lock(snapshot.contents, lock, without, exact=snapshot.has_own_locks)
    return replace(plan, notes=[*plan.notes, *notes])


def _under_its_last_key(snapshot: Snapshot, installed: Candidate) -> Candidate:
    """Gives the installed runtime the key of its latest verdict, which can be that of the lock that brought it."""
    earlier = snapshot.verdicts.for_packages(installed.plan.packages, installed.key)
    if earlier:
        return replace(installed, key=earlier.key)
    return installed


def _place_of(snapshot: Snapshot, installed: Candidate, of_locks: Sequence[Candidate]) -> int:
    """Someone else's GPU build comes first. Any other comes after the GPU lock, and the lock that would upgrade it."""
    if _is_theirs_to_keep(snapshot, installed, main=of_locks[0]):
        return 0
    place = 1
    for number, candidate in enumerate(of_locks):
        if candidate.backend == installed.backend:
            place = number + 1
    return place


def _is_theirs_to_keep(snapshot: Snapshot, installed: Candidate, main: Candidate) -> bool:
    build = snapshot.contents.gpu_build
    if build is None or build.ours or installed.plan.has_overlay:
        return False
    if snapshot.has_own_locks or snapshot.options.replace:  # the user has asked for the lock's
        return False
    if installed.verdict or installed.test == "gpu":
        return True
    # Under --no-smoke nothing shows that their build finds its libraries, unless it has all that the lock has.
    return set(main.plan.libraries) <= set(installed.plan.libraries)


def _keeps_a_gpu_build_without_a_gpu(snapshot: Snapshot, main: Candidate) -> bool:
    """A GPU build runs on the CPU too. A login node shares it with GPU nodes, and an image cannot change."""
    return main.is_paused or not snapshot.is_writable or not snapshot.machine.has_nvidia_gpu


def _hint(snapshot: Snapshot, base: Plan) -> str | None:
    """Names the first fallback that is not allowed, and would fit."""
    allowed = snapshot.settings.fallback
    for provider in FALLBACKS:
        if provider.hint and provider.allowed_by not in allowed and _would_fit(snapshot, provider, base):
            words = ",".join(sorted([*allowed, provider.allowed_by]))
            return provider.hint.format(command=f"imprint-setup --fallback {words}")
    return None


def _would_fit(snapshot: Snapshot, provider: Provider, base: Plan) -> bool:
    machine = snapshot.machine
    if provider.lock not in snapshot.locks:
        return False
    if provider.gate == "nvidia-driver":
        return machine.has_nvidia_gpu and _fits_or_can_be_made_to(snapshot, provider, base)
    return True  # no graphics driver was asked, and nearly every desktop has one


def _fits_or_can_be_made_to(snapshot: Snapshot, provider: Provider, base: Plan) -> bool:
    """Whether the fallback fits, or is blocked only by a version requirement that the main GPU lock meets.

    That is usually the `onnxruntime>=...` that `uv add` writes. A run with the fallback says how to lower it.
    """
    skipped = _of_lock(snapshot, "fallback", provider, base).skipped
    if skipped is None:
        return True
    return skipped.code == "conflict" and _of_lock(snapshot, "main", MAIN, base).plan.conflict is None


def cpu_plans(snapshot: Snapshot) -> list[Plan]:
    """What others installed stays if it works. Only then comes the lock, and last the lock to the letter."""
    contents, lock = snapshot.contents, snapshot.locks[ON_CPU.lock]
    to_the_letter = follow_lock(contents, lock, (), exact=True)
    if snapshot.has_own_locks:
        return [to_the_letter]
    as_a_guest = follow_lock(contents, lock, (), exact=False)
    plans = [as_a_guest]
    if as_a_guest.install != to_the_letter.install:
        plans.append(to_the_letter)
    theirs = _keeping_their_runtime(snapshot)
    if theirs:
        plans.insert(0, theirs)
    return plans


def likely_base(plans: Sequence[Plan]) -> Plan:
    """The CPU runtime that an overlay will rest on. One without numpy will fail its test, and the next be taken."""
    return next((plan for plan in plans if "numpy" in plan.packages), plans[0])


def _keeping_their_runtime(snapshot: Snapshot) -> Plan | None:
    contents, options, lock = snapshot.contents, snapshot.options, snapshot.locks[ON_CPU.lock]
    inventory = contents.inventory
    if inventory.unlisted_version and not options.replace:
        return keep_runtime(contents, lock, None, exact=False)
    theirs = _their_builds(inventory)
    if not theirs:
        return None
    if options.replace and any(build.name != CPU_RUNTIME for build in theirs):
        return None
    is_sound = len(theirs) == 1 and contents.is_intact(theirs)
    may_repair = options.repair or any(build.ours for build in inventory.builds)
    if may_repair and not is_sound:
        return None
    whole_if_any = min(theirs, key=lambda build: build in contents.damaged)
    return keep_runtime(contents, lock, whole_if_any, exact=False)


def _their_builds(inventory: Inventory) -> list[Distribution]:
    """Others' builds that programs can import: the environment's own, else a base environment's."""
    if not inventory.builds:
        return list(filter(None, map(inventory.get, RUNTIMES)))
    if not inventory.is_importable:
        return []
    return [build for build in inventory.builds if not build.ours]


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


def placement_for(snapshot: Snapshot) -> Placement:
    """The first rule that fits wins."""
    settings = snapshot.settings
    if settings.placement != "auto":
        return settings.placement
    if not settings.autoload or _is_ours_and_undisturbed(snapshot):
        return "in-place"
    if snapshot.contents.manager:
        return "overlay"
    if snapshot.has_own_locks:
        return "in-place"
    if snapshot.active.document.placement == "overlay" or _holds_others_packages(snapshot):
        return "overlay"
    if settings.defaults.project and settings.defaults.project.folder == snapshot.environment.root.parent:
        # Whichever tool its user takes up may remove what the project does not name.
        return "overlay"
    return "in-place"


def _is_ours_and_undisturbed(snapshot: Snapshot) -> bool:
    """We installed the runtime in place, and no other installer has overwritten it or has a reason to."""
    inventory, neighbours = snapshot.contents.inventory, snapshot.contents.neighbours
    if snapshot.active.document.placement == "overlay" or not inventory.is_importable:
        return False
    if [build.ours for build in inventory.builds] != [True] or snapshot.contents.has_a_projects_tool:
        return False
    return all(demand.by.ours for demand in neighbours.demands(CPU_RUNTIME))


def _holds_others_packages(snapshot: Snapshot) -> bool:
    inventory = snapshot.contents.inventory
    theirs = [each for each in inventory.all if each.inside and not each.ours and each.name not in _ALWAYS_THERE]
    return bool(theirs or inventory.unlisted_version)
