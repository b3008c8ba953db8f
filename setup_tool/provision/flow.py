"""The one flow behind `setup`, `update`, `watch` and `ensure()`."""

from contextlib import nullcontext, suppress

from ..decide import Action, Decision, after_failure, decide, proven
from ..environment import journal
from ..environment.locate import Environment
from ..environment.plan import refuse_other_vendors
from ..environment.turn import own
from ..errors import SetupError
from ..host.driver import Probe
from ..messages import Progress, Reason
from ..options import Options
from ..state import Verdict
from .previous import find_previous, keep_previous
from .result import DriverVersions, Result, build_of
from .survey import Survey
from .workbench import Workbench, WorkNeededError


def provision(options: Options, environment: Environment, probe: Probe, progress: Progress) -> Result:
    survey = Survey(options, environment, probe)
    if not (options.repair and environment.exists):  # hashing is too slow to do twice
        with suppress(WorkNeededError):
            result = _run(Workbench(survey, progress, only_look=True))
            if not (survey.writable and journal.half_done(environment.home)):  # we may have seen an unproven swap
                return result
    locked = survey.writable or not environment.exists
    with own(environment, progress) if locked else nullcontext(environment) as whole:
        bench = Workbench(Survey(options, whole, probe), progress)
        with bench.transaction:
            return _run(bench)


def _run(bench: Workbench) -> Result:
    if not bench.survey.options.replace:
        refuse_other_vendors(bench.survey.inventory)
    try:
        verdict, reason = _converge(bench)
    except SetupError as error:
        if bench.smoke_tested and error.code != "runtime_broken":  # what the test showed still holds
            bench.records.save_verdicts()
        raise
    bench.finish()
    return _result(bench, verdict, reason)


def _converge(bench: Workbench) -> tuple[Verdict | None, Reason]:
    """Leaves a runtime that works. Returns its `ok` verdict if it works on CUDA, and the reason."""
    survey = bench.survey
    facts = survey.facts()
    decision, verdict = decide(facts), facts.verdict
    previous = find_previous(survey) if decision.action in (Action.PROVE, Action.FALL_BACK) else None

    tried = decision.action is Action.PROVE
    if tried:
        decision, verdict = _prove(bench)
    if decision.action is Action.PROVEN and verdict:
        bench.apply(survey.plan("gpu"))
        survey.state.enforce(verdict)
        return verdict, decision.reason
    if previous and not bench.found_hidden_damage:
        if (kept := keep_previous(bench, previous, decision.reason)) and (kept[0] or not bench.failure_on_cpu()):
            return kept
        if tried and decision.reason.code != "conflict":  # its NVIDIA wheels stay, as after any failed test
            bench.apply(survey.plan("gpu"))
    if verdict and decision.reason.code == "verdict_broken":
        survey.state.enforce(verdict)
    _settle_on_cpu(bench, decision.action)
    return None, decision.reason


def _prove(bench: Workbench) -> tuple[Decision, Verdict | None]:
    survey = bench.survey
    plan, key = survey.plan("gpu"), survey.lock_key()
    try:
        bench.apply(plan)
    except SetupError as error:
        if error.code != "conflict":
            raise
        return Decision(Action.FALL_BACK, Reason("conflict", error.message, error.fix)), None
    outcome = bench.test_cuda(plan.lock.cuda_major)
    if outcome.failure and outcome.failure.lasting and bench.repaired(plan):  # before blaming the GPU
        outcome = bench.test_cuda(plan.lock.cuda_major)
    verdict = bench.record(outcome, key, plan.lock.cuda_major)
    if failure := outcome.failure:
        return after_failure(survey.settings.profile, failure.message, failure.fix, lasting=failure.lasting), verdict
    assert verdict
    return Decision(Action.PROVEN, proven(verdict)), verdict


def _settle_on_cpu(bench: Workbench, action: Action) -> None:
    """The GPU build runs on CPU too, and stays where the decision says so or the environment is read-only."""
    survey = bench.survey
    stuck = not survey.writable and survey.inventory.gpu_build and survey.settings.profile != "cpu"
    if action in (Action.INSTALL, Action.LEAVE) or stuck:
        bench.apply(survey.plan("gpu", keep_runtime=action is not Action.INSTALL))
        if not bench.failure_on_cpu():
            return
    plan = survey.plan("cpu")
    bench.apply(plan)
    failure = bench.failure_on_cpu()
    if failure and bench.repaired(plan):
        failure = bench.failure_on_cpu()
    if failure:
        raise failure


def _result(bench: Workbench, verdict: Verdict | None, reason: Reason) -> Result:
    survey = bench.survey
    build, driver = survey.inventory.builds[0], survey.probe.answer
    warnings = bench.warnings + (verdict.warnings if verdict else [])
    if verdict and verdict.uuid and driver and len({gpu.name for gpu in driver.gpus}) > 1:
        warnings.append(
            f"Of this machine's different GPUs, {verdict.key.gpu} was tested. To use it, set "
            f"CUDA_VISIBLE_DEVICES={verdict.uuid} or pass imprint_runtime.providers()."
        )
    return Result(
        profile=survey.settings.profile,
        runtime=build_of(build.name),
        device="cuda" if verdict else "cpu",
        reason=reason,
        changed=bench.swapped,
        smoke_tested=bench.smoke_tested,
        downloaded_bytes=bench.downloaded,
        driver=DriverVersions.of(driver),
        warnings=list(dict.fromkeys(warnings)),
        gpu=verdict.key.gpu if verdict else None,
        onnxruntime=build.version,
        without=survey.settings.without,
        environment=str(survey.environment.root),
        locks=survey.settings.locks_name,
        changes=bench.changes(),
    )
