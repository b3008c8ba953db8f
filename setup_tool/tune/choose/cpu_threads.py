"""Which threads the models that stay on the CPU are to have. `measure/workload.py` lists the counts to try.

Fewer threads are tried for as long as they keep up. A setting wins if, in two measurements, it is `CLEAR_WIN` times as
fast as the program's own; or if it takes clearly less processor time, and the program is no slower.
No answers are compared: the kernels are the CPU's own, as on a machine with that many cores.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..._plumbing.words import duration, sentences
from ...messages import Reason
from ...user_python.imprint_runtime import cores, workers
from ...user_python.imprint_runtime.tuned.store import in_words
from ...user_python.imprint_runtime.tuned.thread_pool import UNCHANGEABLE
from ..measure.bench import Bench, Measured
from ..measure.series import PLAIN_CPU
from ..measure.workload import Timed, Workload, taking_turns
from ..record import Recording
from . import judge
from .choice import CLEAR_WIN, LEAST_GAIN_MS, Costs, Finding

_CLEARLY_LESS, _NO_SLOWER = 1.5, 1.02  # that is a third less processor time, and a program at most 2% longer
_NEAR_EQUAL, _LIKE_BURN = 1.03, 1.1  # of winners within 3% of the fastest, one within 10% of the least burning is taken
_NEXT_TO_NOTHING = 0.08  # of a core. Below that, burning less does not count, and the one with most threads is taken
# No core is to burn while its program waits, only so that no thread sleeps. So a call may also lose a little time:
PART_OF_IDLING = 0.04  # of the idling before it, which counts up to 50 ms. --verify allows that too
NO_GPU = Reason("no_faster", "There is no GPU to try.")
_BEST_AS_IT_IS = Reason("no_faster", "No other threads are clearly faster, or as fast with less processor time.")


def with_threads(staying: Sequence[Finding], bench: Bench, is_long_running: bool) -> Iterator[Finding]:
    """A new finding for each of these."""
    to_measure = []
    for finding in staying:
        why_not = _why_not_measured(finding.recording)
        if why_not:
            yield _with_reason(finding, why_not)
        else:
            to_measure.append(finding)
    for recordings in taking_turns([finding.recording for finding in to_measure]):
        search = _Search(Workload(recordings, bench), is_long_running)
        winner = search.winner()
        for place, recording in enumerate(recordings):
            yield search.finding(next(each for each in to_measure if each.recording is recording), place, winner)


def _why_not_measured(recording: Recording) -> Reason | None:
    holds_for = recording.holds_for
    if holds_for["own_threads"] == UNCHANGEABLE:
        return Reason("left_alone", "Its threads are not timed: the program or OpenMP pins them.")
    if holds_for["cores"] != cores.usable():
        message = f"Its threads are not timed: it had {holds_for['cores']} of the {cores.usable()} cores of `tune`."
        return Reason("left_alone", message, "Put the limit on `imprint-setup tune` itself.")
    return None


def _with_reason(finding: Finding, reason: Reason) -> Finding:
    """Along with why no GPU was good for it, if one was considered."""
    earlier = finding.reason
    if earlier is NO_GPU:
        return replace(finding, reason=reason)
    is_news = reason.code == "tuned" or earlier.code == "no_faster"
    message = sentences(reason.message, earlier.message)
    both = Reason(reason.code if is_news else earlier.code, message, sentences(earlier.fix, reason.fix) or None)
    return replace(finding, reason=both, why_no_gpu=earlier)


class _Search:
    def __init__(self, workload: Workload, is_long_running: bool) -> None:
        self._workload, self._is_long_running = workload, is_long_running
        self._timed: list[Timed] = []  # the program's own comes first. Empty if a replay has failed
        self._wait_ms = 0.0  # for a call. A tuned worker starts by counting the others
        started, at_once = workload.recordings[0].processes, workload.recordings[0].holds_for["workers"]
        if at_once > 1 and (started > at_once or not is_long_running):
            self._wait_ms = started * workers.BETWEEN_STARTS * 1000 / workload.calls

    def winner(self) -> Timed | None:
        """It has beaten the program's own twice."""
        measure, rounds = self._workload.measure, self._workload.candidates()
        timed = measure([PLAIN_CPU, *(setting for settings in rounds[:2] for setting in settings)])
        for settings in rounds[2:]:
            if not timed or self._near_equals(timed[1:])[-1].setting.threads != timed[-1].setting.threads:
                break  # the fewest so far have fallen behind
            more = measure(settings)
            timed = timed + more if more else []
        self._timed = timed
        winners = [rival for rival in timed[1:] if self._beats(rival, timed[0])]
        if not winners:
            return None
        best = self._best_of(winners)
        again = measure([best.setting, PLAIN_CPU])
        if not again:
            self._timed = []
        return best if again and self._beats(*again) else None

    def _beats(self, rival: Timed, own: Timed) -> bool:
        """Whether it is clearly faster; or burns clearly less, while the program is no slower."""
        workload, ms = self._workload, rival.ms + self._wait_ms
        least_gain = 0 if self._is_long_running else LEAST_GAIN_MS / workload.calls
        if ms * CLEAR_WIN <= own.ms and own.ms - ms >= least_gain:
            return True
        allowed = (own.ms + workload.pause_ms) * _NO_SLOWER + workload.idle_ms * PART_OF_IDLING
        burns_less = own.processor_ms > max(rival.processor_ms * _CLEARLY_LESS, rival.processor_ms + least_gain)
        return burns_less and ms + workload.pause_ms <= allowed

    def _near_equals(self, rivals: Sequence[Timed]) -> list[Timed]:
        """Of the fastest, in the time that the program takes for a call and its pause."""
        pause_ms = self._workload.pause_ms
        limit = (min(rival.ms for rival in rivals) + pause_ms) * _NEAR_EQUAL
        return [rival for rival in rivals if rival.ms + pause_ms <= limit]

    def _best_of(self, rivals: Sequence[Timed]) -> Timed:
        """Where it burns no more, the one with more threads is better for a peak, or for a busier program."""
        equals = self._near_equals(rivals)
        limit = max(min(each.processor_ms for each in equals) * _LIKE_BURN, self._workload.pause_ms * _NEXT_TO_NOTHING)
        return max((each for each in equals if each.processor_ms <= limit), key=lambda it: (it.setting.threads, -it.ms))

    def finding(self, finding: Finding, place: int, winner: Timed | None) -> Finding:
        """`finding` says what the GPU was good for, and `place` is its model's in the workload."""
        recording, timed = finding.recording, self._timed
        if not timed:
            failure = self._workload.failure
            return _with_reason(replace(finding, threads_failure=failure), judge.why_not_timed(failure))
        runs = [Measured(each.setting, ms=each.ms_by_model[place], processor_ms=each.processor_ms) for each in timed]
        replayed_calls = sum(step.model == place for step in self._workload.steps)
        finding = replace(finding, thread_runs=runs, replayed_calls=replayed_calls)
        if finding.own and not winner:
            return finding
        before = Costs(recording, 0, self._is_long_running).as_recorded()
        finding = replace(finding, own=runs[0], before_ms=before, after_ms=before)
        if not winner:
            return _with_reason(finding, _BEST_AS_IT_IS)

        run, loading = runs[timed.index(winner)], recording.seconds["sessions"] / recording.total_seconds
        if self._is_long_running and not recording.replaces_sessions:
            loading = 0
        after = before * (loading + (1 - loading) * run.ms / runs[0].ms)
        burn = f"{duration(winner.processor_ms)} of processor time, and not {duration(timed[0].processor_ms)}"
        message = f"Its threads are for {in_words(recording.holds_for)}. A call now takes {burn}."
        if winner.ms > timed[0].ms:
            message += " That is worth the little that it takes longer."
        return _with_reason(replace(finding, winner=run, after_ms=after), Reason("tuned", message))
