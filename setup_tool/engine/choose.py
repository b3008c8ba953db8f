"""The choice: which runtimes to try, in order, each with the work that it needs or the reason to skip it. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .._plumbing.words import sentences
from ..documents.stored import Verdict
from ..environment.plan import Plan, fingerprint
from ..environment.plan_in_place import follow_lock, keep_runtime
from ..environment.plan_overlay import overlay_of_lock
from ..lockfile.lock import Lock
from ..messages import Note, Reason
from ..options import Placement
from ..packages import CPU_RUNTIME, CUDNN_OPTIONAL_FROM, GPU_RUNTIME
from ..providers import FALLBACKS, MAIN, Provider, allowed_fallbacks
from ..smoke.report import DRIVER_LIBRARIES
from .candidate import Candidate, on_cpu, on_gpu
from .installed import installed_cuda, installed_plugin, libraries_to_supply
from .limits import optional_libraries_allowed, require_support
from .placement import placement_for
from .survey import Snapshot


@dataclass(frozen=True)
class Step:
    backend: str
    candidate: Candidate | None = None  # None only where it is skipped
    skipped: Reason | None = None
    verdict: Verdict | None = None  # an earlier one that still stands
    test: Literal["gpu", "cpu"] | None = None
    is_paused: bool = False  # after timeouts

    @property
    def is_fallback(self) -> bool:
        return not self.candidate or self.candidate.is_installed or self.candidate.plan.lock.name != "gpu"


@dataclass(frozen=True)
class Choice:
    placement: Placement
    main: Step | None  # the GPU lock's; None under the profile `cpu`
    on_gpu: Sequence[Step]  # best first, with `main` among them
    on_cpu: Sequence[Step]  # in site-packages: for when none of those works, and for an overlay to rest on
    staying: Step | None = None  # a GPU build that comes before those, although it will run on the CPU
    hint: str | None = None  # a fallback that is not allowed, and would fit


def choose(snapshot: Snapshot) -> Choice:
    require_support(snapshot)
    placement = placement_for(snapshot)
    base = [_on_cpu(snapshot, candidate) for candidate in _cpu_candidates(snapshot)]
    if snapshot.settings.profile == "cpu":
        return Choice(placement, None, [], base)

    base_plan = _likely_base(base)
    allowed = allowed_fallbacks(snapshot.settings.fallback)
    main, *fallbacks = [_of_lock(snapshot, each, placement, base_plan) for each in (MAIN, *allowed)]
    current = installed_cuda(snapshot, base_plan)
    if current:
        supplied = installed_cuda(snapshot, base_plan, libraries_to_supply(snapshot, current))
    else:
        supplied = installed_plugin(snapshot, base_plan)
    steps = _skipping_the_doomed(_with_installed(snapshot, [main, *fallbacks], supplied))
    staying = None
    if current and _stays_on_cpu(snapshot, main):
        staying = _on_cpu(snapshot, on_cpu(current.plan, is_installed=True))
    return Choice(placement, main, steps, base, staying, _hint(snapshot, placement, base_plan))


def _likely_base(steps: Sequence[Step]) -> Plan:
    """The CPU runtime that an overlay will rest on. One without numpy will fail its test, and the next be taken."""
    plans = [step.candidate.plan for step in steps if step.candidate]
    return next((plan for plan in plans if "numpy" in plan.packages), plans[0])


def _of_lock(snapshot: Snapshot, provider: Provider, placement: Placement, base: Plan) -> Step:
    name = provider.lock
    lock, python = snapshot.locks.get(name), snapshot.machine.python
    if lock is None:
        message = f"There is no {name}.lock.txt in {snapshot.settings.locks}."
        return Step(name, skipped=Reason("lock_missing", message, "`imprint-setup lock --from FILE` makes every lock."))
    backend = provider.backend_for(lock.cuda_major)
    if lock.runtime is None:
        message = f"{lock.path.name} has no GPU build for {python}."
        return Step(backend, skipped=Reason("platform_unsupported", message))
    return _on_gpu(snapshot, on_gpu(snapshot.machine, provider, _plan(snapshot, lock, placement, base)))


def _plan(snapshot: Snapshot, lock: Lock, placement: Placement, base: Plan) -> Plan:
    without = snapshot.settings.without if optional_libraries_allowed(lock) else ()
    if placement == "overlay":
        plan = overlay_of_lock(snapshot.contents, lock, without, base, exact=snapshot.has_own_locks)
    else:
        plan = follow_lock(snapshot.contents, lock, without, exact=snapshot.has_own_locks)
    if without != snapshot.settings.without:
        note = f"--without does not apply to {lock.runtime}: those libraries are optional from {CUDNN_OPTIONAL_FROM}."
        return replace(plan, notes=[*plan.notes, Note(note)])
    return plan


def _on_gpu(snapshot: Snapshot, candidate: Candidate) -> Step:
    """The first rule that fits wins."""
    plan, options, trusts = candidate.plan, snapshot.options, snapshot.settings.profile == "auto"
    verdict = _standing_verdict(snapshot, candidate)
    step = Step(candidate.backend, candidate, verdict=verdict)
    if candidate.gate or plan.conflict:
        return replace(step, skipped=candidate.gate or plan.conflict)
    if verdict and verdict.result == "broken" and (trusts or candidate.is_installed):
        message = sentences("It failed its smoke test here before.", verdict.reason)
        fix = sentences(verdict.fix, "To test again now, add --retry-gpu.")
        return replace(step, skipped=Reason("verdict_broken", message, fix))
    if plan.changes_packages and step.is_fallback and not snapshot.is_writable:
        message = f"{snapshot.environment.root} is read-only, and does not have it."
        return replace(step, skipped=Reason("not_writable", message, "Build the image with it."))
    if verdict and trusts and not plan.changes_packages:
        return step
    if not options.smoke:
        return replace(step, verdict=None, test=_cpu_test(snapshot, plan))
    until = snapshot.verdicts.paused_until(candidate.key, snapshot.time)
    if until and trusts and not options.retry_gpu:
        message = f"The smoke test keeps timing out, so it is not run again before {until:%Y-%m-%d %H:%M} UTC."
        fix = "Check the GPU with `nvidia-smi`. To test again now, add --retry-gpu."
        return replace(step, skipped=Reason("smoke_inconclusive", message, fix), is_paused=True)
    return replace(step, test="gpu")


def _standing_verdict(snapshot: Snapshot, candidate: Candidate) -> Verdict | None:
    """None if we were told to forget it, or the libraries around the runtime are not those of its test."""
    verdict = snapshot.verdicts.for_key(candidate.key)
    if verdict is None or snapshot.options.retry_gpu or verdict.blamed in snapshot.loads_now:
        return None
    if verdict.result == "ok" and candidate.device == "cuda" and not set(snapshot.preloaded) <= set(verdict.preloaded):
        return None
    return verdict


def _with_installed(snapshot: Snapshot, steps: list[Step], current: Candidate | None) -> list[Step]:
    """Puts the runtime that programs get now in its place, unless one of these locks stands for it."""
    if current is None or any(step.candidate and not step.candidate.plan.differs for step in steps):
        return steps
    if earlier := snapshot.verdicts.for_packages(current.plan.packages, current.key):
        current = replace(current, key=earlier.key)  # of the lock that brought it
    step, build = _on_gpu(snapshot, current), snapshot.contents.gpu_build
    is_theirs = build is not None and not build.ours and not current.plan.has_overlay
    if is_theirs and not (snapshot.has_own_locks or snapshot.options.replace or _is_untested_and_bare(step, steps[0])):
        place = 0
    else:  # after the GPU lock, or after the lock that would upgrade it
        place = 1 + max([0, *(number for number, each in enumerate(steps) if each.backend == current.backend)])
    return [*steps[:place], step, *steps[place:]]


def _is_untested_and_bare(theirs: Step, main: Step) -> bool:
    """Under --no-smoke nothing shows that their build finds its libraries, unless it has all that the lock has."""
    if theirs.verdict or theirs.test == "gpu" or not (theirs.candidate and main.candidate):
        return False
    return not set(main.candidate.plan.libraries) <= set(theirs.candidate.plan.libraries)


def _skipping_the_doomed(steps: list[Step]) -> list[Step]:
    """Without the driver's library, no other CUDA build is worth its download."""
    result, cause = [], None
    for step in steps:
        if cause and step.candidate and step.candidate.device == "cuda" and not step.skipped:
            step = replace(step, skipped=cause, test=None)
        elif step.skipped and step.verdict and step.verdict.blamed in DRIVER_LIBRARIES:
            cause = step.skipped
        result.append(step)
    return result


def _stays_on_cpu(snapshot: Snapshot, main: Step) -> bool:
    """A GPU build runs on the CPU too. A login node shares it with GPU nodes, and an image cannot change."""
    driver = snapshot.machine.driver
    return main.is_paused or not snapshot.is_writable or not (driver and driver.state == "answering")


def _cpu_candidates(snapshot: Snapshot) -> list[Candidate]:
    """What others installed stays if it works. Only then comes the lock, and last the lock to the letter."""
    contents, lock = snapshot.contents, snapshot.locks["cpu"]
    to_the_letter = follow_lock(contents, lock, (), exact=True)
    if snapshot.has_own_locks:
        return [on_cpu(to_the_letter)]
    plans = [_their_runtime(snapshot), follow_lock(contents, lock, (), exact=False)]
    if plans[-1] and plans[-1].install != to_the_letter.install:
        plans.append(to_the_letter)
    return [on_cpu(plan) for plan in plans if plan]


def _their_runtime(snapshot: Snapshot) -> Plan | None:
    contents, options, lock = snapshot.contents, snapshot.options, snapshot.locks["cpu"]
    inventory = contents.inventory
    if inventory.unlisted_version and not options.replace:
        return keep_runtime(contents, lock, None, exact=False)
    theirs = [build for build in inventory.builds if not build.ours]
    if not inventory.builds:  # a base environment's
        theirs = [build for build in map(inventory.get, (CPU_RUNTIME, GPU_RUNTIME)) if build]
    elif not inventory.is_importable:
        return None
    if not theirs or (options.replace and any(build.name != CPU_RUNTIME for build in theirs)):
        return None
    is_sound = len(theirs) == 1 and contents.is_intact(theirs)
    if not is_sound and (options.repair or any(build.ours for build in inventory.builds)):
        return None
    return keep_runtime(contents, lock, min(theirs, key=contents.damaged.__contains__), exact=False)


def _on_cpu(snapshot: Snapshot, candidate: Candidate) -> Step:
    plan = candidate.plan
    return Step("cpu", candidate, skipped=plan.conflict, test=_cpu_test(snapshot, plan))


def _cpu_test(snapshot: Snapshot, plan: Plan) -> Literal["cpu"] | None:
    """Whatever programs get must have run a model on the CPU, in this run or an earlier one. An overlay always has."""
    if plan.overlay and not plan.install:
        return None
    contents = snapshot.contents
    passed = snapshot.settings.remembered.document.ran_on_cpu
    is_known = passed == fingerprint(plan.packages, snapshot.machine.python.version)
    in_use = [*contents.inventory.builds, *contents.inventory.inside("numpy")]
    return None if is_known and not plan.changes_packages and contents.is_intact(in_use) else "cpu"


def _hint(snapshot: Snapshot, placement: Placement, base: Plan) -> str | None:
    machine, chosen = snapshot.machine, snapshot.settings.fallback
    for provider in FALLBACKS:
        if not provider.hint or provider.allowed_by in chosen or provider.lock not in snapshot.locks:
            continue
        if provider.gate == "nvidia-driver":
            would_fit = machine.has_nvidia_gpu and not _of_lock(snapshot, provider, placement, base).skipped
        else:
            would_fit = machine.has_nvidia_gpu or machine.has_other_gpu
        if would_fit:
            return provider.hint.format(
                command=f"imprint-setup --fallback {','.join(sorted([*chosen, provider.allowed_by]))}"
            )
    return None
