"""A candidate: one way to run, with the plan that brings it and the test that it needs, or the reason to skip it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .._plumbing.words import sentences
from ..documents.stored import Key, Verdict
from ..environment.plan import Plan
from ..messages import Reason
from ..providers import ON_CPU, Provider
from .gates import Machine, hardware_for
from .survey import Snapshot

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
