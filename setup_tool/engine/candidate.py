"""A candidate: one way to run, and whether this machine can."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..documents.stored import Key
from ..environment.plan import Plan
from ..messages import Reason
from ..providers import ON_CPU, Provider
from .gates import Machine, hardware_for


@dataclass(frozen=True, kw_only=True)
class Candidate:
    provider: Provider
    backend: str
    plan: Plan
    gate: Reason | None = None  # why this machine cannot run it; what is unknown does not gate
    key: Key = field(default_factory=Key)  # of its verdict
    variables: Mapping[str, str] = field(default_factory=dict)  # that make a child use the GPU in `key`
    is_installed: bool = False  # it is what programs get now, and comes from no lock
    warnings: tuple[str, ...] = ()  # that hold whenever it is chosen

    @property
    def device(self) -> str:
        return self.provider.device


def on_cpu(plan: Plan, *, is_installed: bool = False) -> Candidate:
    return Candidate(provider=ON_CPU, backend="cpu", plan=plan, is_installed=is_installed)


def on_gpu(machine: Machine, provider: Provider, plan: Plan, *, is_installed: bool = False) -> Candidate:
    hardware = hardware_for(provider, plan, machine)
    return Candidate(
        provider=provider,
        backend=provider.backend_for(plan.cuda_major),
        plan=plan,
        gate=hardware.refusal,
        key=Key(hardware.gpu, hardware.driver, hardware.cuda, machine.python.version, plan.digest),
        variables=hardware.variables,
        is_installed=is_installed,
        warnings=(*hardware.warnings, *filter(None, [provider.warning])),
    )
