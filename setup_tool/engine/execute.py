"""The one loop: tries the chosen steps in order until one works. What trying means is the caller's to say.

A run stages and tests each (`trial.py`). `--dry-run`, `status` and `doctor` go by what is known (`predict`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

from .._plumbing.words import sentences
from ..documents.runs import Attempt
from ..documents.stored import Verdict
from ..errors import SetupError
from ..messages import Reason
from ..smoke.causes import Cause
from ..smoke.report import DRIVER_LIBRARIES
from .candidate import Candidate
from .choose import Choice, Step


@dataclass(frozen=True)
class Trial:
    step: Step
    candidate: Candidate
    base: "Trial | None" = None  # for an overlay, the runtime in site-packages
    failure: Cause | None = None
    verdict: Verdict | None = None
    ran_on_cpu: bool = True

    @property
    def parts(self) -> list["Trial"]:
        return [self.base, self] if self.base else [self]


class Trying(Protocol):
    def __call__(self, step: Step, candidate: Candidate, base: Trial | None) -> Trial: ...


@dataclass(frozen=True)
class Ending:
    chosen: Trial
    reason: Reason
    attempts: Sequence[Attempt]
    in_force: Verdict | None  # for the three `ort_gpu` keys

    @property
    def proof(self) -> Verdict | None:
        """The verdict, if the runtime is known to work on a GPU."""
        verdict = self.chosen.verdict
        return verdict if verdict and verdict.result == "ok" and not self.chosen.failure else None


def execute(choice: Choice, attempt: Trying, *, keeps_gpu_build: bool) -> Ending:
    """With `keeps_gpu_build`, one that fails for a lasting cause still stays, to run on the CPU."""
    base = cache(lambda: _first_on_cpu(choice.on_cpu, attempt))
    attempts: list[Attempt] = []
    failed: list[Trial] = []
    why_not: Reason | None = None  # the GPU lock's build
    for step in choice.on_gpu:
        reason = step.skipped or _doomed(step, failed)
        if reason is None:
            assert step.candidate
            trial = attempt(step, step.candidate, base() if step.candidate.plan.has_overlay else None)
            if not trial.failure:
                reason = _why_chosen(trial, _why_no_upgrade(step, attempts) or why_not)
                attempts.append(Attempt(step.backend, "chosen", reason))
                return Ending(trial, reason, attempts, _in_force(trial, choice, failed))
            failed.append(trial)
            attempts.append(Attempt(step.backend, "failed", _why_failed(trial.failure)))
        else:
            attempts.append(Attempt(step.backend, "skipped", reason))
        if step is choice.main:
            why_not = attempts[-1].reason

    kept = _worth_keeping(failed, keeps_gpu_build)
    if kept and kept.failure:
        why_not = _why_failed(kept.failure)
    why_not = why_not or Reason("profile_cpu", "The profile is cpu.")
    chosen = kept or _staying_or_base(choice, attempt, base)
    reason = why_not if kept else replace(why_not, fix=sentences(why_not.fix, choice.hint) or None)
    attempts.append(Attempt("cpu", "chosen", reason))
    return Ending(chosen, reason, attempts, _in_force(None, choice, failed))


def predict(choice: Choice, *, by_verdicts: bool = False, keeps_gpu_build: bool = False) -> Ending:
    """Takes every test to pass; or with `by_verdicts`, to end as it last did."""

    def assume(step: Step, candidate: Candidate, base: Trial | None) -> Trial:
        is_known = step.test != "gpu" or (by_verdicts and not candidate.plan.changes_packages)
        verdict = step.verdict if is_known or (by_verdicts and _is_broken(step.verdict)) else None
        if verdict and verdict.result == "broken":
            failure = Cause("smoke_failed", verdict.reason, verdict.fix or "", blamed=verdict.blamed)
            return Trial(step, candidate, base, failure, verdict, verdict.checks.get("cpu") == "passed")
        return Trial(step, candidate, base, verdict=verdict)

    return execute(choice, assume, keeps_gpu_build=keeps_gpu_build)


def _staying_or_base(choice: Choice, attempt: Trying, base: Callable[[], Trial]) -> Trial:
    step = choice.staying
    if step and step.candidate and not step.skipped:
        trial = attempt(step, step.candidate, base() if step.candidate.plan.has_overlay else None)
        if not (trial.failure and trial.failure.lasting):
            return trial
    return base()


def _first_on_cpu(steps: Sequence[Step], attempt: Trying) -> Trial:
    errors = []
    for step in steps:
        assert step.candidate
        if step.skipped:
            errors.append(SetupError(step.skipped.code, step.skipped.message, step.skipped.fix or ""))
            continue
        trial = attempt(step, step.candidate, None)
        if not trial.failure:
            return trial
        message = f"The runtime does not work on CPU. {trial.failure.message}"
        errors.append(SetupError("runtime_broken", message, trial.failure.fix))
        if not trial.failure.lasting:  # which is no reason to replace anything
            break
    raise errors[-1]


def _doomed(step: Step, failed: Sequence[Trial]) -> Reason | None:
    """An earlier failure that would fail this one too. Only a runtime that is there already is still worth a test."""
    if step.test != "gpu" or not step.candidate or step.candidate.is_installed:
        return None
    for failure in filter(None, (trial.failure for trial in failed)):
        if not failure.lasting or (failure.blamed in DRIVER_LIBRARIES and step.candidate.device == "cuda"):
            return _why_failed(failure)
    return None


def _worth_keeping(failed: Sequence[Trial], keeps_gpu_build: bool) -> Trial | None:
    """A busy GPU is no reason to throw a runtime away, least of all the one that was there."""
    for trial in sorted(failed, key=lambda trial: trial.candidate.plan.differs):
        assert trial.failure
        is_wanted = not trial.failure.lasting or (keeps_gpu_build and not trial.step.is_fallback)
        if is_wanted and trial.ran_on_cpu:
            return trial
    return None


def _why_failed(failure: Cause) -> Reason:
    if failure.lasting:
        return Reason("smoke_failed", failure.message, failure.fix)
    return Reason("smoke_inconclusive", failure.message, f"{failure.fix} The next run tests again.")


def _why_no_upgrade(step: Step, attempts: Sequence[Attempt]) -> Reason | None:
    """Why a plugin's lock was passed over, if this step is that plugin as it is installed."""
    if not (step.candidate and step.candidate.provider.plugin):
        return None
    return next((attempt.reason for attempt in attempts if attempt.backend == step.backend), None)


def _why_chosen(trial: Trial, instead: Reason | None) -> Reason:
    """`instead` is why the GPU lock's build was passed over, if it was."""
    candidate, plan = trial.candidate, trial.candidate.plan
    name = candidate.provider.title
    if trial.verdict is None and trial.step.test == "gpu":
        return Reason("smoke_pending", f"The smoke test decides whether {name} works here.")
    if trial.verdict is None:
        message = f"The runtime is installed, and {name} was not tested (--no-smoke)."
        skipped = Reason("smoke_skipped", message, "Run `imprint-setup update` on the machine with the GPU.")
        return instead if instead and candidate.is_installed else skipped
    kept = f"Kept {plan.build} {plan.version}, which works here, instead of ours."
    if candidate.is_installed and instead:
        return Reason("kept_previous", f"{kept} {instead.message}", instead.fix)
    return Reason("gpu_ok", f"{name} passed the smoke test on {trial.verdict.key.gpu or 'this GPU'}.")


def _in_force(chosen: Trial | None, choice: Choice, failed: Sequence[Trial]) -> Verdict | None:
    """The chosen runtime's verdict if it runs on CUDA, else the GPU lock's if that is what ruled CUDA out."""
    if chosen and chosen.candidate.device == "cuda":
        return chosen.verdict
    main = choice.main
    for trial in failed:
        if trial.step is main:
            return trial.verdict
    return main.verdict if main and _is_broken(main.verdict) else None


def _is_broken(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.result == "broken"
