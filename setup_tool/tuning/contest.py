"""Replays one recorded model with each setting, and says which it is to have, and why."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..diagnose import judge
from ..diagnose.measure import Bench, Measured
from ..diagnose.series import Series
from ..messages import Progress, Reason
from ..providers import ON_CPU, Provider
from ..target.imprint_runtime.decision import is_same_folder
from .costs import Costs
from .recordings import Recording

_CLEAR_WIN = 1.15
_LEAST_GAIN_MS = 20  # in a whole run. Less is lost in the noise of starting a process
_BEYOND_DOUBT = 2.0  # against the program's own times, which then serve as their second measurement
_MORE_TIME = "Allow more time with --timeout."


@dataclass(frozen=True)
class Rules:
    """What is the same for every model of a run."""

    home: Path
    providers: Sequence[Provider]  # on the GPU
    may_go_uncompared: Collection[Provider]
    is_long_running: bool
    is_cudnn_optional: bool


@dataclass(frozen=True, kw_only=True)
class Finding:
    recording: Recording
    reason: Reason
    is_settled: bool = True  # otherwise the model could not be measured this time, and an earlier setting stays
    runs: Sequence[Measured] = ()
    own: Measured | None = None
    winner: Measured | None = None  # that replaces it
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


def why_not_replayed(recording: Recording, rules: Rules) -> Finding | None:
    def unsettled(reason: Reason) -> Finding:
        return Finding(recording=recording, reason=reason, is_settled=False)

    if not is_same_folder(recording.home, str(rules.home)):
        message = f"It ran in another environment, {Path(recording.home).parent}."
        return unsettled(Reason("left_alone", message, "Name that one with --venv."))
    if recording.left_alone:
        return Finding(
            recording=recording, reason=Reason("left_alone", f"It is left as it is: {recording.left_alone}.")
        )
    if not recording.calls:
        return unsettled(Reason("never_run", "It was loaded, and never run.", "Tune a command that runs it."))
    if not (recording.kept and recording.options_file):
        return unsettled(Reason("not_recorded", "None of its inputs could be kept."))
    if recording.model_file is None:
        return unsettled(Reason("not_recorded", "Its file has gone or changed since the program loaded it."))
    if _provider_of(recording, rules) is None:
        return unsettled(Reason("left_alone", f"It is left as it is: {recording.provider} is not proven here."))
    return None


def contest(
    recording: Recording, name: str, bench: Bench, rules: Rules, started: Collection[str], progress: Progress
) -> Finding:
    own_provider = _provider_of(recording, rules) or ON_CPU
    workload = {
        "kind": "recorded",
        "model": recording.model_file,
        "options": recording.options_file,
        "calls": [call.file for call in recording.kept],
        "folder": recording.working_folder,
        "makes_sessions_again": recording.counts["sessions"] > recording.processes,
    }
    series = Series(
        replace(bench, workload=workload),
        name,
        sorted(rules.providers, key=lambda provider: provider != own_provider),
        progress,
        rules.is_cudnn_optional,
        own=(own_provider, recording.options),
    )
    if series.on_cpu().ms:
        series.on_gpu()
    own = next((run for run in series.runs if run.provider == own_provider), series.reference)
    if not own.ms:
        return Finding(recording=recording, reason=_why_not_timed(own), is_settled=False, runs=series.runs)
    costs = Costs(recording, len(series.reference.first_pass), rules.is_long_running, started)
    return _decide(series, own, costs, rules)


def _provider_of(recording: Recording, rules: Rules) -> Provider | None:
    return next((each for each in (ON_CPU, *rules.providers) if each.name == recording.provider), None)


def _decide(series: Series, own: Measured, costs: Costs, rules: Rules) -> Finding:
    rivals = []
    for run in judge.usable(series.runs, costs.of):
        if run is not own and (run.agrees or run.provider.is_cpu or run.provider in rules.may_go_uncompared):
            rivals.append(run)
    best = judge.best_of(own, rivals, costs.of, _CLEAR_WIN)
    before, after = costs.of(own) or 0, costs.of(best) or 0
    stays = Finding(
        recording=costs.recording,
        reason=Reason("no_faster", "No other setting is clearly faster."),
        runs=series.runs,
        own=own,
        before_ms=before,
        after_ms=before,
    )
    if not _is_clear_win(before, after, costs):
        return _with_reason_to_stay(stays, own, rivals, costs)

    again = series.once_more(best, to_come=1)
    own_again, before_again = own, costs.as_recorded()
    if again.ms and before_again < (costs.of(again) or 0) * _BEYOND_DOUBT:
        own_again = series.once_more(own, to_come=0)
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


def _is_clear_win(before: float, after: float, costs: Costs) -> bool:
    return after * _CLEAR_WIN <= before and (costs.is_long_running or before - after >= _LEAST_GAIN_MS)


def _with_reason_to_stay(stays: Finding, own: Measured, rivals: Sequence[Measured], costs: Costs) -> Finding:
    """The reason is about the setting whose calls were quickest, which is the one that the user would ask about."""
    others = [run for run in stays.runs if run is not own]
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
    elif own.provider.is_cpu:
        stays = replace(stays, reason=Reason("no_faster", "The GPU is no faster on these inputs."))
    return replace(stays, is_settled=not failed)


def _why_too_short(run: Measured, calls: int | None, costs: Costs) -> Reason:
    title = run.provider.title
    if costs.replaces_sessions:
        message = f"Calls are faster on {title}, but the program keeps making new sessions, which is slower there."
        return Reason("too_few_calls", message, "Make the session once, and tune again.")
    message = f"Calls are faster on {title}, but with the time to start, this run would gain little or nothing."
    if calls and calls > costs.recording.calls:
        message = f"Calls are faster on {title}, but it starts slower. It would pay after about {calls:,} calls."
    return Reason("too_few_calls", message, "If real runs are longer, tune with --long-running.")


def _why_ruled_out(run: Measured, runs: Sequence[Measured]) -> Reason:
    title = run.provider.title
    if run.agrees is False:
        return Reason("outputs_differ", f"{title} is faster, but its answers differ from the CPU's.")
    if judge.is_greedy(run, runs):
        return Reason("too_much_memory", f"{title} is faster only with many times the usual GPU memory.")
    message = f"{title} is faster, but it is a plugin, and this model's answers cannot be compared."
    return Reason("not_compared", message, f"`--fallback {run.provider.allowed_by}` allows it anyway.")


def _why_not_timed(run: Measured) -> Reason:
    if run.timed_out:
        return Reason("out_of_time", f"--timeout ran out before it was timed on {run.provider.title}.", _MORE_TIME)
    fix = "Add cuDNN with `imprint-setup --without none`." if run.lacks_cudnn else None
    return Reason("replay_failed", f"It fails on {run.provider.title} ({run.cause}).", fix)
