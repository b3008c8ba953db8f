"""Which setting each replayed model is to have, by what the recorded run would cost with it. Times are in ms.

A process starts a provider once, for all its models, so those that move to it share that cost. One that the program
names is started in any case, to learn what its sessions would tell the program.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import mean

from ..._plumbing.words import duration
from ...messages import Reason
from ...user_python.imprint_runtime.names import CPU
from ..measure import answers
from ..measure.bench import Fault, Measured
from ..measure.graphs import Graph
from ..measure.series import Series
from ..record import Recording
from . import judge

Shares = Mapping[str, float]  # by provider
_CLEAR_WIN = 1.15
_LEAST_GAIN_MS = 20  # in a whole run. Less is lost in the noise of starting a process
_BEYOND_DOUBT = 2.0  # a win that noise does not explain
_MORE_TIME = "Allow more time with --timeout."


@dataclass(frozen=True)
class Costs:
    recording: Recording
    replayed: int  # how many of its timed calls
    is_long_running: bool
    start_shares: Shares = field(default_factory=dict)  # of any other provider, the model pays the whole start

    def of(self, run: Measured) -> float | None:
        """The figure that decides."""
        if not run.ms:
            return None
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
        known, new = run.ms or 0, run.changing_ms or 0
        replayed = self.recording.timed[1 : self.replayed]
        new_in_replay = sum(call.is_new for call in replayed) / max(1, len(replayed))
        weight = min(1.0, self._share_of_new_shapes() / new_in_replay) if new_in_replay else 0
        return (known + weight * max(0.0, new - known)) * self._scale()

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

    def _share_of_new_shapes(self) -> float:
        counts = self.recording.counts
        if self.is_long_running:
            return self.recording.latest_new_share
        return counts["new_shapes"] / max(1, counts["later_calls"])

    def _scale(self) -> float:
        """How much more work a usual call is than a replayed one. Only the CPU's times are free of warming up."""
        replayed = [call.seconds for call in self.recording.timed[1 : self.replayed]]
        if self.recording.provider != CPU or not any(replayed) or not self.recording.counts["later_calls"]:
            return 1.0
        return self.recording.seconds_for_a_later_call / mean(replayed)


def lowest_shares(providers: Collection[str], own: Sequence[str]) -> Shares:
    """`own` has each model's provider in the program as it is."""
    return {provider: 0 if provider in own else 1 / len(own) for provider in providers}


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


@dataclass(frozen=True, kw_only=True)
class Finding:
    recording: Recording
    reason: Reason
    is_settled: bool = True  # otherwise the model could not be measured this time, and an earlier setting stays
    runs: Sequence[Measured] = ()
    own: Measured | None = None
    harmless: Sequence[Measured] = ()  # the settings of its provider that are right, and as fast as its own
    winner: Measured | None = None  # that replaces it
    is_a_correction: bool = False  # its winner is there for its answers, fast or not
    graph: Graph | None = None
    before_ms: float | None = None
    after_ms: float | None = None
    calls_to_pay: int | None = None

    @property
    def provider(self) -> str:
        """Where it runs from now on."""
        return self.winner.provider.name if self.winner else self.recording.provider

    @property
    def outcome(self) -> Measured | None:
        return self.winner or self.own


def choose(
    models: Sequence[Series], others: Sequence[Finding], gpus: Sequence[str], is_long_running: bool
) -> list[Finding]:
    """The costliest model's first. `gpus` names the proven providers, and `others` are of models not replayed.

    The models are chosen for together, since they share the providers' starts.
    """
    fixed = [finding.provider for finding in others]
    own = [*fixed, *(model.recording.provider for model in models)]

    def findings(shares: Shares, must_repeat: bool) -> list[Finding]:
        found = []
        for model in models:
            costs = Costs(model.recording, len(model.reference.first_pass), is_long_running, shares)
            found.append(_choose_one(model, costs, must_repeat))
        return found

    def providers(shares: Shares, must_repeat: bool) -> list[str]:
        return [*fixed, *(finding.provider for finding in findings(shares, must_repeat))]

    if not models:
        return list(others)
    shares = lowest_shares(gpus, own)
    # First without second measurements, which take time, and then with those of the settings that still win.
    shares = settled(shares, partial(providers, must_repeat=False))
    shares = settled(shares, partial(providers, must_repeat=True))
    return sorted([*findings(shares, must_repeat=True), *others], key=lambda each: -each.recording.total_seconds)


def _choose_one(series: Series, costs: Costs, must_repeat: bool) -> Finding:
    own = series.first_on(costs.recording.provider) or series.reference
    if not own.ms:
        return Finding(recording=costs.recording, reason=_why_not_timed(own), is_settled=False, runs=series.runs)
    right = [run for run in judge.usable(series.runs, costs.of) if run.provider.name not in series.barred]
    rivals = [run for run in right if run is not own]
    before = costs.of(own) or 0
    stays = Finding(
        recording=costs.recording,
        reason=Reason("no_faster", "No other setting is clearly faster."),
        runs=series.runs,
        own=own,
        harmless=judge.as_good_as(own, rivals, costs.of),
        graph=series.graph,
        before_ms=before,
        after_ms=before,
    )
    for provider in (own.provider.name, *costs.recording.providers):
        as_it_is = series.first_on(provider) or own
        if as_it_is.fault and (as_it_is is own or answers.is_gross(as_it_is.fault)):
            return _corrected(stays, as_it_is, as_it_is.fault, right, costs)
    if series.is_corrected:  # what is right on this program's inputs has been wrong on another's
        return replace(stays, reason=Reason("no_faster", "Another program has had wrong answers from this model."))
    best = judge.best_of(own, rivals, costs.of, _CLEAR_WIN)
    if not _is_clear_win(before, costs.of(best) or 0, costs):
        return _with_reason_to_stay(stays, own, rivals, series.barred, costs)
    if not must_repeat:
        return replace(stays, winner=best)
    return _confirmed(stays, own, best, series, costs)


def _corrected(stays: Finding, own: Measured, fault: Fault, right: Sequence[Measured], costs: Costs) -> Finding:
    """Right comes before fast. Only a small error, where right answers are clearly slower, is the program's choice."""
    best = judge.best_of(right[0], right[1:], costs.of, margin=1)  # the first is the CPU
    before, after = costs.of(own) or 0, costs.of(best) or 0
    wrong = f"On {own.provider.title}, where the program puts it, {fault.words}."
    if _is_clear_win(after, before, costs) and not answers.is_gross(fault):
        price = f"right answers, on {best.setting}, take {after / before:.1f} times as long"
        return replace(stays, reason=Reason("outputs_differ", f"{wrong} That is its own choice: {price}."))
    reason = Reason("tuned", f"{wrong} From now on its answers are right.")
    return replace(stays, reason=reason, winner=best, is_a_correction=True, after_ms=after)


def _confirmed(stays: Finding, own: Measured, best: Measured, series: Series, costs: Costs) -> Finding:
    """The best setting wins only if a second measurement says the same."""
    before, after = costs.of(own) or 0, costs.of(best) or 0
    again = series.once_more(best)
    own_again, before_again = own, costs.as_recorded()
    if again.ms and not _is_recording_enough(before, costs.of(again) or 0, costs):
        own_again = series.once_more(own)
        before_again = costs.of(own_again) or 0
    for run in (again, own_again):
        if not run.ms:
            return replace(stays, reason=_why_not_timed(run), is_settled=False)
    after_again = costs.of(again) or 0
    if not _is_clear_win(before_again, after_again, costs):
        return replace(stays, reason=Reason("no_faster", f"{best.provider.title} won once, and not a second time."))

    after = (after + after_again) / 2
    reason = Reason("tuned", f"It is {before / after:.1f} times as fast on {best.provider.title}.")
    calls_to_pay = None if best.provider.is_cpu else costs.calls_to_pay(own, best)
    return replace(stays, reason=reason, winner=best, after_ms=after, calls_to_pay=calls_to_pay)


def _is_recording_enough(replayed: float, rival: float, costs: Costs) -> bool:
    """Whether the program's own times can serve as the second measurement of its own setting.

    The program's other threads may have slowed its calls down. So its times count only if they are far behind the
    rival's, or not much longer than the replay's.
    """
    recorded = costs.as_recorded()
    if recorded >= rival * _BEYOND_DOUBT:
        return True
    return recorded <= replayed * _CLEAR_WIN and _is_clear_win(min(recorded, replayed), rival, costs)


def _is_clear_win(before: float, after: float, costs: Costs) -> bool:
    return after * _CLEAR_WIN <= before and (costs.is_long_running or before - after >= _LEAST_GAIN_MS)


def _with_reason_to_stay(
    stays: Finding, own: Measured, rivals: Sequence[Measured], barred: Mapping[str, Reason], costs: Costs
) -> Finding:
    """The reason is about the setting whose calls were quickest, which is the one that the user would ask about."""
    others = [run for run in stays.runs if run is not own and run.provider.name not in barred]
    failed = [run for run in others if not (run.ms or run.gave_up)]
    faster = [run for run in others if run.ms and costs.later_call(run) * _CLEAR_WIN <= costs.later_call(own)]
    faster.sort(key=lambda run: (run not in rivals, costs.later_call(run)))
    if faster and faster[0] in rivals:
        calls = costs.calls_to_pay(own, faster[0])
        stays = replace(stays, reason=_why_too_short(faster[0], calls, costs), calls_to_pay=calls)
    elif faster:
        stays = replace(stays, reason=_why_ruled_out(faster[0], stays.runs))
    elif failed:
        stays = replace(stays, reason=_why_not_timed(failed[0]))
    elif own.doubt and not barred:
        stays = replace(stays, reason=judge.why_unproven(own))
    elif barred:
        stays = replace(stays, reason=next(iter(barred.values())))
    elif own.provider.is_cpu and others:
        stays = replace(stays, reason=_why_not_the_gpu(own, others, costs))
    return replace(stays, is_settled=not failed and stays.reason.code != "not_compared")


def _why_not_the_gpu(own: Measured, on_gpu: Sequence[Measured], costs: Costs) -> Reason:
    times = [costs.later_call(run) for run in on_gpu if run.ms]
    if not times:
        return Reason("no_faster", "The GPU is much slower on these inputs.")
    there, on_cpu = min(times), costs.later_call(own)
    verdict = "The GPU is no faster" if there >= on_cpu else "The GPU is hardly faster"
    return Reason("no_faster", f"{verdict}: a call takes {duration(there)} there, and {duration(on_cpu)} on the CPU.")


def _why_too_short(run: Measured, calls: int | None, costs: Costs) -> Reason:
    title = run.provider.title
    if costs.recording.replaces_sessions:
        message = f"Calls are faster on {title}, but the program keeps making new sessions, which is slower there."
        return Reason("too_few_calls", message, "Make the session once, and tune again.")
    message = f"Calls are faster on {title}, but with the time to start, this run would gain little or nothing."
    if calls and calls > costs.recording.calls:
        message = f"Calls are faster on {title}, but it starts slower. It would pay after about {calls:,} calls."
    return Reason("too_few_calls", message, "If real runs are longer, tune with --long-running.")


def _why_ruled_out(run: Measured, runs: Sequence[Measured]) -> Reason:
    title = run.provider.title
    if run.fault:
        return Reason("outputs_differ", f"{title} is faster, but its answers differ from the CPU's: {run.fault.words}.")
    if judge.is_greedy(run, runs):
        return Reason("too_much_memory", f"{title} is faster only with many times the usual GPU memory.")
    return judge.why_unproven(run)


def _why_not_timed(run: Measured) -> Reason:
    if run.timed_out:
        return Reason("out_of_time", f"--timeout ran out before it was timed on {run.provider.title}.", _MORE_TIME)
    fix = "Add cuDNN with `imprint-setup --without none`." if run.lacks_cudnn else None
    return Reason("replay_failed", f"It fails on {run.provider.title} ({run.cause}).", fix)
