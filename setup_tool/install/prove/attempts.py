"""The one loop: tries the candidates in order until one works. What trying means is the caller's to say.

A run stages and tests each (`prove.py`). `--dry-run`, `status` and `doctor` go by what is known (`predict`).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...documents.stored import Verdict
from ...errors import SetupError
from ...messages import Reason
from ...providers import Provider, plugins_named
from ...smoke.causes import DRIVER_LIBRARIES, Cause
from ...state.survey import Snapshot
from ..choose.candidate import Candidate, gpu_candidate, unavailable, with_test_or_reason
from ..choose.plan import Plan
from ..choose.plan_overlay import keep_plugin, overlay_of_plugin
from .outcome import Attempt, Outcome, outcome_of

Trying = Callable[[Candidate, Attempt | None], Attempt]  # given a candidate, and the base that it rests on


def execute(
    snapshot: Snapshot, candidates: Sequence[Candidate], trying: Trying, attempts: list[Attempt] | None = None
) -> Outcome:
    """A caller who gives `attempts` has them even if this raises an error."""
    loop = _Loop(candidates, trying, [] if attempts is None else attempts)
    chosen = (
        loop.first_on_a_gpu()
        or loop.failure_worth_keeping(keeps_main=snapshot.settings.profile == "gpu")
        or loop.shared_gpu_build()
        or loop.first_on_the_cpu()
    )
    for versions in choose_beside(snapshot, chosen):
        loop.first_that_works(versions, base=chosen)
    return outcome_of(snapshot, loop.attempts, chosen)


def predict(snapshot: Snapshot, candidates: Sequence[Candidate], *, by_verdicts: bool = False) -> Outcome:
    """Takes every test to pass; or with `by_verdicts`, to end as it last did."""

    def assume(candidate: Candidate, base: Attempt | None) -> Attempt:
        verdict = _assumed_verdict(candidate, by_verdicts)
        if verdict is None or verdict.result == "ok":
            return Attempt(candidate, base, verdict=verdict)
        failure = Cause("smoke_failed", verdict.reason, verdict.fix or "", blamed=verdict.blamed)
        ran_on_cpu = verdict.checks.get("cpu") == "passed"
        return Attempt(candidate, base, failure=failure, verdict=verdict, ran_on_cpu=ran_on_cpu)

    return execute(snapshot, candidates, assume)


class _Loop:
    def __init__(self, candidates: Sequence[Candidate], trying: Trying, attempts: list[Attempt]) -> None:
        self._candidates, self._trying, self.attempts = candidates, trying, attempts
        self._on_cpu: Attempt | None = None

    def first_on_a_gpu(self) -> Attempt | None:
        return self.first_that_works([candidate for candidate in self._candidates if candidate.is_gpu_runtime])

    def first_that_works(self, candidates: Sequence[Candidate], base: Attempt | None = None) -> Attempt | None:
        for candidate in candidates:
            attempt = self._attempt(candidate, base)
            if not attempt.why_not:
                return attempt
        return None

    def failure_worth_keeping(self, *, keeps_main: bool) -> Attempt | None:
        """A busy GPU is no reason to throw a runtime away, least of all the one that was there.

        With `keeps_main`, the GPU lock's stays even if it failed for good. It then runs on the CPU.
        """
        for attempt in sorted(self.attempts, key=lambda attempt: attempt.plan.differs):
            if not (attempt.candidate.is_gpu_runtime and attempt.failure and attempt.ran_on_cpu):
                continue
            if not attempt.failure.lasting or (keeps_main and attempt.candidate.role == "main"):
                return attempt
        return None

    def shared_gpu_build(self) -> Attempt | None:
        for candidate in self._candidates:
            if candidate.role == "shared" and not candidate.skipped:
                attempt = self._attempt(candidate)
                if not attempt.has_failed_for_good:
                    return attempt
        return None

    def first_on_the_cpu(self) -> Attempt:
        """Raises an error if none works. Every overlay rests on it, so it is looked for only once."""
        if self._on_cpu:
            return self._on_cpu
        for candidate in self._candidates:
            if candidate.role != "cpu":
                continue
            attempt = self._attempt(candidate)
            if not attempt.why_not:
                self._on_cpu = attempt
                return attempt
            if attempt.failure and not attempt.failure.lasting:  # which is no reason to replace anything
                break
        raise _error_of(self.attempts[-1])

    def _attempt(self, candidate: Candidate, base: Attempt | None = None) -> Attempt:
        skipped = candidate.skipped or _would_fail_the_same_way(candidate, self.attempts)
        if skipped:
            attempt = Attempt(candidate, base, skipped=skipped, verdict=candidate.verdict)
        elif base is None and candidate.plan.has_overlay:
            attempt = self._trying(candidate, self.first_on_the_cpu())
        else:
            attempt = self._trying(candidate, base)
        self.attempts.append(attempt)
        return attempt


def _would_fail_the_same_way(candidate: Candidate, earlier: Sequence[Attempt]) -> Reason | None:
    """What stopped an earlier GPU runtime, if that would stop this one too."""
    # A failure in this run saves a download and a test. It is no reason to give up what is installed untested.
    is_costly = candidate.test == "gpu" and candidate.role in ("main", "fallback")
    for attempt in reversed(earlier):
        failure, verdict = attempt.failure, attempt.verdict
        if not attempt.candidate.is_gpu_runtime:
            continue
        if failure and is_costly and (not failure.lasting or _needs(candidate, failure.blamed)):
            return attempt.why_not
        if attempt.skipped and verdict and _needs(candidate, verdict.blamed):  # and the survey could not load it
            return attempt.why_not
    return None


def _needs(candidate: Candidate, missing_library: str | None) -> bool:
    """Every CUDA build needs the driver's library."""
    return candidate.provider.is_cuda and missing_library in DRIVER_LIBRARIES


def _error_of(on_cpu: Attempt) -> SetupError:
    if on_cpu.skipped:
        return SetupError(on_cpu.skipped.code, on_cpu.skipped.message, on_cpu.skipped.fix or "")
    assert on_cpu.failure
    message = f"The runtime does not work on CPU. {on_cpu.failure.message}"
    return SetupError("runtime_broken", message, on_cpu.failure.fix)


def _assumed_verdict(candidate: Candidate, by_verdicts: bool) -> Verdict | None:
    """None where only the test can tell."""
    verdict = candidate.verdict
    if verdict is None or candidate.test != "gpu":
        return verdict
    # A pass is not assumed of files that are not there yet.
    if by_verdicts and (verdict.result == "broken" or not candidate.plan.changes_packages):
        return verdict
    return None


def choose_beside(snapshot: Snapshot, runtime: Attempt) -> list[list[Candidate]]:
    """For each plugin, its lock's version and then the one that is installed, if that is another.

    A plugin is proven with the runtime that it will run in, so that has to be chosen first.
    """
    if snapshot.settings.profile == "cpu":
        return []
    plugins = []
    for provider in plugins_named(snapshot.settings.beside):
        if provider == runtime.candidate.provider:
            continue
        candidates = [_of_lock(snapshot, provider, runtime)]
        installed = _plan_to_keep(snapshot, provider, runtime.plan)
        if installed and installed.overlay != candidates[0].plan.overlay:
            candidates.append(_beside(snapshot, provider, installed, runtime))
        plugins.append(candidates)
    return plugins


def _of_lock(snapshot: Snapshot, provider: Provider, runtime: Attempt) -> Candidate:
    lock = snapshot.locks.get(provider.lock)
    pin = lock.pin(provider.distribution) if lock else None
    if lock is None or pin is None:
        return unavailable(snapshot, "beside", provider)
    return _beside(snapshot, provider, overlay_of_plugin(snapshot.contents, lock, pin, runtime.plan), runtime)


def _plan_to_keep(snapshot: Snapshot, provider: Provider, runtime: Plan) -> Plan | None:
    """None unless `runtime.json` lists this plugin, and it is whole."""
    contents = snapshot.contents
    for overlay in contents.plugin_overlays:
        names = [package.name for package in overlay.packages]
        if names != [provider.distribution] or not contents.is_intact(overlay.packages):
            continue
        plan = keep_plugin(overlay, runtime)
        for listed in snapshot.active.document.providers:
            if listed.packages == plan.packages:  # its verdict is under the digest of the lock that brought it
                return replace(plan, digest=listed.digest)
        return plan
    return None


def _beside(snapshot: Snapshot, provider: Provider, plan: Plan, runtime: Attempt) -> Candidate:
    candidate = gpu_candidate("beside", provider, plan, snapshot.machine)
    if not runtime.is_on_gpu:
        message = f"{provider.title} is offered only beside a runtime that works on a GPU."
        fix = f"`--fallback {provider.allowed_by}` tries it by itself."
        candidate = replace(candidate, skipped=Reason("no_gpu_runtime", message, fix))
    elif not snapshot.options.smoke:  # an image is built on a machine without the GPU
        candidate = replace(candidate, skipped=None)
    return with_test_or_reason(snapshot, candidate)
