"""A candidate: one way to run, with the plan that brings it and the test that it needs, or the reason to skip it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ..._plumbing.words import sentences
from ...documents.stored import Key, Verdict
from ...host.driver import ALLOW_SOFTWARE, Driver, Graphics
from ...host.driver_faults import driver_fault
from ...host.hardware import CudaBuild, missing_build
from ...messages import Reason
from ...providers import ON_CPU, Provider
from ...smoke.causes import REPAIR_AND_RETRY
from ...state.survey import Snapshot
from .plan import Plan, fingerprint

Role = Literal[
    "main",  # the GPU lock's runtime
    "fallback",  # that of a lock which --fallback allows
    "installed",  # the GPU runtime that programs get now, if it is none of those
    "shared",  # the same, to run on the CPU here while other machines use it on their GPUs
    "cpu",  # a runtime in site-packages: for when no GPU works, and for an overlay to rest on
    "beside",  # a plugin for programs to have along with the chosen runtime
]


@dataclass(frozen=True)
class Candidate:
    role: Role
    provider: Provider
    plan: Plan
    key: Key = field(default_factory=Key)  # of its verdict
    variables: Mapping[str, str] = field(default_factory=dict)  # that make a child use the GPU in `key`
    warning: str | None = None  # that holds whenever it is chosen

    skipped: Reason | None = None
    verdict: Verdict | None = None  # an earlier one that still stands
    test: Literal["cpu", "gpu"] | None = None
    hint: str | None = None  # if it is the CPU's: a fallback that is not allowed, and would fit

    @property
    def backend(self) -> str:
        return self.provider.backend_for(self.plan.cuda_major)

    @property
    def is_gpu_runtime(self) -> bool:
        return self.role in ("main", "fallback", "installed")


def cpu_candidate(snapshot: Snapshot, role: Role, plan: Plan) -> Candidate:
    return Candidate(role, ON_CPU, plan, skipped=plan.conflict, test=_cpu_test_for(snapshot, plan))


def gpu_candidate(snapshot: Snapshot, role: Role, provider: Provider, plan: Plan) -> Candidate:
    """Skipped if this machine cannot run it, or this environment cannot have it. What is unknown skips nothing."""
    key = Key(python=snapshot.python.version, runtime=plan.digest)
    candidate = Candidate(role, provider, plan, key, skipped=plan.conflict)
    if provider.gate == "nvidia-driver":
        return _on_an_nvidia_gpu(snapshot, candidate)
    if provider.gate == "graphics-adapter":
        return _on_an_adapter(snapshot.graphics or Graphics(), candidate)
    return candidate


def unavailable(snapshot: Snapshot, role: Role, provider: Provider) -> Candidate:
    """The skipped candidate of a provider whose lock is missing, or has nothing for this interpreter."""
    lock = snapshot.locks.get(provider.lock)
    if lock:
        message = f"{lock.path.name} has no {provider.title} build for {snapshot.python}."
        reason = Reason("platform_unsupported", message)
    else:
        message = f"There is no {provider.lock}.lock.txt in {snapshot.settings.locks}."
        reason = Reason("lock_missing", message, "`imprint-setup lock --from FILE` makes every lock.")
        lock = snapshot.locks[ON_CPU.lock]
    nothing = Plan(lock, provider.build, version="", digest="", packages={}, cuda_major=lock.cuda_major, differs=True)
    return Candidate(role, provider, nothing, skipped=reason)


def _on_an_nvidia_gpu(snapshot: Snapshot, candidate: Candidate) -> Candidate:
    driver, python, plan = snapshot.driver or Driver("absent"), snapshot.python, candidate.plan
    build = CudaBuild(plan.cuda_major, plan.version, plan.packages, python.platform)
    refusal = build.gate(driver)
    if snapshot.settings.profile != "gpu":  # which tests CUDA even where the driver does not answer
        refusal = driver_fault(driver) or refusal
    no_build = missing_build(candidate.provider.build, python.platform, python.glibc)
    if no_build:
        refusal = Reason("platform_unsupported", f"{no_build}.")

    key = replace(candidate.key, driver=driver.version, cuda=driver.cuda)
    candidate = replace(candidate, key=key, skipped=refusal or candidate.skipped)
    gpu, warning = build.gpu_to_test(driver), None
    if gpu is None:
        return candidate
    if gpu.uuid and not driver.are_gpus_alike:
        advice = f"To use it, set CUDA_VISIBLE_DEVICES={gpu.uuid} or pass imprint_runtime.providers()."
        warning = f"Of this machine's different GPUs, {gpu.name} was tested. {advice}"
    return replace(candidate, key=replace(key, gpu=gpu.name), variables=driver.selecting(gpu), warning=warning)


def _on_an_adapter(graphics: Graphics, candidate: Candidate) -> Candidate:
    title, adapter = candidate.provider.title, graphics.adapter
    if not graphics.has_loader:
        message = f"{title} needs the Vulkan loader, libvulkan.so.1, which is missing."
        fix = "Install it (`apt install libvulkan1`, `dnf install vulkan-loader`), with your GPU's Vulkan driver."
        return replace(candidate, skipped=Reason("vulkan_missing", message, fix))
    if adapter:
        return replace(candidate, key=replace(candidate.key, gpu=adapter.name, driver=adapter.driver))
    message = f"{title} finds no graphics adapter."
    fix = "Install the GPU's graphics driver (in a container: NVIDIA_DRIVER_CAPABILITIES=all, or --device /dev/dri)."
    if graphics.adapters:
        message = f"{title} finds only {graphics.adapters[0].name}, which is software and no faster than the CPU."
        fix += f" {ALLOW_SOFTWARE}=1 allows it anyway."
    return replace(candidate, skipped=Reason("no_adapter", message, fix))


def with_test_or_reason(snapshot: Snapshot, candidate: Candidate) -> Candidate:
    """Gives a candidate on a GPU its verdict, and its test or the reason to skip it. The first rule that fits wins."""
    plan, options = candidate.plan, snapshot.options
    trusts_verdicts = snapshot.settings.profile == "auto"  # `gpu` tests on every run
    verdict = _standing_verdict(snapshot, candidate)
    candidate = replace(candidate, verdict=verdict)

    if candidate.skipped:
        return candidate

    if verdict and verdict.result == "broken" and (trusts_verdicts or candidate.role == "installed"):
        message = sentences(f"{candidate.provider.title} failed its smoke test here before.", verdict.reason)
        fix = verdict.fix
        if verdict.blamed:
            fix = sentences(fix, f"A run tests again once {verdict.blamed} loads.")
        elif fix != REPAIR_AND_RETRY:
            fix = sentences(fix, "To test again now, add --retry-gpu.")
        return replace(candidate, skipped=Reason("verdict_broken", message, fix))

    # An image that lacks the GPU lock's runtime was built wrongly, and staging makes that an error.
    if plan.changes_packages and not snapshot.is_writable and candidate.role != "main":
        message = f"{snapshot.environment.root} is read-only, and does not have it."
        return replace(candidate, skipped=Reason("not_writable", message, "Build the image with it."))

    if verdict and trusts_verdicts and not plan.changes_packages:
        return candidate

    if not options.smoke:
        return replace(candidate, verdict=None, test=_cpu_test_for(snapshot, plan))

    until = snapshot.verdicts.paused_until(candidate.key, snapshot.time)
    if until and trusts_verdicts and not options.retry_gpu:
        message = f"The smoke test keeps timing out, so it is not run again before {until:%Y-%m-%d %H:%M} UTC."
        fix = "Check the GPU with `nvidia-smi`. To test again now, add --retry-gpu."
        return replace(candidate, skipped=Reason("smoke_inconclusive", message, fix))

    return replace(candidate, test="gpu")


def _cpu_test_for(snapshot: Snapshot, plan: Plan) -> Literal["cpu"] | None:
    """The test that a plan needs without a GPU: whatever programs get must have run a model on the CPU once."""
    if plan.overlay and not plan.install:  # an overlay did before it got its name
        return None
    contents = snapshot.contents
    last_passed = snapshot.settings.remembered.document.ran_on_cpu
    has_passed = last_passed == fingerprint(plan.packages, snapshot.python.version)
    is_intact = contents.is_intact([*contents.inventory.builds, *contents.inventory.inside("numpy")])
    if has_passed and is_intact and not plan.changes_packages:
        return None
    return "cpu"


def _standing_verdict(snapshot: Snapshot, candidate: Candidate) -> Verdict | None:
    """None if we were told to forget it, or the libraries around the runtime are not those of its test."""
    verdict = snapshot.verdicts.for_key(candidate.key)
    if verdict is None or snapshot.options.retry_gpu or verdict.blamed in snapshot.loads_now:
        return None
    has_new_preloads = not set(snapshot.preloaded) <= set(verdict.preloaded)
    if verdict.result == "ok" and candidate.provider.is_cuda and has_new_preloads:
        return None
    return verdict
