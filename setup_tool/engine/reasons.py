"""Why a run ends as it does. Pure."""

from collections.abc import Sequence
from dataclasses import replace

from .._plumbing.words import sentences
from ..messages import Reason
from .attempt import Attempt

_NOT_ABOUT_THE_RUNTIME = ("download_declined", "download_failed", "index_unreachable", "disk_full", "not_writable")


def reason_for(chosen: Attempt, attempts: Sequence[Attempt]) -> Reason:
    if chosen.candidate.is_gpu_runtime:
        return chosen.why_not or why_it_is_used(chosen, attempts)
    why_not = _why_not_the_gpu_lock(attempts) or Reason("profile_cpu", "The profile is cpu.")
    if any(map(_lacks_a_system_library, attempts)):  # no fallback is the cure for that
        return why_not
    if why_not.code in _NOT_ABOUT_THE_RUNTIME:
        return why_not
    fix = sentences(why_not.fix, _how_to_unblock_a_fallback(attempts, why_not) or chosen.candidate.hint)
    return replace(why_not, fix=fix or None)


def why_it_is_used(attempt: Attempt, attempts: Sequence[Attempt]) -> Reason:
    """The reason of an attempt on a GPU that has not failed."""
    candidate, title = attempt.candidate, attempt.candidate.provider.title
    why_not_a_lock = _why_not_replaced(attempt, attempts)
    if attempt.verdict and why_not_a_lock:
        kept = f"Kept {attempt.plan.build} {attempt.plan.version}, which works here, instead of ours."
        return Reason("kept_previous", f"{kept} {why_not_a_lock.message}", why_not_a_lock.fix)
    if attempt.verdict:
        return Reason("gpu_ok", f"{title} passed the smoke test on {attempt.verdict.key.gpu or 'this GPU'}.")
    if candidate.test == "gpu":
        return Reason("smoke_pending", f"The smoke test decides whether {title} works here.")
    message = f"The runtime is installed, and {title} was not tested (--no-smoke)."
    return why_not_a_lock or Reason("smoke_skipped", message, "Run `imprint-setup update` on the machine with the GPU.")


def main_attempt(attempts: Sequence[Attempt]) -> Attempt | None:
    """The GPU lock's. None under the profile `cpu`, and where someone else's GPU build came first and works."""
    return next((attempt for attempt in attempts if attempt.candidate.role == "main"), None)


def _how_to_unblock_a_fallback(attempts: Sequence[Attempt], why_not: Reason) -> str | None:
    """Advice for a fallback that fits the machine, but conflicts with another package's requirement."""
    if why_not.code == "conflict":
        return None
    for attempt in attempts:
        if attempt.candidate.role == "fallback" and attempt.skipped and attempt.skipped.code == "conflict":
            return f"Or, to get {attempt.candidate.backend}: {attempt.skipped.fix}"
    return None


def _lacks_a_system_library(attempt: Attempt) -> bool:
    if attempt.failure:
        return attempt.failure.blamed is not None
    return attempt.verdict is not None and attempt.verdict.blamed is not None


def _why_not_the_gpu_lock(attempts: Sequence[Attempt]) -> Reason | None:
    main = main_attempt(attempts)
    if main is None:
        return None
    return main.why_not


def _why_not_replaced(attempt: Attempt, attempts: Sequence[Attempt]) -> Reason | None:
    """Why the lock that would replace an installed runtime was passed over, if one was."""
    candidate = attempt.candidate
    if not candidate.is_installed:
        return None
    if candidate.provider.plugin:  # the GPU lock was passed over when this was first chosen, too
        for other in attempts:
            if other.candidate.provider == candidate.provider and other.why_not:
                return other.why_not
    return _why_not_the_gpu_lock(attempts)
