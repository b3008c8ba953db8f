"""`--verify`: whether the command's second run, with the new settings, bears them out. Pure."""

from collections.abc import Sequence

from ..documents.tuning import Verification
from ..environment.launch import Ended
from .finding import Finding
from .recordings import Recording

_NOISE = 1.02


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
