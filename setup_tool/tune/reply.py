"""What the reply of `tune` says of its findings. Pure."""

import os
from collections.abc import Sequence
from dataclasses import replace

from .._plumbing.words import amount, count, duration, listed
from ..documents.reports import ModelResult, Verification
from ..documents.stored import SettingFields, TunedModel
from ..environment.launch import Ended
from ..messages import Reason
from ..packages import OPTIONAL
from ..user_python.imprint_runtime.decision import Decision, is_same_folder
from ..user_python.imprint_runtime.record import copies
from .choose.choice import Finding
from .measure.bench import Measured
from .record import Recording
from .save import harmless_run, is_ended_by, unneeded_libraries

_BOUNDS = {
    "bytes": f"the bound on bytes ({amount(copies.MOST_INPUT_BYTES)} for a model, {amount(copies.MOST_BYTES)} in all)",
    "disk": "the bound on disk space (a quarter of what is free in the cache folder)",
}
_NOISE = 1.02


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Each path's end, with as many folders as tell it from the others."""

    def end_of(name: str, parts: int) -> str:
        return os.sep.join(name.split(os.sep)[-parts:])

    short = {}
    for name in names:
        parts = 1
        while any(other != name and end_of(other, parts) == end_of(name, parts) for other in names):
            parts += 1
        short[name] = end_of(name, parts)
    return short


def result_of(finding: Finding, saved: Sequence[TunedModel]) -> ModelResult:
    """`saved` has the model's live entry, which is an earlier one if this run found no winner."""
    in_force = next(iter(saved), None)
    recording, outcome = finding.recording, finding.outcome
    now, reason = recording.own, finding.reason
    if in_force and reason.code == "left_alone":
        reason = replace(reason, message=f"{reason.message} An earlier setting stays, for sessions that can take it.")
    if in_force and (reason.code == "left_alone" or not in_force.reaches(recording.provider)):
        in_force = None
    if in_force:
        now = in_force.setting
        if finding.winner is None:
            reason = Reason(reason.code, f"{reason.message} Its earlier setting stays.", reason.fix)
            if harmless_run(in_force, finding) is not finding.own:
                outcome = None
    after_ms = compared = gpu_memory = None
    compared_calls = 0
    if outcome:
        after_ms, gpu_memory = finding.after_ms, outcome.gpu_memory
        if not outcome.provider.is_cpu:
            compared, compared_calls = outcome.agrees is not None, outcome.compared_calls
    return ModelResult(
        model=recording.name,
        calls=recording.calls,
        sessions=recording.counts["sessions"],
        processes=recording.processes,
        recorded_calls=len(recording.kept),
        replayed_calls=len(finding.runs[0].first_pass) if finding.runs else 0,
        compared_calls=compared_calls,
        before=SettingFields(**recording.own._asdict()),
        **now._asdict(),
        tuned=in_force is not None,
        before_ms=finding.before_ms,
        after_ms=after_ms,
        compared=compared,
        gpu_memory_bytes=gpu_memory,
        calls_to_pay=finding.calls_to_pay,
        reason=reason,
        settings=[run.timing for run in finding.runs],
    )


def reason_of(findings: Sequence[Finding], home: str) -> Reason:
    if not any(is_same_folder(finding.recording.home, home) for finding in findings):
        message = f"Nothing was recorded: the command made no ONNX Runtime session in {os.path.dirname(home)}."
        fix = (
            "Give it arguments with which it runs a model. If it does that in another environment, name that one "
            "with --venv. A program in native code cannot be tuned."
        )
        return Reason("no_sessions", message, fix)
    if not any(finding.recording.calls for finding in findings):
        return Reason("no_calls", "No call of a model was recorded.", "Each model's row says why.")
    winners = [finding for finding in findings if finding.winner]
    if not winners and any(finding.reason.code == "out_of_time" for finding in findings):
        return Reason("out_of_time", "--timeout ran out, and no model has a new setting.", "Allow more time.")
    if not winners:
        return Reason("nothing_tuned", "No model has a new setting.")
    message = f"Saved for {count(len(winners), 'model')}. Run your program as you always do."
    return Reason("tuned", message, "`imprint-setup tune --forget` undoes it.")


def not_kept(
    verified: Verification, findings: Sequence[Finding], *, may_lack_input: bool
) -> tuple[Reason, list[Finding]]:
    """The reply's reason, and the findings without their winners."""
    reason, left = Reason("verify_failed", f"The settings were not kept: {verified.why_not}."), []
    for finding in findings:
        if finding.winner:
            finding = replace(finding, winner=None, is_a_correction=False, calls_to_pay=None, reason=reason)
            finding = replace(finding, after_ms=finding.before_ms)
        left.append(finding)
    if may_lack_input and not verified.ended_as_before:
        return replace(reason, fix="If it reads a pipe, the first run used that up: tune without --verify."), left
    return reason, left


def unneeded_by_all(findings: Sequence[Finding], results: Sequence[ModelResult], without: Sequence[str]) -> list[str]:
    """The libraries that --without could leave out for this program."""
    for finding, result in zip(findings, results, strict=True):
        keeps_an_earlier_setting = result.provider != finding.provider  # which may need them
        if keeps_an_earlier_setting or finding.reason.code in ("not_compared", "outputs_differ"):
            return []
    if not any(finding.own for finding in findings):
        return []
    unneeded = set(OPTIONAL).intersection(*map(unneeded_libraries, findings))
    return sorted(unneeded.union(without)) if unneeded.difference(without) else []


def warnings_of(findings: Sequence[Finding]) -> list[str]:
    names = short_names([finding.recording.name for finding in findings])
    warnings = []
    for bound, words in _BOUNDS.items():
        reached = [names[finding.recording.name] for finding in findings if finding.recording.bound == bound]
        if reached:
            warnings.append(f"The copying of inputs reached {words}, for {listed(reached)}.")
    for finding in findings:
        recording, own = finding.recording, finding.own
        if own and recording.calls_in_this_way < recording.calls:
            warnings.append(_warning_on_other_ways(names[recording.name], recording, own))
        if finding.is_a_correction or (own and own.fault):
            warnings.append(f"{names[recording.name]} gives other answers than on the CPU. {finding.reason.message}")
        if recording.replaces_sessions and recording.seconds["sessions"] > recording.total_seconds / 2:
            warnings.append(_warning_on_new_sessions(names[recording.name], recording))
    return warnings


def _warning_on_other_ways(name: str, recording: Recording, own: Measured) -> str:
    return (
        f"{name} ran with more than one provider or set of options. Only the costliest was timed: "
        f"{recording.calls_in_this_way:,} of its {recording.calls:,} calls, on {own.provider.title}. "
        "The times are for those. A setting would hold for all, and --verify times them all."
    )


def _warning_on_new_sessions(name: str, recording: Recording) -> str:
    loading, in_all = duration(recording.seconds["sessions"] * 1000), duration(recording.total_seconds * 1000)
    return (
        f"The program keeps making new sessions of {name}: {recording.counts['sessions']:,} of them took {loading} "
        f"of its {in_all}. No setting saves that. Make the session once, and keep it."
    )


def warnings_on_dropped(earlier: Sequence[TunedModel], findings: Sequence[Finding], decision: Decision) -> list[str]:
    warnings = []
    for finding in findings:
        if finding.winner is None and any(is_ended_by(model, finding, decision) for model in earlier):
            warnings.append(f"{finding.recording.name} loses its earlier setting: this program is best without one.")
    return warnings


def verification(
    findings: Sequence[Finding], first: Ended, second: Ended, recordings: Sequence[Recording], *, is_long_running: bool
) -> Verification:
    """`recordings` are of the second run."""
    before = first.seconds - _seconds_spent_recording([finding.recording for finding in findings])
    after = second.seconds - _seconds_spent_recording(recordings)
    calls_before = calls_after = 0.0
    why_not = None
    for finding in findings:
        again = next((each for each in recordings if _is_the_same(each, finding.recording)), None)
        if finding.winner is None:
            continue
        if again is None or not again.calls:
            why_not = f"the second run did not use {finding.recording.name}"
        elif again.untuned_calls:
            why_not = f"{finding.recording.name} did not keep its setting in the second run"
        else:
            calls_before += finding.recording.seconds_for_any_call * finding.recording.calls
            calls_after += again.seconds_for_any_call * finding.recording.calls

    if second.has_failed or second.was_stopped != first.was_stopped:
        why_not = f"the second run did not end as the first did ({second.in_words})"
        return Verification(before, None, calls_before, None, False, False, why_not)
    if why_not is None and not any(finding.is_a_correction for finding in findings):  # right answers may take longer
        if is_long_running and calls_after > calls_before * _NOISE:
            why_not = "its calls were slower with them"
        if not is_long_running and after > before * _NOISE:
            why_not = "it was slower with them"
    return Verification(before, after, calls_before, calls_after, True, why_not is None, why_not)


def _is_the_same(one: Recording, other: Recording) -> bool:
    return (one.identity, one.conditions) == (other.identity, other.conditions)


def _seconds_spent_recording(recordings: Sequence[Recording]) -> float:
    """Processes are taken to have run side by side."""
    return sum(recording.seconds["recording"] / recording.processes for recording in recordings)
