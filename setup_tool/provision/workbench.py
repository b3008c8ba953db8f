"""Everything that the flow does to the world: installing, testing, undoing and recording."""

from typing import TYPE_CHECKING

from ..environment import helper
from ..environment.journal import Transaction
from ..environment.plan import Plan
from ..errors import SetupError
from ..messages import Event, Progress, now
from ..packages import GPU_RUNTIME
from ..smoke.run import Outcome, smoke_test, unloadable
from ..state import Key, Verdict
from .records import Records
from .result import Change, changes_between
from .survey import Survey

if TYPE_CHECKING:
    from .install import Installer


class WorkNeededError(Exception):
    """A workbench that only looks was asked to act."""


class Workbench:
    """With `only_look`, any action raises WorkNeededError. That is how a run with nothing to do needs no lock."""

    def __init__(self, survey: Survey, progress: Progress, *, only_look: bool = False) -> None:
        self.survey, self.records = survey, Records(survey)
        self.transaction = Transaction(survey.environment.home)
        self._progress, self._only_look = progress, only_look
        self._installer: Installer | None = None
        self._before = survey.inventory
        self._touched: set[str] = set()
        self._ran_on_cpu: bool | None = None  # since the last change
        self.swapped = False
        self.smoke_tested = False
        self.found_hidden_damage = False
        self.warnings: list[str] = []

    @property
    def downloaded(self) -> int:
        return self._installer.downloaded if self._installer else 0

    def changes(self) -> list[Change]:
        return changes_between(self._before, self.survey.inventory, self._touched)

    def apply(self, plan: Plan) -> None:
        survey = self.survey
        if plan.conflict:
            raise SetupError("conflict", plan.conflict.message, plan.conflict.fix or "")
        on_gpu = plan.lock.build == "gpu" or GPU_RUNTIME in plan.held
        hook = on_gpu and survey.settings.autoload
        if not plan.empty or (survey.writable and not helper.is_current(survey.inventory, hook)):
            self._begin_work()
            if not survey.writable:
                names = ", ".join(map(str, plan.install or plan.remove))
                raise SetupError(
                    "not_writable",
                    f"{survey.environment.root} is read-only, and needs {names} changed.",
                    "Run as a user who may write there, or rebuild the image with these locks and options.",
                )
            from .install import Installer

            self._installer = self._installer or Installer(survey, self.transaction, self._progress)
            self.warnings += self._installer.install(plan, hook)
            self._touched |= {pin.name for pin in plan.install}
            self.swapped, self._ran_on_cpu = True, None
        self.warnings += plan.notes

    def undo(self) -> None:
        self.transaction.undo()
        self.survey.read_inventory()
        self._touched, self.warnings = set(), []
        self.swapped, self._ran_on_cpu = False, None

    def repaired(self, plan: Plan, *, keep_runtime: bool = False) -> bool:
        """Hash the files that this run has not unpacked, and mend what is wrong. Says whether anything was."""
        self._progress(Event("step", "Checking the installed files' hashes"))
        mending = self.survey.plan(plan.lock.build, keep_runtime=keep_runtime, by_hash=True)
        self.found_hidden_damage |= bool(mending.damaged)
        if mending.conflict or mending.empty:
            self.warnings += mending.notes
            return False
        self.apply(mending)
        return True

    def test_cuda(self, cuda_major: int | None) -> Outcome:
        self._begin_work()
        survey, gpu = self.survey, self.survey.driver.gpu_for(cuda_major)
        self._progress(Event("step", f"Testing CUDA on {gpu.name}" if gpu else "Testing CUDA"))
        outcome = smoke_test(
            survey.python,
            survey.options.smoke_timeout,
            cuda=True,
            cudnn="cudnn" not in survey.settings.without,
            env=survey.driver.selecting(gpu),
        )
        for name, result in (outcome.checks | outcome.libraries).items():
            self._progress(Event("detail", f"{name}: {result}"))
        self.smoke_tested, self._ran_on_cpu = True, outcome.ran_on_cpu or None
        return outcome

    def failure_on_cpu(self) -> SetupError | None:
        """Whatever is left in place must have run a model on CPU, in this run or an earlier one."""
        survey = self.survey
        if not (self._ran_on_cpu or (not self._touched and self.records.ran_on_cpu)):
            self._begin_work()
            self._progress(Event("step", "Running a model on CPU"))
            # --smoke-timeout may have been cut short for a GPU that hangs; a cold disk still needs its time.
            failure = smoke_test(survey.python, max(60, survey.options.smoke_timeout), cuda=False).failure
            if failure:
                return SetupError("runtime_broken", f"The runtime does not work on CPU. {failure.message}", failure.fix)
        return None

    def record(self, outcome: Outcome, key: Key, cuda_major: int | None) -> Verdict | None:
        """A failure that will pass by itself is no verdict."""
        survey, failure = self.survey, outcome.failure
        if failure and not failure.lasting:
            if failure.code == "smoke_timeout":
                survey.state.note_timeout(key)
            return None
        blamed = failure.blamed if failure else None
        verdict = Verdict(
            key=key,
            result="broken" if failure else "ok",
            reason=failure.message if failure else "Every check passed.",
            fix=failure.fix if failure else None,
            time=now(),
            checks=outcome.checks,
            packages=survey.inventory.versions(),
            libraries=outcome.libraries,
            warnings=[f"{warning.message} {warning.fix}" for warning in outcome.warnings],
            # One that loads by itself would make every run try again.
            blamed=blamed if blamed and unloadable(survey.python, [blamed]) else None,
            uuid=survey.driver.selecting(survey.driver.gpu_for(cuda_major)).get("CUDA_VISIBLE_DEVICES"),
        )
        survey.state.record(verdict)
        return verdict

    def finish(self) -> None:
        """Record, then commit: if the records cannot be written, the environment goes back too."""
        if self.records.unsaved():
            self._begin_work()
            self.warnings += self.records.save()
        if self.swapped:
            self.transaction.commit()

    def _begin_work(self) -> None:
        if self._only_look:
            raise WorkNeededError
        self.records.require_writable()
