"""Lists the candidates, in the order in which they are tried. Pure: all that it needs is in the snapshot."""

from collections.abc import Sequence
from dataclasses import replace

from ..environment.plan import Plan
from ..environment.plan_in_place import follow_lock
from ..environment.plan_overlay import overlay_of_lock
from ..lockfile.lock import Lock
from ..messages import Note
from ..packages import CUDNN_OPTIONAL_FROM
from ..providers import FALLBACKS, MAIN, ON_CPU, Provider, allowed_fallbacks
from .candidate import Candidate, Role, gpu_candidate, unavailable
from .cpu_plans import cpu_plans, likely_base
from .installed import installed_cuda, installed_plugin, libraries_to_supply
from .limits import optional_libraries_allowed, require_support
from .placement import placement_for
from .rules import cpu_test_for, with_test_or_reason
from .survey import Snapshot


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
