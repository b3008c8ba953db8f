"""Which threads the models that stay on the CPU are to have. Of near equals, the one that burns less wins.

No answers are compared: the kernels are the CPU's own, as on a machine with that many cores.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from ..._plumbing.words import duration
from ...messages import Reason
from ...user_python.imprint_runtime import cores
from ...user_python.imprint_runtime.tuned.store import in_words
from ...user_python.imprint_runtime.tuned.thread_pool import UNCHANGEABLE
from ..measure.bench import Bench, Measured
from ..measure.series import PLAIN_CPU
from ..measure.workload import Timed, Workload, taking_turns
from ..record import Recording
from . import judge
from .choice import CLEAR_WIN, LEAST_GAIN_MS, Costs, Finding

_NO_SLOWER = 1.02
_NEAR_EQUAL = 1.03
_CLEARLY_LESS, _LIKE_BURN = 1.5, 1.1  # processor time
_NEXT_TO_NOTHING = 0.05  # of a core
_NOW_AND_THEN_MS, _PART_OF_A_PAUSE = 10, 0.1
_BEST_AS_IT_IS = Reason("no_faster", "No other threads are clearly faster, or as fast with less processor time.")


def with_threads(staying: Sequence[Finding], bench: Bench, is_long_running: bool) -> Iterator[Finding]:
    """A new finding for each of these."""
    to_measure = []
    for finding in staying:
        why_not = _why_not_measured(finding.recording)
        if why_not:
            yield finding if finding.runs else replace(finding, reason=why_not)
        else:
            to_measure.append(finding)
    for recordings in taking_turns([finding.recording for finding in to_measure]):
        workload = Workload(recordings, bench)
        timed, winner = search(workload, is_long_running)
        for place, recording in enumerate(recordings):
            finding = next(each for each in to_measure if each.recording is recording)
            if timed:
                yield _found(finding, workload, place, timed, winner, is_long_running)
            else:
                yield replace(finding, reason=judge.why_not_timed(workload.failure))


def _why_not_measured(recording: Recording) -> Reason | None:
    holds_for = recording.holds_for
    if holds_for["own_threads"] == UNCHANGEABLE:
        return Reason("left_alone", "It is left as it is: its program pins each thread.")
    if holds_for["cores"] != cores.usable():
        message = (
            f"Its threads are not timed: it could use {holds_for['cores']} of the {cores.usable()} cores of `tune`."
        )
        return Reason("left_alone", message, "Put the limit on `imprint-setup tune` itself.")
    return None


def search(workload: Workload, is_long_running: bool) -> tuple[list[Timed], Timed | None]:
    """All that was timed, the program's own first, and what has beaten that twice. Nothing if a replay fails."""
    rounds, pause_ms = workload.candidates(), workload.pause_ms
    least_gain_ms = 0 if is_long_running else LEAST_GAIN_MS / workload.calls
    timed = workload.measure([PLAIN_CPU, *(setting for settings in rounds[:2] for setting in settings)])
    for settings in rounds[2:]:
        if not timed or near_equals(timed[1:], pause_ms)[-1].setting.threads != timed[-1].setting.threads:
            break  # the fewest so far have fallen behind
        more = workload.measure(settings)
        timed = timed + more if more else []
    winners = [rival for rival in timed[1:] if beats(rival, timed[0], pause_ms, least_gain_ms)]
    if not winners:
        return timed, None
    best = best_of(winners, pause_ms)
    again = workload.measure([best.setting, PLAIN_CPU])
    if not again:
        return [], None
    return timed, best if beats(again[0], again[1], pause_ms, least_gain_ms) else None


def beats(rival: Timed, own: Timed, pause_ms: float, least_gain_ms: float) -> bool:
    """Whether it is clearly faster; or burns clearly less, while the program is no slower."""
    if rival.ms * CLEAR_WIN <= own.ms and own.ms - rival.ms >= least_gain_ms:
        return True
    allowed = own.ms * _NO_SLOWER + may_lose_ms(pause_ms)
    saved = own.processor_ms - rival.processor_ms
    return rival.ms <= allowed and rival.processor_ms * _CLEARLY_LESS < own.processor_ms and saved >= least_gain_ms


def may_lose_ms(pause_ms: float) -> float:
    """For a call's pause. A program that calls now and then must not burn a core so that no thread has to wake."""
    return pause_ms * (_PART_OF_A_PAUSE if pause_ms >= _NOW_AND_THEN_MS else _NO_SLOWER - 1)


def near_equals(rivals: Sequence[Timed], pause_ms: float) -> list[Timed]:
    """Of the fastest, in the time that the program takes for a call and its pause."""
    limit = (min(rival.ms for rival in rivals) + pause_ms) * _NEAR_EQUAL
    return [rival for rival in rivals if rival.ms + pause_ms <= limit]


def best_of(rivals: Sequence[Timed], pause_ms: float) -> Timed:
    equals = near_equals(rivals, pause_ms)
    limit = max(min(each.processor_ms for each in equals) * _LIKE_BURN, pause_ms * _NEXT_TO_NOTHING)
    return min((each for each in equals if each.processor_ms <= limit), key=attrgetter("ms"))


def _found(
    finding: Finding, workload: Workload, place: int, timed: list[Timed], winner: Timed | None, is_long_running: bool
) -> Finding:
    """`finding` says what the GPU was good for, and `place` is its model's in the workload."""
    recording, own = finding.recording, timed[0]
    runs = [Measured(each.setting, ms=each.ms_by_model[place], processor_ms=each.processor_ms) for each in timed]
    finding = replace(finding, thread_runs=runs, replayed_calls=len(workload.replayed[place]))
    before = Costs(recording, 0, is_long_running).as_recorded()
    if winner is None and finding.own:
        return finding
    if winner is None:
        reason = finding.reason if finding.reason.code != "no_faster" else _BEST_AS_IT_IS
        return replace(finding, reason=reason, own=runs[0], before_ms=before, after_ms=before)

    run = runs[timed.index(winner)]
    loading = recording.seconds["sessions"] / recording.total_seconds
    if is_long_running and not recording.replaces_sessions:
        loading = 0
    after = before * (loading + (1 - loading) * run.ms / runs[0].ms)
    burn = f"{duration(winner.processor_ms)} of processor time, and not {duration(own.processor_ms)}"
    message = f"For {in_words(recording.holds_for)}, a call now takes {burn}."
    if finding.reason.code != "no_faster":  # why it is on no GPU
        message += f" {finding.reason.message}"
    reason = Reason("tuned", message, finding.reason.fix)
    return replace(finding, reason=reason, own=runs[0], winner=run, before_ms=before, after_ms=after)
