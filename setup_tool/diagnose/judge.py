"""Which of a model's measured settings is the best. Pure. `check` and `tune` differ in what they count as its cost."""

from collections.abc import Callable, Sequence
from statistics import median_low

from ..documents.reports import Setting
from .measure import Measured

Cost = Callable[[Measured], float | None]  # None for a setting that was not timed

_AS_FAST = 1.05
_NEAR_EQUAL = 1.1
_LIKE_MEMORY = 1.25
_MANY_TIMES = 4
_SMALL_MEMORY = 1e9  # bytes. CUDA takes about this much before any model


def setting_of(run: Measured) -> Setting:
    error = None if run.ms else run.cause
    return Setting(
        run.provider.name, run.options, run.ms, run.changing_ms, run.agrees, error, run.first_answer_ms, run.gpu_memory
    )


def usable(runs: Sequence[Measured], cost: Cost) -> list[Measured]:
    """Those that were timed, whose answers are not wrong, and that do not need many times the others' memory."""
    timed = [run for run in runs if run.agrees is not False and cost(run)]
    return [run for run in timed if not is_greedy(run, runs)]


def is_greedy(run: Measured, runs: Sequence[Measured]) -> bool:
    others = [other.gpu_memory for other in runs if other is not run and other.gpu_memory]
    if not (run.gpu_memory and others):
        return False
    return run.gpu_memory > _MANY_TIMES * max(_SMALL_MEMORY, median_low(others))


def as_good_as(incumbent: Measured, rivals: Sequence[Measured], cost: Cost) -> list[Measured]:
    """The settings of the incumbent's provider, itself included, that are as fast and whose answers are not wrong."""
    limit = (cost(incumbent) or 0) * _AS_FAST
    on_its_provider = [run for run in (incumbent, *rivals) if run.provider == incumbent.provider]
    return [run for run in on_its_provider if run.agrees is not False and (cost(run) or 0) <= limit]


def best_of(incumbent: Measured, rivals: Sequence[Measured], cost: Cost, margin: float) -> Measured:
    """The incumbent, unless one of the usable `rivals` is `margin` times as fast. The plainer of them come first.

    Of near equals, the best is the one with less GPU memory, and then the plainer.
    """

    def cost_of(run: Measured) -> float:
        return cost(run) or 0

    winners = [run for run in rivals if cost_of(run) * margin <= cost_of(incumbent)]
    if not winners:
        return incumbent
    fastest = min(map(cost_of, winners))
    near_equals = [run for run in winners if cost_of(run) <= fastest * _NEAR_EQUAL]
    if any(run.gpu_memory is None and not run.provider.is_cpu for run in near_equals):
        return near_equals[0]
    least = min(run.gpu_memory or 0 for run in near_equals)
    return next(run for run in near_equals if (run.gpu_memory or 0) <= least * _LIKE_MEMORY)
