"""Which of a model's measured settings is the best, and why one is out. Pure.

`check` and `tune` differ only in what they count as a setting's cost.
"""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from statistics import median_low

from ...messages import Reason
from ..measure.bench import MORE_TIME, Measured
from ..measure.search import needs_too_much_memory
from ..measure.series import PLAIN_CPU

Cost = Callable[[Measured], float]  # 0 for a setting that was not timed

_AS_FAST = 1.05  # an earlier setting within this of the program's own does it no harm, and stays
_NEAR_EQUAL, _LIKE_MEMORY = 1.1, 1.25  # times within the first are equal, and amounts of GPU memory within the second
_MANY_TIMES = 4  # a setting that needs this many times the others' GPU memory is out
_SMALL_MEMORY = 1e9  # bytes, as which any less counts there. CUDA takes about this much before any model


def usable(runs: Sequence[Measured], cost: Cost) -> list[Measured]:
    """Those that were timed, are shown to be right, and do not need many times the others' memory."""
    found = []
    for run in runs:
        is_right = run.setting == PLAIN_CPU or (run.agrees and not run.defect)
        if cost(run) and is_right and not _is_greedy(run, runs):
            found.append(run)
    return found


def why_unusable(run: Measured, runs: Sequence[Measured]) -> Reason:
    title = run.provider.title
    if run.setting.rewrites:
        title += ", rewritten,"
    if run.fault:
        return Reason("outputs_differ", f"On {title} its answers differ from the CPU's: {run.fault.words}.")
    if run.defect:
        return Reason("known_defect", f"Keep this model off {title}. {run.defect}")
    if not run.ms:
        return why_not_timed(run)
    if _is_greedy(run, runs):
        return Reason("too_much_memory", f"On {title} it needs over twice the usual GPU memory.")
    return Reason("not_compared", f"Nothing shows that the answers on {title} are right: {run.doubt or run.cause}.")


def why_not_timed(run: Measured) -> Reason:
    if run.timed_out:
        return Reason("out_of_time", f"--timeout ran out before it was timed on {run.provider.title}.", MORE_TIME)
    fix = run.remedy or "Run `imprint-setup doctor`."
    return Reason("replay_failed", f"It fails on {run.provider.title} ({run.cause}).", fix)


def _is_greedy(run: Measured, runs: Sequence[Measured]) -> bool:
    if needs_too_much_memory(run, runs):
        return True
    others = [other.gpu_memory for other in runs if other is not run and other.gpu_memory]
    return run.gpu_memory > _MANY_TIMES * max(_SMALL_MEMORY, median_low(others or [math.inf]))


def as_good_as(incumbent: Measured, rivals: Sequence[Measured], cost: Cost) -> list[Measured]:
    """The settings of the incumbent's provider, itself included, that are as fast and whose answers are not wrong."""
    as_fast = _at_most(cost(incumbent) * _AS_FAST, [incumbent, *rivals], cost)
    return [run for run in as_fast if run.provider == incumbent.provider and run.agrees is not False]


def best_of(incumbent: Measured, rivals: Sequence[Measured], cost: Cost, margin: float) -> Measured:
    """The incumbent, unless one of the usable `rivals` is `margin` times as fast. The plainer of them come first.

    Of near equals, the best is the one with less GPU memory, if that is known of all, and then the plainer.
    """
    winners = _at_most(cost(incumbent) / margin, rivals, cost)
    if not winners:
        return incumbent
    equals = _at_most(min(map(cost, winners)) * _NEAR_EQUAL, winners, cost)
    if all(run.gpu_memory or run.provider.is_cpu for run in equals):
        memory = attrgetter("gpu_memory")
        equals = _at_most(min(map(memory, equals)) * _LIKE_MEMORY, equals, memory)
    return equals[0]


def _at_most(limit: float, runs: Sequence[Measured], cost: Cost) -> list[Measured]:
    return [run for run in runs if cost(run) <= limit]
