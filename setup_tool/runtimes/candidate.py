"""A candidate: one way to run, and whether this machine can."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..documents.runs import Device
from ..documents.stored import Key
from ..environment.interpreter import Interpreter
from ..environment.plan import Plan
from ..host.adapters import Graphics
from ..host.driver import Driver
from ..messages import Reason


@dataclass(frozen=True)
class Machine:
    python: Interpreter
    driver: Driver | None = None  # None where it was not asked, as under the profile `cpu`
    graphics: Graphics | None = None
    has_other_gpu: bool = False  # a guess, for advice only
    insists: bool = False  # the profile `gpu` tests CUDA even where the driver does not answer


@dataclass(frozen=True, kw_only=True)
class Candidate:
    backend: str
    device: Device
    provider: str  # which decides the smoke test's checks
    plan: Plan
    gate: Reason | None = None  # why this machine cannot run it; what is unknown does not gate
    key: Key = field(default_factory=Key)  # of its verdict
    variables: Mapping[str, str] = field(default_factory=dict)  # that make a child use the GPU in `key`
    is_installed: bool = False  # it is what programs get now, and comes from no lock
    warnings: tuple[str, ...] = ()  # that hold whenever it is chosen
