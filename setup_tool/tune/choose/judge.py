"""Which of a model's measured settings is the best. Pure. `check` and `tune` differ in what they count as its cost."""

from collections.abc import Callable, Sequence
from statistics import median_low

from ...messages import Reason
from ..measure.bench import Measured
from ..measure.series import PLAIN_CPU

Cost = Callable[[Measured], float | None]  # None for a setting that was not timed

_AS_FAST = 1.05
_NEAR_EQUAL = 1.1
_LIKE_MEMORY = 1.25
_MANY_TIMES = 4
_SMALL_MEMORY = 1e9  # bytes. CUDA takes about this much before any model


def usable(runs: Sequence[Measured], cost: Cost) -> list[Measured]:
    """Those that were timed, are shown to be right, and do not need many times the others' memory."""
    found = []
    for run in runs:
        is_right = run.setting == PLAIN_CPU or (run.agrees and not run.defect)
        if cost(run) and is_right and not is_greedy(run, runs):
            found.append(run)
    return found


def why_unproven(run: Measured) -> Reason:
    """For a run that is not known to be wrong either."""
    message = f"Nothing shows that the answers on {run.provider.title} are right: {run.doubt or run.cause}."
    return Reason("not_compared", message)


def is_greedy(run: Measured, runs: Sequence[Measured]) -> bool:
    others = [other.gpu_memory for other in runs if other is not run and other.gpu_memory]
    if not (run.gpu_memory and others):
        return False
    return run.gpu_memory > _MANY_TIMES * max(_SMALL_MEMORY, median_low(others))


def as_good_as(incumbent: Measured, rivals: Sequence[Measured], cost: Cost) -> list[Measured]:
    """The settings of the incumbent's provider, itself included, that are as fast and whose answers are not wrong."""
    found = []
    for run in _costing_at_most((cost(incumbent) or 0) * _AS_FAST, [incumbent, *rivals], cost):
        if run.provider == incumbent.provider and run.agrees is not False:
            found.append(run)
    return found


def best_of(incumbent: Measured, rivals: Sequence[Measured], cost: Cost, margin: float) -> Measured:
    """The incumbent, unless one of the usable `rivals` is `margin` times as fast. The plainer of them come first.

    Of near equals, the best is the one with less GPU memory, and then the plainer.
    """
    winners = _costing_at_most((cost(incumbent) or 0) / margin, rivals, cost)
    if not winners:
        return incumbent
    fastest = min(cost(run) or 0 for run in winners)
    return _first_with_little_memory(_costing_at_most(fastest * _NEAR_EQUAL, winners, cost))


def _costing_at_most(limit: float, runs: Sequence[Measured], cost: Cost) -> list[Measured]:
    return [run for run in runs if (cost(run) or 0) <= limit]


def _first_with_little_memory(runs: Sequence[Measured]) -> Measured:
    """Simply the first, if the GPU memory of one is unknown."""
    for run in runs:
        if run.gpu_memory is None and not run.provider.is_cpu:
            return runs[0]
    least = min(map(_gpu_memory, runs))
    return _costing_at_most(least * _LIKE_MEMORY, runs, _gpu_memory)[0]


def _gpu_memory(run: Measured) -> int:
    return run.gpu_memory or 0
