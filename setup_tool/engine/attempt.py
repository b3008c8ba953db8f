"""An attempt: what became of one candidate."""

from dataclasses import dataclass, field

from ..documents.stored import Verdict
from ..environment.plan import Plan
from ..messages import Reason
from ..smoke.causes import Cause
from .candidate import Candidate
from .stage import Staged


@dataclass(frozen=True)
class Attempt:
    candidate: Candidate
    base: "Attempt | None" = None  # what it rests on: an overlay on the runtime in site-packages, a plugin on either
    skipped: Reason | None = None
    failure: Cause | None = None
    verdict: Verdict | None = None  # None after a temporary failure
    ran_on_cpu: bool = True
    staged: Staged = field(default_factory=Staged)
    tested_gpu: bool = False  # in this run
    fails_with: list[str] | None = None  # as in gpu_state.json, if its test has changed that

    @property
    def plan(self) -> Plan:
        return self.candidate.plan

    @property
    def parts(self) -> list["Attempt"]:
        """What it rests on, and last itself."""
        if self.base:
            return [*self.base.parts, self]
        return [self]

    @property
    def is_on_gpu(self) -> bool:
        """A GPU runtime that nothing has ruled out, proven or not."""
        return self.candidate.is_gpu_runtime and self.why_not is None

    @property
    def has_failed_for_good(self) -> bool:
        return self.failure is not None and self.failure.lasting

    @property
    def why_not(self) -> Reason | None:
        """None if it works, as far as is known."""
        failure = self.failure
        if failure is None:
            return self.skipped
        if failure.lasting:
            return Reason("smoke_failed", failure.message, failure.fix)
        return Reason("smoke_inconclusive", failure.message, f"{failure.fix} The next run tests again.")

    @property
    def proof(self) -> Verdict | None:
        """The verdict, if it is known to work on a GPU."""
        if self.verdict and self.verdict.result == "ok" and not self.why_not:
            return self.verdict
        return None
