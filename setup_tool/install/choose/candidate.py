"""A candidate: one way to run, with the plan that brings it and the test that it needs, or the reason to skip it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ..._plumbing.words import sentences
from ...documents.stored import Key, Verdict
from ...host.adapters import ALLOW_SOFTWARE, Graphics
from ...host.driver import Driver
from ...host.driver_faults import driver_fault
from ...host.hardware import CudaBuild, missing_build
from ...messages import Reason
from ...providers import ON_CPU, Provider
from ...smoke.causes import REPAIR_AND_RETRY
from ...state.survey import Machine, Snapshot
from .plan import Plan, fingerprint

Role = Literal[
    "main",  # the GPU lock's runtime
    "fallback",  # that of a lock which --fallback allows
    "installed",  # the GPU runtime that programs get now, if it is none of those
    "shared",  # the same, to run on the CPU here while other machines use it on their GPUs
    "cpu",  # a runtime in site-packages: for when no GPU works, and for an overlay to rest on
    "beside",  # a plugin for programs to have along with the chosen runtime
]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    role: Role
    provider: Provider
    backend: str
    plan: Plan
    key: Key = field(default_factory=Key)  # of its verdict
    variables: Mapping[str, str] = field(default_factory=dict)  # that make a child use the GPU in `key`
    warnings: tuple[str, ...] = ()  # that hold whenever it is chosen

    skipped: Reason | None = None
    verdict: Verdict | None = None  # an earlier one that still stands
    test: Literal["cpu", "gpu"] | None = None
    is_paused: bool = False  # skipped because its test keeps timing out
    hint: str | None = None  # if it is the CPU's: a fallback that is not allowed, and would fit

    @property
    def is_gpu_runtime(self) -> bool:
        return self.role in ("main", "fallback", "installed")

    @property
    def is_installed(self) -> bool:
        return self.role in ("installed", "shared")


def gpu_candidate(role: Role, provider: Provider, plan: Plan, machine: Machine) -> Candidate:
    """Skipped if this machine cannot run it, or this environment cannot have it."""
    hardware = hardware_for(provider, plan, machine)
    return Candidate(
        role=role,
        provider=provider,
        backend=provider.backend_for(plan.cuda_major),
        plan=plan,
        key=Key(hardware.gpu, hardware.driver, hardware.cuda, machine.python.version, plan.digest),
        variables=hardware.variables,
        warnings=(*hardware.warnings, *_warnings_on(provider, role)),
        skipped=hardware.refusal or plan.conflict,
    )


def unavailable(snapshot: Snapshot, role: Role, provider: Provider) -> Candidate:
    """The skipped candidate of a provider whose lock is missing, or has nothing for this interpreter.

    Its plan is empty.
    """
    lock = snapshot.locks.get(provider.lock)
    if lock:
        lacking = provider.plugin.distribution if provider.plugin and lock.runtime else "GPU build"
        message = f"{lock.path.name} has no {lacking} for {snapshot.machine.python}."
        reason = Reason("platform_unsupported", message)
    else:
        message = f"There is no {provider.lock}.lock.txt in {snapshot.settings.locks}."
        reason = Reason("lock_missing", message, "`imprint-setup lock --from FILE` makes every lock.")
        lock = snapshot.locks[ON_CPU.lock]
    nothing = Plan(lock=lock, build=provider.build, version="", digest="", packages={}, differs=True)
    backend = provider.backend_for(lock.cuda_major)
    return Candidate(role=role, provider=provider, backend=backend, plan=nothing, skipped=reason)


def _warnings_on(provider: Provider, role: Role) -> list[str]:
    how_to_use = None
    if provider.plugin and role != "beside":  # no program names it by itself, as many do CUDA
        how_to_use = "A program must ask for it, with providers=imprint_runtime.providers(), or be tuned."
    if provider.warning:
        return [sentences(provider.warning, how_to_use)]
    return []


@dataclass(frozen=True)
class Hardware:
    """What a provider would run on."""

    refusal: Reason | None = None  # why it cannot; what is unknown refuses nothing
    gpu: str | None = None
    driver: str | None = None
    cuda: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)  # that make a child use that GPU
    warnings: tuple[str, ...] = ()


def hardware_for(provider: Provider, plan: Plan, machine: Machine) -> Hardware:
    if provider.gate == "nvidia-driver":
        return _behind_nvidias_driver(provider, plan, machine)
    if provider.gate == "graphics-adapter":
        return _graphics_adapter(provider, machine.graphics or Graphics())
    return Hardware()


def _behind_nvidias_driver(provider: Provider, plan: Plan, machine: Machine) -> Hardware:
    driver, python = machine.driver or Driver("absent"), machine.python
    build = CudaBuild(plan.cuda_major, plan.version, plan.packages, python.platform)
    gpu = build.gpu_to_test(driver)

    no_build = missing_build(provider.build, python.platform, python.glibc)
    if no_build:
        refusal: Reason | None = Reason("platform_unsupported", f"{no_build}.")
    elif machine.insists:
        refusal = build.gate(driver)
    else:
        refusal = driver_fault(driver) or build.gate(driver)

    if gpu is None:
        return Hardware(refusal, None, driver.version, driver.cuda)
    warnings = []
    if gpu.uuid and not driver.are_gpus_alike:
        advice = f"To use it, set CUDA_VISIBLE_DEVICES={gpu.uuid} or pass imprint_runtime.providers()."
        warnings.append(f"Of this machine's different GPUs, {gpu.name} was tested. {advice}")
    return Hardware(refusal, gpu.name, driver.version, driver.cuda, driver.selecting(gpu), tuple(warnings))


def _graphics_adapter(provider: Provider, graphics: Graphics) -> Hardware:
    if not graphics.has_loader:
        message = f"{provider.title} needs the Vulkan loader, libvulkan.so.1, which is missing."
        fix = "Install it (`apt install libvulkan1`, `dnf install vulkan-loader`), with your GPU's Vulkan driver."
        return Hardware(Reason("vulkan_missing", message, fix))
    if graphics.adapter:
        return Hardware(None, graphics.adapter.name, graphics.adapter.driver)
    fix = "Install the GPU's graphics driver (in a container: NVIDIA_DRIVER_CAPABILITIES=all, or --device /dev/dri)."
    if graphics.adapters:
        name = graphics.adapters[0].name
        message = f"{provider.title} finds only {name}, which is software and no faster than the CPU."
        return Hardware(Reason("no_adapter", message, f"{fix} {ALLOW_SOFTWARE}=1 allows it anyway."))
    return Hardware(Reason("no_adapter", f"{provider.title} finds no graphics adapter.", fix))


def with_test_or_reason(snapshot: Snapshot, candidate: Candidate) -> Candidate:
    """Gives a candidate on a GPU its verdict, and its test or the reason to skip it. The first rule that fits wins."""
    plan, options = candidate.plan, snapshot.options
    trusts_verdicts = snapshot.settings.profile == "auto"
    verdict = _standing_verdict(snapshot, candidate)
    candidate = replace(candidate, verdict=verdict)

    if candidate.skipped:
        return candidate

    if verdict and verdict.result == "broken" and (trusts_verdicts or candidate.is_installed):
        message = sentences(f"{candidate.provider.title} failed its smoke test here before.", verdict.reason)
        fix = sentences(verdict.fix, _how_to_test_again(verdict))
        return replace(candidate, skipped=Reason("verdict_broken", message, fix))

    # An image that lacks the GPU lock's runtime was built wrongly, and staging makes that an error.
    if plan.changes_packages and not snapshot.is_writable and candidate.role != "main":
        message = f"{snapshot.environment.root} is read-only, and does not have it."
        return replace(candidate, skipped=Reason("not_writable", message, "Build the image with it."))

    if verdict and trusts_verdicts and not plan.changes_packages:
        return candidate

    if not options.smoke:
        return replace(candidate, verdict=None, test=cpu_test_for(snapshot, plan))

    until = snapshot.verdicts.paused_until(candidate.key, snapshot.time)
    if until and trusts_verdicts and not options.retry_gpu:
        message = f"The smoke test keeps timing out, so it is not run again before {until:%Y-%m-%d %H:%M} UTC."
        fix = "Check the GPU with `nvidia-smi`. To test again now, add --retry-gpu."
        return replace(candidate, skipped=Reason("smoke_inconclusive", message, fix), is_paused=True)

    return replace(candidate, test="gpu")


def cpu_test_for(snapshot: Snapshot, plan: Plan) -> Literal["cpu"] | None:
    """The test that a plan needs without a GPU: whatever programs get must have run a model on the CPU once."""
    if plan.overlay and not plan.install:  # an overlay did before it got its name
        return None
    contents = snapshot.contents
    last_passed = snapshot.settings.remembered.document.ran_on_cpu
    has_passed = last_passed == fingerprint(plan.packages, snapshot.machine.python.version)
    is_intact = contents.is_intact([*contents.inventory.builds, *contents.inventory.inside("numpy")])
    if has_passed and is_intact and not plan.changes_packages:
        return None
    return "cpu"


def _how_to_test_again(verdict: Verdict) -> str | None:
    if verdict.blamed:
        return f"A run tests again once {verdict.blamed} loads."
    if verdict.fix == REPAIR_AND_RETRY:
        return None
    return "To test again now, add --retry-gpu."


def _standing_verdict(snapshot: Snapshot, candidate: Candidate) -> Verdict | None:
    """None if we were told to forget it, or the libraries around the runtime are not those of its test."""
    verdict = snapshot.verdicts.for_key(candidate.key)
    if verdict is None or snapshot.options.retry_gpu:
        return None
    if verdict.blamed in snapshot.loads_now:
        return None
    has_new_preloads = not set(snapshot.preloaded) <= set(verdict.preloaded)
    if verdict.result == "ok" and candidate.provider.is_cuda and has_new_preloads:
        return None
    return verdict
