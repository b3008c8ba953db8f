"""The one loop: tries the candidates in order until one works. What trying means is the caller's to say.

A run stages and tests each (`prover.py`). `--dry-run`, `status` and `doctor` go by what is known (`predict`).
"""

from collections.abc import Callable, Sequence
from functools import cache

from ...errors import SetupError
from ...messages import Reason
from ...providers import plugins_named
from ...smoke.causes import DRIVER_LIBRARIES, Cause
from ...state.survey import Snapshot
from ..choose.candidate import Candidate
from ..choose.runtimes import choose_beside
from .outcome import Attempt, Outcome, outcome_of

Trying = Callable[[Candidate, Attempt | None], Attempt]  # given a candidate, and the base that it rests on


def execute(
    snapshot: Snapshot, candidates: Sequence[Candidate], trying: Trying, attempts: list[Attempt] | None = None
) -> Outcome:
    """A caller who gives `attempts` has them even if this raises an error."""
    made = [] if attempts is None else attempts

    def attempt(candidate: Candidate, base: Attempt | None = None) -> Attempt:
        skipped = candidate.skipped or _would_fail_the_same_way(candidate, made)
        if skipped:
            made.append(Attempt(candidate, base, skipped=skipped, verdict=candidate.verdict))
        elif base is None and candidate.plan.has_overlay:
            made.append(trying(candidate, on_the_cpu()))
        else:
            made.append(trying(candidate, base))
        return made[-1]

    @cache  # every overlay rests on the same one
    def on_the_cpu() -> Attempt:
        for candidate in candidates:
            if candidate.role == "cpu":
                last = attempt(candidate)
                if last.works:
                    return last
                if last.has_failed_for_now:  # which is no reason to replace anything
                    break
        if last.skipped:
            raise last.skipped.as_error()
        assert last.failure
        raise SetupError(
            "runtime_broken", f"The runtime does not work on CPU. {last.failure.message}", last.failure.fix
        )

    def runtime() -> Attempt:
        for candidate in candidates:
            if candidate.is_gpu_runtime and attempt(candidate).works:
                return made[-1]
        # A busy GPU is no reason to throw a runtime away, least of all the one that was there.
        # Under the profile `gpu`, the GPU lock's stays even if it failed for good. It then runs on the CPU.
        for failed in sorted(made, key=lambda each: each.plan.differs):
            is_insisted_on = failed.failure and failed.candidate.role == "main" and snapshot.settings.profile == "gpu"
            if failed.candidate.is_gpu_runtime and failed.ran_on_cpu and (failed.has_failed_for_now or is_insisted_on):
                return failed
        for candidate in candidates:
            if candidate.role == "shared" and not candidate.skipped and not attempt(candidate).has_failed_for_good:
                return made[-1]
        return on_the_cpu()

    chosen = runtime()
    for provider in plugins_named(snapshot.settings.beside):
        if snapshot.settings.profile != "cpu" and provider != chosen.candidate.provider:
            for candidate in choose_beside(snapshot, provider, chosen.plan, is_on_gpu=chosen.is_on_gpu):
                if attempt(candidate, chosen).works:
                    break
    return outcome_of(snapshot, made, chosen)


def predict(snapshot: Snapshot, candidates: Sequence[Candidate], *, by_verdicts: bool = False) -> Outcome:
    """Takes every test to pass; or with `by_verdicts`, to end as it last did."""

    def assume(candidate: Candidate, base: Attempt | None) -> Attempt:
        verdict = candidate.verdict
        if verdict is None or (candidate.test == "gpu" and not by_verdicts):
            return Attempt(candidate, base)
        if verdict.result == "broken":
            failure = Cause("smoke_failed", verdict.reason, verdict.fix or "", blamed=verdict.blamed)
            ran_on_cpu = verdict.checks.get("cpu") == "passed"
            return Attempt(candidate, base, failure=failure, verdict=verdict, ran_on_cpu=ran_on_cpu)
        if candidate.plan.changes_packages:  # a pass is not assumed of files that are not there yet
            return Attempt(candidate, base)
        return Attempt(candidate, base, verdict=verdict)

    return execute(snapshot, candidates, assume)


def _would_fail_the_same_way(candidate: Candidate, earlier: Sequence[Attempt]) -> Reason | None:
    """What stopped an earlier GPU runtime, if that would stop this one too."""
    # A failure in this run saves a download and a test. It is no reason to give up what is installed untested.
    is_costly = candidate.test == "gpu" and candidate.role in ("main", "fallback")
    for attempt in reversed(earlier):
        if not attempt.candidate.is_gpu_runtime:
            continue
        lacks_driver = candidate.provider.is_cuda and attempt.blamed in DRIVER_LIBRARIES  # which every CUDA build needs
        if attempt.failure and is_costly and (lacks_driver or attempt.has_failed_for_now):
            return attempt.why_not
        if attempt.skipped and lacks_driver:  # and the survey could not load it
            return attempt.why_not
    return None
