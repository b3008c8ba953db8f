"""Which setting each replayed model is to have: the right one with which the recorded run takes least. Times are in ms.

That counts starting the provider, making the sessions, and all their calls. --long-running counts a later call, and
making sessions only if the program keeps replacing them. Calls with new shapes and with known ones are timed apart,
and weighted as in the whole recording. A process starts a provider once, so the models that move to it share that
time. One that the program names is started in any case, to learn what its sessions would tell the program.

A program whose own setting is wrong gets the fastest right one. `judge.py` has the rules for near equals and memory.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from statistics import mean
from typing import Any

from ..._plumbing.words import duration
from ...messages import Reason
from ...providers import PROVIDERS_BY_NAME
from ...user_python.imprint_runtime.names import CPU
from ..measure import answers
from ..measure.bench import MORE_TIME, Copy, Fault, Graph, Measured
from ..measure.series import Series
from ..record import Recording
from . import judge

Shares = Mapping[str, float]  # by provider
CLEAR_WIN = 1.15  # a setting replaces the program's own if it is this many times as fast, in two measurements
LEAST_GAIN_MS = 20  # and if a whole run gains this much. Less is lost in the noise of starting a process
_FAR_AHEAD = 3.0  # of both the replay and the recording: then one measurement does, unless the model draws numbers
_BEYOND_DOUBT = 2.0  # a recording this many times as slow as the winner is the second measurement of the program's own
_HARDLY_SLOWER = 1.05  # right answers that are slower than this replace wrong ones only for a gross error
_NO_FASTER = Reason("no_faster", "No other setting is clearly faster.")
_ONE_CALL = Reason("out_of_time", "One call was timed, which does not show what new shapes cost.", MORE_TIME)


@dataclass(frozen=True)
class Costs:
    recording: Recording
    replayed: int  # how many of its timed calls
    is_long_running: bool
    start_shares: Shares = field(default_factory=dict)  # of any other provider, the model pays the whole start

    def of(self, run: Measured) -> float:
        """The figure that decides."""
        if not run.ms:
            return 0
        later_calls = self.recording.counts["later_calls"]
        if not self.is_long_running:
            return self._starting(run) + later_calls * self.later_call(run)
        if not self.recording.replaces_sessions:
            return self.later_call(run)
        replacements = self.recording.counts["replacements"]
        total = replacements * self._another_session(run) + later_calls * self.later_call(run)
        return total / (replacements + later_calls)

    def as_recorded(self) -> float:
        """The same figure for the program's own setting, as the program itself ran."""
        if self.is_long_running and not self.recording.replaces_sessions:
            return self.recording.seconds_for_a_later_call * 1000
        if self.is_long_running:
            return self.recording.total_seconds * 1000 / max(1, self.recording.calls_in_this_way)
        return self.recording.total_seconds * 1000

    def later_call(self, run: Measured) -> float:
        """New shapes are slow on some providers, and a short replay has more of them than a long run."""
        replayed = self.recording.timed[1 : self.replayed]
        new_in_replay = sum(call.is_new for call in replayed) / max(1, len(replayed))
        new_in_use = self.recording.counts["new_shapes"] / max(1, self.recording.counts["later_calls"])
        if self.is_long_running:
            new_in_use = self.recording.latest_new_share
        weight = min(1.0, new_in_use / new_in_replay) if new_in_replay else 0
        return (run.ms + weight * max(0.0, run.changing_ms - run.ms)) * self._scale()

    def is_clear_win(self, before: float, after: float, margin: float = CLEAR_WIN) -> bool:
        return after * margin <= before and (self.is_long_running or before - after >= LEAST_GAIN_MS)

    def calls_to_pay(self, own: Measured, rival: Measured) -> int | None:
        """From how many calls in a run the rival's quicker calls make up for its slower start. None if never."""
        saving = self.later_call(own) - self.later_call(rival)
        if saving <= 0:
            return None
        extra = self._starting(rival) - self._starting(own)
        return self.recording.counts["first_calls"] + max(0, math.ceil(extra / saving))

    def _starting(self, run: Measured) -> float:
        """All but the later calls: each process starts the provider, and each session loads and makes a first call."""
        processes, sessions = self.recording.processes, self.recording.counts["sessions"]
        in_each_process = run.start_ms * self.start_shares.get(run.provider.name, 1) + run.load_ms + run.first_pass[0]
        return processes * in_each_process + max(0, sessions - processes) * self._another_session(run)

    def _another_session(self, run: Measured) -> float:
        return run.again_ms or run.load_ms + run.first_pass[0]

    def _scale(self) -> float:
        """How much more work a usual call is than a replayed one. Only the CPU's times are free of warming up."""
        replayed = [call.seconds for call in self.recording.timed[1 : self.replayed]]
        if self.recording.provider != CPU or not any(replayed) or not self.recording.counts["later_calls"]:
            return 1.0
        return self.recording.seconds_for_a_later_call / mean(replayed)


def lowest_shares(providers: Collection[str], own: Sequence[str]) -> Shares:
    """`own` has each model's provider in the program as it is."""
    return dict.fromkeys(providers, 1 / len(own)) | dict.fromkeys(own, 0.0)


def settled(shares: Shares, choose: Callable[[Shares], Sequence[str]]) -> Shares:
    """Raises the shares until they fit the providers that `choose` picks for the models at those shares."""
    while True:
        chosen, corrected = choose(shares), dict(shares)
        for provider, share in shares.items():
            if share:
                corrected[provider] = max(share, 1 / max(1, chosen.count(provider)))
        if corrected == shares:
            return shares
        shares = corrected


@dataclass(frozen=True)
class Finding:
    """What becomes of one model, and why."""

    recording: Recording
    reason: Reason
    is_settled: bool = False  # every provider could be measured. Otherwise an earlier setting of one stays
    runs: Sequence[Measured] = ()
    thread_runs: Sequence[Measured] = ()  # if it stays on the CPU, and its threads could be timed
    replayed_calls: int = 0  # in those
    threads_failure: Measured | None = None  # if they could not
    why_no_gpu: Reason | None = None  # where `reason` also speaks of its threads
    own: Measured | None = None
    harmless: Sequence[Measured] = ()  # the settings of its provider that are right, and as fast as its own
    winner: Measured | None = None  # that replaces it
    is_a_correction: bool = False  # its winner is there for its answers, fast or not
    graph: Graph = field(default_factory=Graph)
    copy: Copy | None = None  # its winner's
    before_ms: float | None = None
    after_ms: float | None = None
    calls_to_pay: int | None = None

    @property
    def provider(self) -> str:
        """Where it runs from now on."""
        return self.winner.provider.name if self.winner else self.recording.provider

    @property
    def is_unfinished(self) -> bool:
        """Whether the user can mend what kept it from being measured. Otherwise `tune` has done all that it can."""
        code, error = self.reason.code, self.graph.error
        if code in ("replay_failed", "not_compared"):
            lacks_onnx = error is not None and error.code != "model_invalid"
            runs = filter(None, [*self.runs, self.threads_failure])
            return lacks_onnx or any(run.timed_out or run.remedy for run in runs)
        return code in ("out_of_time", "not_recorded") and self.reason.fix is not None


def choose(models: Sequence[Series], others: Sequence[Finding], is_long_running: bool) -> list[Finding]:
    """For all models together, since they share the providers' starts. `others` were not replayed."""

    def findings(shares: Shares, must_repeat: bool) -> list[Finding]:
        return [*(_Choice(model, is_long_running, shares).finding(must_repeat) for model in models), *others]

    def providers(shares: Shares, must_repeat: bool) -> list[str]:
        return [finding.provider for finding in findings(shares, must_repeat)]

    if not models:
        return list(others)
    everything: list[Series | Finding] = [*models, *others]
    shares = lowest_shares(PROVIDERS_BY_NAME, [each.recording.provider for each in everything])
    # First without second measurements, which take time, and then with those of the settings that still win.
    shares = settled(shares, partial(providers, must_repeat=False))
    shares = settled(shares, partial(providers, must_repeat=True))
    return findings(shares, must_repeat=True)


class _Choice:
    """For one model, at given shares of the providers' starts."""

    def __init__(self, series: Series, is_long_running: bool, shares: Shares) -> None:
        self._series, self._recording = series, series.recording
        self._costs = costs = Costs(series.recording, len(series.reference.first_pass), is_long_running, shares)
        self._own = own = series.first_on(series.recording.provider) or series.reference
        self._before = costs.of(own)
        self._right = [run for run in judge.usable(series.runs, costs.of) if run.provider.name not in series.barred]
        self._rivals = [run for run in self._right if run is not own]

    def finding(self, must_repeat: bool) -> Finding:
        series, own, costs = self._series, self._own, self._costs
        if not own.ms:
            return Finding(self._recording, judge.why_not_timed(own), runs=series.runs)
        for provider in (own.provider.name, *self._recording.providers):
            as_it_is = series.first_on(provider) or own
            if as_it_is.fault and (as_it_is is own or answers.is_gross(as_it_is.fault)):
                return self._corrected(as_it_is, as_it_is.fault)
        if series.is_corrected:  # what is right on this program's inputs has been wrong on another's
            return self._found(Reason("no_faster", "Another program has had wrong answers from this model."))
        if costs.replayed == 1 and self._recording.shapes_alternate:
            return self._found(_ONE_CALL, is_settled=False)
        best = judge.best_of(own, self._rivals, costs.of, CLEAR_WIN)
        if not costs.is_clear_win(self._before, costs.of(best)):
            return self._without_a_winner()
        if not must_repeat:
            return self._found(_NO_FASTER, winner=best)
        return self._confirmed(best)

    def _found(self, reason: Reason, **fields: Any) -> Finding:
        """With no further fields, the model is best as its program has it."""
        series, harmless = self._series, judge.as_good_as(self._own, self._rivals, self._costs.of)
        stays = Finding(
            self._recording,
            reason,
            is_settled=True,
            runs=series.runs,
            own=self._own,
            harmless=harmless,
            graph=series.graph,
            before_ms=self._before,
            after_ms=self._before,
        )
        found = replace(stays, **fields)
        return replace(found, copy=series.copy_for(found.winner.setting)) if found.winner else found

    def _corrected(self, run: Measured, fault: Fault) -> Finding:
        """Right comes before fast. A small error, where right answers are clearly slower, is the program's choice."""
        on_cpu, *others = self._right
        best = judge.best_of(on_cpu, others, self._costs.of, margin=1)
        before, after = self._costs.of(run), self._costs.of(best)
        wrong = f"On {run.provider.title}, where the program puts it, {fault.words}."
        if self._costs.is_clear_win(after, before, _HARDLY_SLOWER) and not answers.is_gross(fault):
            price = f"right answers, on {best.provider.title}, take {after / before - 1:.0%} longer"
            return self._found(Reason("outputs_differ", f"{wrong} That is its own choice: {price}."))
        reason = Reason("tuned", f"{wrong} From now on its answers are right.")
        return self._found(reason, winner=best, is_a_correction=True, after_ms=after)

    def _confirmed(self, best: Measured) -> Finding:
        """The best setting wins only if a second measurement says the same, or no noise could explain the first."""
        costs, after = self._costs, self._costs.of(best)
        is_far_ahead = after * _FAR_AHEAD <= min(self._before, costs.as_recorded())
        if self._series.graph.is_random or not is_far_ahead:  # the first ran a copy with fixed numbers
            again, before_again = self._series.once_more(best), costs.as_recorded()
            if not again.ms:
                return self._found(judge.why_not_timed(again), is_settled=False)
            if not self._is_recording_enough(costs.of(again)):
                own_again = self._series.once_more(self._own)
                if not own_again.ms:
                    return self._found(judge.why_not_timed(own_again), is_settled=False)
                before_again = costs.of(own_again)
            if not costs.is_clear_win(before_again, costs.of(again)):
                return self._found(Reason("no_faster", f"{again.provider.title} won once, and not a second time."))
            after = (after + costs.of(again)) / 2
        reason = Reason("tuned", f"It is {self._before / after:.1f} times as fast on {best.provider.title}.")
        calls_to_pay = None if best.provider.is_cpu else costs.calls_to_pay(self._own, best)
        return self._found(reason, winner=best, after_ms=after, calls_to_pay=calls_to_pay)

    def _is_recording_enough(self, rival: float) -> bool:
        """Whether the program's own times can serve as the second measurement of its own setting.

        The program's other threads may have slowed its calls down. So its times count only if they are far behind the
        rival's, or not much longer than the replay's.
        """
        recorded = self._costs.as_recorded()
        if recorded >= rival * _BEYOND_DOUBT:
            return True
        return recorded <= self._before * CLEAR_WIN and self._costs.is_clear_win(min(recorded, self._before), rival)

    def _without_a_winner(self) -> Finding:
        """The reason is about the setting whose calls were quickest, which is the one that the user would ask about."""
        runs, barred = self._series.runs, self._series.barred
        own, later_call = self._own, self._costs.later_call
        others = [run for run in runs if run is not own and run.provider.name not in barred]
        failed = [run for run in others if not (run.ms or run.gave_up) and self._had_to_run(run)]
        timed = sorted(filter(attrgetter("ms"), others), key=later_call)
        faster = [run for run in timed if later_call(run) * CLEAR_WIN <= later_call(own)]
        faster.sort(key=lambda run: run not in self._rivals)
        reason, calls = _NO_FASTER, None
        if faster and faster[0] in self._rivals:
            calls = self._costs.calls_to_pay(own, faster[0])
            reason = self._why_too_short(faster[0].provider.title, calls)
        elif faster:
            reason = judge.why_unusable(faster[0], runs)
        elif failed:
            reason = judge.why_not_timed(failed[0])
        elif barred:
            reason = next(iter(barred.values()))
        elif own.doubt:
            reason = judge.why_unusable(own, [own])
        elif timed:
            times = f"{duration(later_call(own))}, and {duration(later_call(timed[0]))} on {timed[0].setting}"
            reason = Reason("no_faster", f"{reason.message} A call takes {times}.")
        return self._found(reason, calls_to_pay=calls, is_settled=not failed and reason.code != "not_compared")

    def _had_to_run(self, run: Measured) -> bool:
        """Many models cannot be rewritten or captured, and are none the worse for it."""
        return run.setting.is_only_providers or run.timed_out or run.setting in self._series.earlier

    def _why_too_short(self, title: str, calls: int | None) -> Reason:
        if self._recording.replaces_sessions:
            message = f"Calls are faster on {title}, but the program keeps making new sessions, which is slower there."
            return Reason("too_few_calls", message, "Make the session once, and tune again.")
        message = f"Calls are faster on {title}, but with the time to start, this run would gain little or nothing."
        if calls and calls > self._recording.calls:
            message += f" It would pay after about {calls:,} calls."
        return Reason("too_few_calls", message, "If real runs are longer, tune with --long-running.")
