"""The one loop: tries the candidates in order until one works.

A run stages and tests each (`Prover`). `--dry-run`, `status` and `doctor` go by what is known (`predict`).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from ..._plumbing.files import is_another_users
from ...documents.stored import Verdict
from ...environment.journal import Transaction
from ...errors import SetupError
from ...messages import Event, Progress, Reason, now
from ...providers import ON_CPU, plugins_named
from ...smoke.causes import DRIVER_LIBRARIES, REPAIR_AND_RETRY, Cause, unloadable
from ...smoke.run import SmokeResult, SmokeTest, View, judged_without_foreign_copies
from ...state.survey import Snapshot
from ..choose.candidate import Candidate
from ..choose.runtimes import choose_beside
from .outcome import Attempt, Outcome, outcome_of
from .stage import Stager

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


class Prover:
    def __init__(
        self, snapshot: Snapshot, candidates: Sequence[Candidate], transaction: Transaction, progress: Progress
    ) -> None:
        self._snapshot, self._progress = snapshot, progress
        self._on_cpu = next(candidate.plan for candidate in candidates if candidate.role == "cpu")
        self._stager = Stager(snapshot, transaction, progress)
        # Not as root in someone else's environment: its owner could not remove the bytecode.
        self._may_write_bytecode = not is_another_users(snapshot.environment.root.stat())

    def attempt(self, candidate: Candidate, base: Attempt | None) -> Attempt:
        try:
            attempt = Attempt(candidate, base, staged=self._stager.stage(candidate, self._on_cpu))
        except SetupError as error:
            # A plugin that cannot be had must not keep the runtime from being installed or repaired. Nor must a GPU
            # runtime keep an application from starting.
            is_for_an_application = candidate.is_gpu_runtime and self._snapshot.options.host is not None
            if candidate.role != "beside" and not is_for_an_application:
                raise
            return Attempt(candidate, base, skipped=Reason.of(error))
        if candidate.test == "gpu":
            return self._tested_on_the_gpu(attempt)
        if candidate.test == "cpu":
            failure = self._test_cpu(attempt).failure
            return replace(attempt, failure=failure, ran_on_cpu=failure is None)
        return replace(attempt, verdict=candidate.verdict)

    def _tested_on_the_gpu(self, attempt: Attempt) -> Attempt:
        candidate = attempt.candidate
        result = self._test_gpu(attempt)
        # A foreign copy of a library stays blamed until a test passes with it.
        before = self._snapshot.verdicts.file.document.fails_with.get(str(candidate.key.runtime), [])
        cleared = set() if result.failure else set(result.foreign)
        blamed = sorted((set(before) - cleared).union(result.fails_with))
        if blamed != before:
            attempt = replace(attempt, fails_with=blamed)

        attempt = replace(attempt, failure=result.failure, ran_on_cpu=result.ran_on_cpu, tested_gpu=True)
        if result.failure is None or result.failure.lasting:
            return replace(attempt, verdict=self._verdict(candidate, result))
        # A temporary failure is no verdict, and the runtime stays if it works on the CPU.
        if result.ran_on_cpu or not candidate.plan.changes_packages:
            return replace(attempt, ran_on_cpu=True)
        return replace(attempt, ran_on_cpu=self._test_cpu(attempt).failure is None)

    def _test_gpu(self, attempt: Attempt) -> SmokeResult:
        snapshot, candidate, view = self._snapshot, attempt.candidate, _view_of(attempt)
        is_left_out = "cudnn" in snapshot.settings.without and "cudnn" not in candidate.plan.libraries
        test = SmokeTest(
            snapshot.python,
            candidate.provider,
            snapshot.options.smoke_timeout,
            cudnn=not (candidate.provider.is_cuda and is_left_out),
            env=candidate.variables,
            write_bytecode=self._may_write_bytecode,
        )
        step = f"Testing {candidate.provider.title}"
        if candidate.key.gpu:
            step += f" on {candidate.key.gpu}"
        self._progress(Event("step", step))

        result = test.run(view)
        if result.failure and result.failure.is_unexplained:
            result = test.run(view)
        result = judged_without_foreign_copies(result, lambda variables: test.run(view, variables))
        if result.failure and result.failure.fix == REPAIR_AND_RETRY and self._snapshot.options.repair:
            fix = "The files are whole, so check the GPU with `nvidia-smi`, and update its driver."
            result = replace(result, failure=replace(result.failure, fix=fix))
        for check, finding in (result.checks | result.libraries).items():
            self._progress(Event("detail", f"{check}: {finding}"))
        return result

    def _test_cpu(self, attempt: Attempt) -> SmokeResult:
        self._progress(Event("step", f"Testing {attempt.plan.build} {attempt.plan.version} on the CPU"))
        # --smoke-timeout may have been cut short for a GPU that hangs; a cold disk still needs its time.
        timeout = max(60, self._snapshot.options.smoke_timeout)
        python = self._snapshot.python
        return SmokeTest(python, ON_CPU, timeout, write_bytecode=self._may_write_bytecode).run(_view_of(attempt))

    def _verdict(self, candidate: Candidate, result: SmokeResult) -> Verdict:
        driver, failure, uuid = self._snapshot.driver, result.failure, candidate.variables.get("CUDA_VISIBLE_DEVICES")
        verdict = Verdict(
            key=candidate.key,
            result="ok",
            backend=candidate.backend,
            reason="Every check passed.",
            time=now(),
            checks=result.checks,
            packages=candidate.plan.packages,
            libraries=result.libraries,
            warnings=[f"{warning.message} {warning.fix}" for warning in result.warnings],
            preloaded=list(self._snapshot.preloaded),
            uuid=uuid,
            gpus_alike=bool(uuid and driver and driver.are_gpus_alike),
        )
        if failure is None:
            return verdict
        broken = {"result": "broken", "reason": failure.message, "cause": failure.code, "fix": failure.fix}
        # To blame a library that loads by itself would make every run try again.
        if failure.blamed and unloadable(self._snapshot.python, [failure.blamed]):
            broken["blamed"] = failure.blamed
        return verdict.model_copy(update=broken)


def _view_of(attempt: Attempt) -> View:
    """The environment as it will be if this attempt is chosen."""
    sites, leaving, plugins = [], [], []
    runtime_overlay = None
    for part in attempt.parts:
        if part.staged.site:
            sites.append(str(part.staged.site))
        leaving += [package.info for package in part.plan.remove]
        folder = part.plan.overlay.folder if part.plan.overlay else part.staged.overlay
        if part.candidate.role == "beside":
            plugins.append(str(folder))
        elif folder:
            runtime_overlay = str(folder)
    return View(sites, runtime_overlay, leaving, plugins=plugins)
