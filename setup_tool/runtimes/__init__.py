"""The ways to run. To add one, write a module that makes its Candidate, and list its lock here."""

from collections.abc import Callable

from ..environment.plan import Plan
from . import cuda, webgpu
from .candidate import Candidate, Machine

# Each GPU lock's candidate, best first.
FROM_LOCK: dict[str, Callable[[Machine, Plan], Candidate]] = {
    "gpu": cuda.candidate,
    "cuda12": cuda.candidate,
    "cuda12-legacy": cuda.candidate,
    "webgpu": webgpu.candidate,
}
