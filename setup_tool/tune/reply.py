"""What the reply of `tune` says of its findings. Pure."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._plumbing.words import amount, count, listed
from ..documents.reports import ModelResult, Verification
from ..documents.stored import SettingFields, TunedModel
from ..environment.launch import Ended
from ..messages import Reason
from ..packages import OPTIONAL
from ..user_python.imprint_runtime.decision import Decision, is_same_folder
from ..user_python.imprint_runtime.record import copies
from ..user_python.imprint_runtime.tuned.store import copy_path
from .choose.choice import Finding
from .choose.cpu_threads import PART_OF_IDLING
from .record import Recording
from .save import harmless_run, is_ended_by, unneeded_libraries

_BOUNDS = {
    "bytes": f"the bound on bytes ({amount(copies.MOST_INPUT_BYTES)} for a model, {amount(copies.MOST_BYTES)} in all)",
    "disk": "the bound on disk space (a quarter of what is free in the cache folder)",
}
_NOISE = 1.02  # --verify keeps the settings if the second run ends as the first, uses them, and is at most this slow


def result_of(finding: Finding, saved: Sequence[TunedModel], data_dir: Path) -> ModelResult:
    """`saved` has the model's live entries, which are earlier ones if this run found no winner."""
    recording, reason = finding.recording, finding.reason
    now, outcome, is_tuned = recording.own, finding.winner or finding.own, False
    if saved and not finding.winner:
        reason = replace(reason, message=f"{reason.message} Its earlier setting stays, for sessions that can take it.")
    saved = [model for model in saved if model.reaches(recording.provider)]
    if saved and reason.code != "left_alone":
        now, is_tuned = saved[0].setting, True
        if not finding.winner and harmless_run(saved[0], finding) is not finding.own:
            outcome = None
    copy_sha256 = saved[0].copy_sha256 if is_tuned and not saved[0].machine else None
    on_gpu = outcome if outcome and not outcome.provider.is_cpu else None
    gpu_memory = on_gpu.gpu_memory if on_gpu else 0
    return ModelResult(
        model=recording.name,
        calls=recording.calls,
        sessions=recording.counts["sessions"],
        processes=recording.processes,
        recorded_calls=len(recording.kept),
        replayed_calls=len(finding.runs[0].first_pass) if finding.runs else finding.replayed_calls,
        compared_calls=on_gpu.compared_calls if on_gpu else 0,
        before=SettingFields(**recording.own._asdict()),
        **now._asdict(),
        tuned=is_tuned,
        before_ms=finding.before_ms,
        after_ms=finding.after_ms if outcome else None,
        compared=on_gpu.agrees is not None if on_gpu else None,
        gpu_memory_bytes=gpu_memory or None,
        copy_file=copy_sha256 and copy_path(str(data_dir), copy_sha256),
        calls_to_pay=finding.calls_to_pay,
        reason=reason,
        settings=[run.timing for run in finding.runs],
        thread_settings=[run.timing for run in finding.thread_runs],
        holds_for=saved[0].holds_for if is_tuned else None,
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
    codes = [finding.reason.code for finding in findings]
    if "tuned" not in codes and "out_of_time" in codes:
        return Reason("out_of_time", "--timeout ran out, and no model has a new setting.", "Allow more time.")
    if "tuned" not in codes:
        return Reason("nothing_tuned", "No model has a new setting.")
    message = f"Saved for {count(codes.count('tuned'), 'model')}. Run your program as you always do."
    return Reason("tuned", message, "`imprint-setup tune --forget` undoes it.")


def not_kept(verified: Verification, may_lack_input: bool) -> Reason:
    reason = Reason("verify_failed", f"The settings were not kept: {verified.why_not}.")
    if may_lack_input and not verified.ended_as_before:
        return replace(reason, fix="If it reads a pipe, the first run used that up: tune without --verify.")
    return reason


def without_its_winner(finding: Finding, reason: Reason) -> Finding:
    if finding.winner is None:
        return finding
    finding = replace(finding, winner=None, is_a_correction=False, calls_to_pay=None)
    return replace(finding, reason=reason, after_ms=finding.before_ms)


def unneeded_by_all(findings: Sequence[Finding], results: Sequence[ModelResult], without: Sequence[str]) -> list[str]:
    """The libraries that --without could leave out for this program."""
    for finding, result in zip(findings, results, strict=True):
        keeps_an_earlier_setting = result.provider != finding.provider  # which may need them
        is_in_doubt = (finding.why_no_gpu or finding.reason).code in ("not_compared", "outputs_differ")
        if keeps_an_earlier_setting or is_in_doubt:
            return []
    if not any(finding.own and finding.runs for finding in findings):
        return []
    unneeded = set(OPTIONAL).intersection(*map(unneeded_libraries, findings))
    return sorted(unneeded.union(without)) if unneeded.difference(without) else []


def warnings_of(findings: Sequence[Finding], is_shared: bool = False) -> list[str]:
    warnings = []
    for bound, words in _BOUNDS.items():
        reached = [finding.recording.name for finding in findings if finding.recording.bound == bound]
        if reached:
            warnings.append(f"The copying of inputs reached {words}, for {listed(reached)}.")
    for finding in findings:
        recording, own, name = finding.recording, finding.own, finding.recording.name
        if own and recording.calls_in_this_way < recording.calls:
            warnings.append(
                f"{name} ran with more than one provider or set of options. Only the costliest was timed: "
                f"{recording.calls_in_this_way:,} of its {recording.calls:,} calls, on {own.provider.title}. "
                "The times are for those. A setting would hold for all, and --verify times them all."
            )
        if finding.is_a_correction or (own and own.fault):
            warnings.append(f"{name} gives other answers than on the CPU. {finding.reason.message}")
        if finding.is_unfinished and is_shared:
            warnings.append(f"{name} could not be measured, so the project's file gets no new entry for it.")
        rewritten = [run for run in finding.runs if run.setting.rewrites]
        if rewritten and not any(run.gave_up or (run.ms and run.agrees) for run in rewritten):
            last = rewritten[-1]
            why = last.fault.words if last.fault else last.doubt or last.cause
            warnings.append(f"No rewritten copy of {name} could be used: {why}.")
        if recording.replaces_sessions and recording.seconds["sessions"] > recording.total_seconds / 2:
            sessions = f"{recording.counts['sessions']:,} sessions of {name}"
            warnings.append(f"Making {sessions} took longer than their calls. Make the session once, and keep it.")
    return warnings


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
    before = first.seconds - sum(_seconds_spent_recording(finding.recording) for finding in findings)
    after = second.seconds - sum(map(_seconds_spent_recording, recordings))
    calls_before = calls_after = allowance = 0.0
    why_not = None
    for finding in findings:
        if finding.winner is None:
            continue
        recording = finding.recording
        model = recording.identity, recording.conditions
        again = next((each for each in recordings if (each.identity, each.conditions) == model), None)
        if again is None or not again.calls:
            why_not = f"the second run did not use {recording.name}"
        elif again.untuned_calls:
            why_not = f"{recording.name} did not keep its setting in the second run"
        else:
            calls_before += recording.seconds_for_any_call * recording.calls
            calls_after += again.seconds_for_any_call * recording.calls
            if finding.thread_runs:  # which may have won by processor time, in a program that waits
                allowance += recording.seconds["idle"] * PART_OF_IDLING

    if second.has_failed or second.was_stopped != first.was_stopped:
        why_not = f"the second run did not end as the first did ({second.in_words})"
        return Verification(before, None, calls_before, None, False, False, why_not)
    if why_not is None and not any(finding.is_a_correction for finding in findings):  # right answers may take longer
        if is_long_running and calls_after > calls_before * _NOISE + allowance:
            why_not = "its calls were slower with them"
        if not is_long_running and after > before * _NOISE + allowance:
            why_not = "it was slower with them"
    return Verification(before, after, calls_before, calls_after, True, why_not is None, why_not)


def _seconds_spent_recording(recording: Recording) -> float:
    """Its processes are taken to have run side by side."""
    return recording.seconds["recording"] / recording.processes
