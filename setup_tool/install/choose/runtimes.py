"""Lists the candidates, in the order in which they are tried. All that it needs is in the snapshot."""

from collections.abc import Sequence
from dataclasses import replace

from ...environment.inventory import Distribution
from ...messages import Note, Reason
from ...options import Placement
from ...packages import CPU_RUNTIME, CUDA_LIBRARIES, GPU_RUNTIME, HELPER, RUNTIMES, nvidia_library, share_files
from ...providers import FALLBACKS, MAIN, ON_CPU, Provider, allowed_fallbacks
from ...state.survey import Snapshot
from .candidate import Candidate, Role, cpu_candidate, gpu_candidate, unavailable, with_test_or_reason
from .plan import Plan, wanted_pins
from .plan_in_place import follow_lock, keep_runtime
from .plan_overlay import keep_overlay, overlay_of_lock, overlay_of_plugin
from .refusals import optional_libraries_allowed, require_support

_ALWAYS_THERE = ("pip", "setuptools", HELPER)


def choose(snapshot: Snapshot) -> list[Candidate]:
    """The GPU's runtimes, best first, and then the CPU's. So once a better one fits, the next run moves up to it."""
    require_support(snapshot)
    plans = _cpu_plans(snapshot)
    on_cpu = [cpu_candidate(snapshot, "cpu", plan) for plan in plans]
    if snapshot.settings.profile == "cpu":
        return on_cpu

    # The CPU runtime that an overlay will rest on. One without numpy will fail its test, and the next be taken.
    base = next((plan for plan in plans if "numpy" in plan.packages), plans[0])
    main = _of_lock(snapshot, "main", MAIN, base)
    on_gpu = [main]
    for provider in allowed_fallbacks(snapshot.settings.fallback):
        on_gpu.append(_of_lock(snapshot, "fallback", provider, base))

    installed = _installed(snapshot, base)
    if installed and installed.provider.is_cuda:
        # A GPU build runs on the CPU too. A login node shares it with GPU nodes, and an image cannot change.
        is_paused = main.skipped and main.skipped.code == "smoke_inconclusive"
        if is_paused or not snapshot.is_writable or not snapshot.has_nvidia_gpu:
            on_cpu.insert(0, cpu_candidate(snapshot, "shared", installed.plan))
    if installed and all(candidate.plan.differs for candidate in on_gpu):  # otherwise it is a lock's candidate
        installed = _with_lacking_libraries(snapshot, installed)
        earlier = snapshot.verdicts.for_packages(installed.plan.packages, installed.key)
        if earlier:  # whose key can be that of the lock that brought it
            installed = replace(installed, key=earlier.key)
        installed = with_test_or_reason(snapshot, installed)
        on_gpu.insert(_place_of(snapshot, installed, on_gpu), installed)

    hint = _hint(snapshot, main, base)
    return on_gpu + [replace(candidate, hint=hint) for candidate in on_cpu]


def choose_beside(snapshot: Snapshot, provider: Provider, runtime: Plan, *, is_on_gpu: bool) -> list[Candidate]:
    """A plugin of --beside: its lock's version, and then the one that is installed, if that is whole and another.

    A plugin is proven with the runtime that it will run in, so that has to be chosen first.
    """

    def beside(plan: Plan) -> Candidate:
        candidate = gpu_candidate(snapshot, "beside", provider, plan)
        if not is_on_gpu:
            message = f"{provider.title} is offered only beside a runtime that works on a GPU."
            fix = f"`--fallback {provider.allowed_by}` tries it by itself."
            candidate = replace(candidate, skipped=Reason("no_gpu_runtime", message, fix))
        elif not snapshot.options.smoke:  # an image is built on a machine without the GPU
            candidate = replace(candidate, skipped=None)
        return with_test_or_reason(snapshot, candidate)

    contents, lock = snapshot.contents, snapshot.locks.get(provider.lock)
    pin = lock.pin(provider.distribution) if lock else None
    if lock and pin:
        of_lock = beside(overlay_of_plugin(contents, lock, pin, runtime))
    else:
        of_lock = unavailable(snapshot, "beside", provider)

    for overlay in contents.plugin_overlays:
        is_whole = _is_just(overlay.packages, provider.distribution) and contents.is_intact(overlay.packages)
        if is_whole and overlay != of_lock.plan.overlay:
            plan = overlay_of_plugin(contents, runtime.lock, overlay, runtime)
            for listed in snapshot.active.document.providers:
                if listed.packages == plan.packages:  # its verdict is under the digest of the lock that brought it
                    plan = replace(plan, digest=listed.digest)
            return [of_lock, beside(plan)]
    return [of_lock]


def placement_for(snapshot: Snapshot) -> Placement:
    """An overlay wherever another installer could write over the GPU build. The first rule that fits wins."""
    settings, contents, inventory = snapshot.settings, snapshot.contents, snapshot.contents.inventory
    if settings.placement != "auto":
        return settings.placement
    if not settings.autoload:
        return "in-place"
    was_overlay = snapshot.active.document.placement == "overlay"
    is_ours = inventory.is_importable and len(inventory.builds) == 1 and inventory.builds[0].ours and not was_overlay
    demands = contents.neighbours.demands(CPU_RUNTIME)
    # The runtime that we installed in place stays there, while no other installer has a reason to overwrite it.
    if is_ours and not contents.has_a_projects_tool and all(demand.by.ours for demand in demands):
        return "in-place"
    if contents.manager:
        return "overlay"
    if snapshot.has_own_locks:
        return "in-place"
    theirs = [each for each in inventory.all if each.inside and not each.ours and each.name not in _ALWAYS_THERE]
    # Whichever tool a project's user takes up may remove what the project does not name.
    is_in_project = settings.defaults.project and settings.defaults.project.folder == snapshot.environment.root.parent
    if was_overlay or theirs or inventory.unlisted_version or is_in_project:
        return "overlay"
    return "in-place"


def _of_lock(snapshot: Snapshot, role: Role, provider: Provider, base: Plan) -> Candidate:
    lock = snapshot.locks.get(provider.lock)
    if lock is None or lock.runtime is None:
        return unavailable(snapshot, role, provider)
    without, notes = snapshot.settings.without, []
    if without and not optional_libraries_allowed(lock):
        without, notes = (), [Note(f"--without does not apply to {lock.runtime}, which needs those libraries.")]
    if placement_for(snapshot) == "overlay":
        plan = overlay_of_lock(snapshot.contents, lock, wanted_pins(lock, without), base, exact=snapshot.has_own_locks)
    else:
        plan = follow_lock(snapshot.contents, lock, without, exact=snapshot.has_own_locks)
    plan = replace(plan, notes=[*plan.notes, *notes])
    return with_test_or_reason(snapshot, gpu_candidate(snapshot, role, provider, plan))


def _hint(snapshot: Snapshot, main: Candidate, base: Plan) -> str | None:
    """Names the first fallback that is not allowed, and would fit."""
    allowed = snapshot.settings.fallback
    for provider in FALLBACKS:
        if not provider.hint or provider.allowed_by in allowed or provider.lock not in snapshot.locks:
            continue
        if provider.gate == "nvidia-driver":  # no graphics driver was asked, and nearly every desktop has one
            if not snapshot.has_nvidia_gpu:
                continue
            # A requirement that only the fallback misses is usually the `onnxruntime>=...` that `uv add` writes.
            # A run with the fallback says how to lower it.
            skipped = _of_lock(snapshot, "fallback", provider, base).skipped
            if skipped and (skipped.code != "conflict" or main.plan.conflict):
                continue
        words = ",".join(sorted([*allowed, provider.allowed_by]))
        return provider.hint.format(command=f"imprint-setup --fallback {words}")
    return None


def _cpu_plans(snapshot: Snapshot) -> list[Plan]:
    """What others installed stays if it works. Only then comes the lock, and last the lock to the letter."""
    contents, lock = snapshot.contents, snapshot.locks[ON_CPU.lock]
    to_the_letter = follow_lock(contents, lock, (), exact=True)
    if snapshot.has_own_locks:
        return [to_the_letter]
    as_a_guest = follow_lock(contents, lock, (), exact=False)
    plans = list(filter(None, [_keeping_their_runtime(snapshot), as_a_guest]))
    if as_a_guest.install != to_the_letter.install:
        plans.append(to_the_letter)
    return plans


def _keeping_their_runtime(snapshot: Snapshot) -> Plan | None:
    contents, options, lock = snapshot.contents, snapshot.options, snapshot.locks[ON_CPU.lock]
    inventory = contents.inventory
    if inventory.unlisted_version and not options.replace:
        return keep_runtime(contents, lock, None, exact=False)
    theirs = [build for build in inventory.builds if inventory.is_importable and not build.ours]
    if not inventory.builds:  # then programs import a base environment's
        theirs = list(filter(None, map(inventory.get, RUNTIMES)))
    if not theirs or (options.replace and any(build.name != CPU_RUNTIME for build in theirs)):
        return None
    is_sound = len(theirs) == 1 and contents.is_intact(theirs)
    may_repair = options.repair or any(build.ours for build in inventory.builds)
    if may_repair and not is_sound:
        return None
    whole_if_any = min(theirs, key=lambda build: build in contents.damaged)
    return keep_runtime(contents, lock, whole_if_any, exact=False)


def _installed(snapshot: Snapshot, base: Plan) -> Candidate | None:
    """The GPU runtime that programs get now, if it is whole: a CUDA build, or a plugin that is still allowed."""
    contents, overlay = snapshot.contents, snapshot.contents.active_overlay
    build = overlay.build if overlay else contents.gpu_build
    if build is None and overlay is None and len(contents.inventory.builds) == 1:
        [build] = contents.inventory.builds
    provider = _provider_of(snapshot, build) if build else None
    if not (build and provider and _is_whole(snapshot, build, provider)):
        return None
    if overlay:
        plan = keep_overlay(contents, overlay, snapshot.active.document.libraries, base)
    else:
        plan = keep_runtime(contents, base.lock, build, exact=snapshot.has_own_locks)
    return gpu_candidate(snapshot, "installed", provider, plan)


def _provider_of(snapshot: Snapshot, build: Distribution) -> Provider | None:
    """The fallback that we installed it as, if we did: two of them can be for one CUDA major. None for the CPU."""
    for provider in FALLBACKS:
        if provider.backend != snapshot.active.document.backend or provider.build != build.name:
            continue
        if provider.plugin and provider in allowed_fallbacks(snapshot.settings.fallback):
            return provider
        if provider.is_cuda and build.ours and provider.backend.startswith(MAIN.backend_for(build.cuda_major)):
            return provider
    if build.name == GPU_RUNTIME:
        return MAIN
    return None


def _is_whole(snapshot: Snapshot, build: Distribution, provider: Provider) -> bool:
    """Whether the build is, and so is its plugin, or each library that it was proven with."""
    contents, overlay = snapshot.contents, snapshot.contents.active_overlay
    if provider.plugin:
        packages = overlay.packages if overlay else (build, *contents.inventory.inside(provider.distribution))
        return _is_just(packages, build.name, provider.distribution) and contents.is_intact(packages)
    if overlay is None:
        return contents.is_intact([build, *contents.inventory.libraries_for(build.cuda_major)])
    in_overlay = {nvidia_library(package.name) for package in overlay.packages}
    in_environment = contents.libraries(build.cuda_major)
    for name in snapshot.active.document.libraries:
        if name in in_environment:
            if contents.package_of(in_environment[name]) in contents.damaged:
                return False
        elif name not in in_overlay:
            return False
    return contents.is_intact(overlay.packages)


def _is_just(packages: Sequence[Distribution], *names: str) -> bool:
    return sorted(package.name for package in packages) == sorted(names)


def _with_lacking_libraries(snapshot: Snapshot, installed: Candidate) -> Candidate:
    """Adds the NVIDIA libraries that someone else's GPU build lacks, from the first lock for its CUDA major."""
    contents, settings, plan = snapshot.contents, snapshot.settings, installed.plan
    build, inventory = contents.gpu_build, contents.inventory
    if build is None or build.ours or plan.has_overlay or installed.skipped:
        return installed
    # It needs those that programs have had until now, so none on a first run: the system's CUDA may do.
    needed: Sequence[str] = snapshot.active.document.libraries
    is_untested = snapshot.verdicts.for_packages(plan.packages, installed.key) is None
    if is_untested and not snapshot.options.smoke and settings.placement != "overlay":
        needed = CUDA_LIBRARIES  # no test will show whether it does
    lacking = set(needed) - set(plan.libraries)

    for provider in (MAIN, *allowed_fallbacks(settings.fallback)):
        lock = snapshot.locks.get(provider.lock)
        if lock and lock.cuda_major == plan.cuda_major:
            supply = []
            for pin in wanted_pins(lock, settings.without):
                has_rival = any(share_files(library.name, pin.name) for library in inventory.nvidia)
                if nvidia_library(pin.name) in lacking and not has_rival and not inventory.inside(pin.name):
                    supply.append(pin)
            plan = keep_runtime(contents, plan.lock, build, exact=snapshot.has_own_locks, supply=supply)
            return gpu_candidate(snapshot, "installed", installed.provider, plan)
    return installed


def _place_of(snapshot: Snapshot, installed: Candidate, of_locks: Sequence[Candidate]) -> int:
    """Someone else's GPU build comes first. Any other comes after the GPU lock, and the lock that would upgrade it."""
    build = snapshot.contents.gpu_build
    is_theirs = build and not build.ours and not installed.plan.has_overlay
    wants_the_locks = snapshot.has_own_locks or snapshot.options.replace
    # Under --no-smoke nothing shows that their build finds its libraries, unless it has all that the lock has.
    has_libraries = set(of_locks[0].plan.libraries) <= set(installed.plan.libraries)
    if is_theirs and not wants_the_locks and (installed.verdict or installed.test == "gpu" or has_libraries):
        return 0
    place = 1
    for number, candidate in enumerate(of_locks):
        if candidate.backend == installed.backend:
            place = number + 1
    return place
