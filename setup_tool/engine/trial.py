"""Tries a step for real: stages its files and runs the smoke test on them. The environment is not touched."""

from collections.abc import Mapping

from .._plumbing.files import is_another_users
from .._plumbing.words import listed
from ..documents.stored import Key, Verdict
from ..environment.journal import Transaction
from ..errors import SetupError
from ..messages import Event, Progress, now
from ..providers import ON_CPU
from ..smoke.foreign import judged_without_foreign_copies
from ..smoke.run import Outcome, View, smoke_test, unloadable
from .candidate import Candidate
from .choose import Choice, Step
from .execute import Trial
from .stage import Staged, Stager
from .survey import Snapshot


class Prover:
    def __init__(self, snapshot: Snapshot, choice: Choice, transaction: Transaction, progress: Progress) -> None:
        self._snapshot, self._choice, self._progress = snapshot, choice, progress
        self._stager = Stager(snapshot, transaction, progress)
        self._staged: dict[int, Staged] = {}
        self.verdicts: list[Verdict] = []
        self.timed_out: Key | None = None
        self.fails_with: dict[str, list[str]] = {}  # as in gpu_state.json, where a test has changed that
        self.tested_gpu = False
        self.suspects_old_files = False  # a test failed for good on files that this run had not unpacked

    @property
    def downloaded(self) -> int:
        return self._stager.downloaded

    def staged(self, step: Step) -> Staged:
        return self._staged.get(id(step), Staged())

    def __call__(self, step: Step, candidate: Candidate, base: Trial | None) -> Trial:
        self._stage(step, candidate)
        if step.test is None:
            return Trial(step, candidate, base, verdict=step.verdict)
        view = self._view(Trial(step, candidate, base))
        outcome = self._test_gpu(candidate, view) if step.test == "gpu" else self._test_cpu(view)
        failure, plan = outcome.failure, candidate.plan
        if failure and failure.lasting and not self._snapshot.all_hashed:
            self.suspects_old_files |= len(plan.install) + len(plan.new_overlay) < len(plan.lock.pins)
        if step.test == "cpu":
            return Trial(step, candidate, base, failure, ran_on_cpu=not failure)
        if failure and not failure.lasting:  # which is no verdict
            if failure.code == "smoke_timeout":
                self.timed_out = candidate.key
            ran_on_cpu = outcome.ran_on_cpu or not plan.changes_packages or not self._test_cpu(view).failure
            return Trial(step, candidate, base, failure, ran_on_cpu=ran_on_cpu)
        self.verdicts.append(self._verdict(candidate, outcome))
        return Trial(step, candidate, base, failure, self.verdicts[-1], outcome.ran_on_cpu)

    def _stage(self, step: Step, candidate: Candidate) -> None:
        plan, snapshot = candidate.plan, self._snapshot
        if plan.changes_packages and not snapshot.is_writable:
            raise read_only(snapshot, listed([*plan.install, *plan.new_overlay] or plan.remove))
        if (plan.install or plan.new_overlay) and id(step) not in self._staged:
            on_cpu = self._choice.on_cpu[0].candidate
            needs_fallback = snapshot.settings.is_bundle and on_cpu and candidate.device != "cpu"
            self._staged[id(step)] = self._stager.stage(plan, on_cpu.plan.install if on_cpu and needs_fallback else ())

    def _view(self, trial: Trial) -> View:
        plan = trial.candidate.plan
        overlay = plan.overlay.folder if plan.overlay else self.staged(trial.step).overlay
        sites = [self.staged(part.step).site for part in trial.parts]
        leaving = [package.info for part in trial.parts for package in part.candidate.plan.remove]
        return View([str(site) for site in sites if site], str(overlay) if overlay else None, leaving)

    def _test_gpu(self, candidate: Candidate, view: View) -> Outcome:
        name = candidate.provider.title
        self._progress(Event("step", f"Testing {name}" + (f" on {candidate.key.gpu}" if candidate.key.gpu else "")))
        self.tested_gpu = True
        is_lean = "cudnn" in self._snapshot.settings.without and "cudnn" not in candidate.plan.libraries

        def test(variables: Mapping[str, str]) -> Outcome:
            return smoke_test(
                self._snapshot.machine.python,
                view,
                candidate.provider,
                self._snapshot.options.smoke_timeout,
                cudnn=candidate.device != "cuda" or not is_lean,
                env={**candidate.variables, **variables},
                write_bytecode=self._may_write_bytecode(),
            )

        outcome = test({})
        if outcome.failure and outcome.failure.is_unexplained:
            outcome = test({})
        outcome = judged_without_foreign_copies(outcome, test)
        self._note_foreign_copies(str(candidate.key.runtime), outcome)
        for check, result in (outcome.checks | outcome.libraries).items():
            self._progress(Event("detail", f"{check}: {result}"))
        return outcome

    def _note_foreign_copies(self, digest: str, outcome: Outcome) -> None:
        """A copy stays blamed until a test passes with it."""
        before = self._snapshot.verdicts.file.document.fails_with.get(digest, [])
        cleared = () if outcome.failure else outcome.foreign
        after = sorted(set(before).difference(cleared).union(outcome.fails_with))
        if after != before:
            self.fails_with[digest] = after

    def _test_cpu(self, view: View) -> Outcome:
        self._progress(Event("step", "Running a model on the CPU"))
        # --smoke-timeout may have been cut short for a GPU that hangs; a cold disk still needs its time.
        timeout = max(60, self._snapshot.options.smoke_timeout)
        return smoke_test(
            self._snapshot.machine.python, view, ON_CPU, timeout, write_bytecode=self._may_write_bytecode()
        )

    def _may_write_bytecode(self) -> bool:
        """Not as root in someone else's environment: its owner could not remove it."""
        return not is_another_users(self._snapshot.environment.root.stat())

    def _verdict(self, candidate: Candidate, outcome: Outcome) -> Verdict:
        failure = outcome.failure
        blamed = failure.blamed if failure else None
        uuid, driver = candidate.variables.get("CUDA_VISIBLE_DEVICES"), self._snapshot.machine.driver
        return Verdict(
            key=candidate.key,
            result="broken" if failure else "ok",
            backend=candidate.backend,
            reason=failure.message if failure else "Every check passed.",
            cause=failure.code if failure else None,
            fix=failure.fix if failure else None,
            time=now(),
            checks=outcome.checks,
            packages=candidate.plan.packages,
            libraries=outcome.libraries,
            warnings=[f"{warning.message} {warning.fix}" for warning in outcome.warnings],
            # One that loads by itself would make every run try again.
            blamed=blamed if blamed and unloadable(self._snapshot.machine.python, [blamed]) else None,
            preloaded=list(self._snapshot.preloaded),
            uuid=uuid,
            gpus_alike=bool(uuid and driver and driver.are_gpus_alike),
        )


def read_only(snapshot: Snapshot, what: str) -> SetupError:
    return SetupError(
        "not_writable",
        f"{snapshot.environment.root} is read-only, and needs {what} changed.",
        "Run as a user who may write there, or rebuild the image with these locks and options.",
    )
