"""The CPU. Every build runs there, so the plan can be the CPU lock's or keep what is installed."""

from ..environment.plan import Plan
from ..target.imprint_runtime.names import CPU
from .candidate import Candidate


def candidate(plan: Plan, *, is_installed: bool = False) -> Candidate:
    return Candidate(backend="cpu", device="cpu", provider=CPU, plan=plan, is_installed=is_installed)
