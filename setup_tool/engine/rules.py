"""Whether a candidate is skipped, trusted or tested. Pure."""

from dataclasses import replace
from typing import Literal

from .._plumbing.words import sentences
from ..documents.stored import Verdict
from ..environment.plan import Plan, fingerprint
from ..messages import Reason
from ..smoke.causes import REPAIR_AND_RETRY
from .candidate import Candidate
from .survey import Snapshot


def with_test_or_reason(snapshot: Snapshot, candidate: Candidate) -> Candidate:
    """Gives a candidate on a GPU its verdict, and its test or the reason to skip it. The first rule that fits wins."""
    plan, options = candidate.plan, snapshot.options
    trusts_verdicts = snapshot.settings.profile == "auto"
    verdict = _standing_verdict(snapshot, candidate)
    candidate = replace(candidate, verdict=verdict)

    if candidate.skipped:
        return candidate

    if verdict and verdict.result == "broken" and (trusts_verdicts or candidate.is_installed):
        message = sentences(f"{candidate.provider.title} failed its smoke test here before.", verdict.reason)
        fix = sentences(verdict.fix, _how_to_test_again(verdict))
        return replace(candidate, skipped=Reason("verdict_broken", message, fix))

    # An image that lacks the GPU lock's runtime was built wrongly, and staging makes that an error.
    if plan.changes_packages and not snapshot.is_writable and candidate.role != "main":
        message = f"{snapshot.environment.root} is read-only, and does not have it."
        return replace(candidate, skipped=Reason("not_writable", message, "Build the image with it."))

    if verdict and trusts_verdicts and not plan.changes_packages:
        return candidate

    if not options.smoke:
        return replace(candidate, verdict=None, test=cpu_test_for(snapshot, plan))

    until = snapshot.verdicts.paused_until(candidate.key, snapshot.time)
    if until and trusts_verdicts and not options.retry_gpu:
        message = f"The smoke test keeps timing out, so it is not run again before {until:%Y-%m-%d %H:%M} UTC."
        fix = "Check the GPU with `nvidia-smi`. To test again now, add --retry-gpu."
        return replace(candidate, skipped=Reason("smoke_inconclusive", message, fix), is_paused=True)

    return replace(candidate, test="gpu")


def cpu_test_for(snapshot: Snapshot, plan: Plan) -> Literal["cpu"] | None:
    """The test that a plan needs without a GPU: whatever programs get must have run a model on the CPU once."""
    if plan.overlay and not plan.install:  # an overlay did before it got its name
        return None
    contents = snapshot.contents
    last_passed = snapshot.settings.remembered.document.ran_on_cpu
    has_passed = last_passed == fingerprint(plan.packages, snapshot.machine.python.version)
    is_intact = contents.is_intact([*contents.inventory.builds, *contents.inventory.inside("numpy")])
    if has_passed and is_intact and not plan.changes_packages:
        return None
    return "cpu"


def _how_to_test_again(verdict: Verdict) -> str | None:
    if verdict.blamed:
        return f"A run tests again once {verdict.blamed} loads."
    if verdict.fix == REPAIR_AND_RETRY:
        return None
    return "To test again now, add --retry-gpu."


def _standing_verdict(snapshot: Snapshot, candidate: Candidate) -> Verdict | None:
    """None if we were told to forget it, or the libraries around the runtime are not those of its test."""
    verdict = snapshot.verdicts.for_key(candidate.key)
    if verdict is None or snapshot.options.retry_gpu:
        return None
    if verdict.blamed in snapshot.loads_now:
        return None
    has_new_preloads = not set(snapshot.preloaded) <= set(verdict.preloaded)
    if verdict.result == "ok" and candidate.provider.is_cuda and has_new_preloads:
        return None
    return verdict
