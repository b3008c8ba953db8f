"""The GPU runtime that an environment came with. One that works is not given up for one that does not."""

import msgspec

from ..decide import gate
from ..environment.integrity import intact_gpu_build
from ..messages import Reason
from ..state import Key, Verdict
from .survey import Survey
from .workbench import Workbench


class Previous(msgspec.Struct, frozen=True):
    name: str
    cuda_major: int | None
    key: Key
    verdict: Verdict | None  # if it is known to work

    def kept(self, instead: Reason) -> Reason:
        return Reason(
            "kept_previous",
            f"Kept {self.name}, which works here, instead of the lock's build. {instead.message}",
            instead.fix,
        )


def find_previous(survey: Survey) -> Previous | None:
    """A GPU runtime other than the lock's that is whole, passes its own gate and is not known to be broken."""
    inventory = survey.inventory
    build = intact_gpu_build(inventory, survey.options.repair) if survey.plan("gpu").differs else None
    if build is None or gate(survey.driver, cuda_major := inventory.cuda_major(build)):
        return None
    key = survey.key(survey.fingerprint(), cuda_major)
    verdict = survey.standing(survey.state.verdict_on(inventory.versions(), key))
    if verdict and verdict.result == "broken":
        return None
    return Previous(str(build), cuda_major, key, verdict)


def keep_previous(bench: Workbench, previous: Previous, instead: Reason) -> tuple[Verdict | None, Reason] | None:
    """Put it back, and test it if need be. None if it turns out to be broken."""
    survey, verdict = bench.survey, previous.verdict
    lock_key = survey.lock_key()
    if bench.swapped:
        bench.undo()
    bench.apply(survey.plan("gpu", keep_runtime=True))
    if verdict is None and not survey.options.smoke:
        return None, instead
    if verdict is None:
        outcome = bench.test_cuda(previous.cuda_major)
        verdict = bench.record(outcome, previous.key, previous.cuda_major)
        if outcome.failure and not verdict:  # a busy GPU is no reason to throw a runtime away
            message = f"Kept {previous.name}, which could not be tested. {outcome.failure.message}"
            return None, Reason("smoke_inconclusive", message, outcome.failure.fix)
    if verdict is None or verdict.result == "broken":
        if of_lock := survey.state.verdict_for(lock_key):
            survey.state.enforce(of_lock)
        return None
    if verdict.kept_instead_of != lock_key.runtime or survey.state.unsaved:
        verdict = msgspec.structs.replace(verdict, kept_instead_of=lock_key.runtime)
        survey.state.record(verdict)
    survey.state.enforce(verdict)
    return verdict, previous.kept(instead)
