"""`doctor`: diagnoses any environment, changes nothing, and is safe to paste into a bug report."""

from dataclasses import replace
from typing import Any

from .._plumbing.redaction import anonymous
from .._plumbing.words import listed
from ..documents.reports import Diagnosis, GpuSeen
from ..documents.runs import DriverVersions
from ..environment.advice import for_this_environment
from ..environment.integrity import checked_lines
from ..environment.locate import locate_to_look
from ..environment.program import Question
from ..errors import SetupError
from ..host.driver import Driver, Probe
from ..install import summary
from ..install.choose.refusals import read_only, refusal_of_a_run
from ..install.choose.runtimes import choose
from ..install.prove.attempts import predict
from ..install.prove.outcome import Outcome
from ..messages import Event, Finding, Progress, Reason, worst_first
from ..options import Options
from ..packages import nvidia_library, versions_of
from ..providers import PLUGINS, Provider
from ..smoke.run import SmokeResult, SmokeTest, blaming, judged_without_foreign_copies
from ..state.current_runtime import Current, current, gpu_build, tolerant_survey
from ..state.survey import Snapshot, packages_to_check
from .doctor_findings import findings_before_the_test, has_an_error, notes_on


def diagnose(options: Options, progress: Progress) -> Diagnosis:
    environment = locate_to_look(options)
    progress(Event("step", "Checking the installed files' hashes"))
    with Probe() as probe, Question(environment.python.executable) as question:
        snapshot, unreadable = tolerant_survey(replace(options, repair=True), environment, probe)
        driver, program = probe.driver(), question.answer()
    now, contents = current(snapshot), snapshot.contents

    outcome, why_no_gpu = _what_a_run_would_do(replace(snapshot, options=replace(snapshot.options, repair=False)))
    findings = findings_before_the_test(snapshot, now, driver, program, why_no_gpu)
    if why_no_gpu and outcome is None:
        findings = _with_refusal(findings, why_no_gpu, has_a_build=now.build is not None)

    # A failed test is not told where an earlier error explains it.
    test, is_explained = SmokeResult(), has_an_error(findings)
    if now.build or contents.inventory.unlisted_version:
        test = _test_as_it_is(snapshot, now, now.provider, driver, progress)
    if test.failure and not is_explained:
        findings.append(test.failure.as_finding("error"))
    for plugin in PLUGINS:
        if plugin.name in now.plugins_beside and not (is_explained or test.failure):
            failure = _test_as_it_is(snapshot, now, plugin, driver, progress).failure
            if failure:
                findings.append(replace(failure, message=f"{plugin.title}: {failure.message}").as_finding("error"))
    findings += unreadable + notes_on(snapshot, now, driver, test)
    attempts, beside = [], []
    if outcome and not unreadable:  # a run would stop at such a file
        attempts, beside = summary.attempts_of(outcome), summary.beside_of(outcome)
        findings += [reason.as_finding("warning") for reason in summary.plugins_passed_over(outcome)]

    packages = [*now.overlay_packages, *contents.inventory.nvidia]
    hashed = packages_to_check(contents, snapshot.locks)
    diagnosis = Diagnosis(
        findings=[replace(each, fix=for_this_environment(each.fix, environment)) for each in worst_first(findings)],
        driver=DriverVersions(driver.version, driver.cuda, driver.is_mig),
        gpus=[GpuSeen(gpu.name, gpu.capability) for gpu in driver.gpus],
        environment=str(environment.root),
        python=str(environment.python),
        placement=snapshot.active.document.placement,
        attempts=attempts,
        beside=beside,
        builds=versions_of(filter(None, [*contents.inventory.builds, now.build])),
        cuda_needed=now.cuda_major,
        nvidia_wheels=versions_of(package for package in packages if nvidia_library(package.name)),
        files_hashed=sum(len(checked_lines(package)) for package in hashed if not package.owner),
        damaged={package.name: fault for package, fault in contents.damaged.items() if now.can_use(package)},
        libraries=test.libraries,
        checks=test.checks,
    )
    return Diagnosis.model_validate(_anonymous(diagnosis.to_dict()))


def _what_a_run_would_do(snapshot: Snapshot) -> tuple[Outcome | None, Reason | None]:
    """Its outcome, unless it would stop with an error. And why it would bring no GPU, if it would look for one."""
    try:
        refusal = refusal_of_a_run(snapshot)
        if refusal:
            raise refusal
        outcome = predict(snapshot, choose(snapshot))
        if outcome.plan.changes_packages and not snapshot.is_writable:
            raise read_only(snapshot, listed(outcome.plan.to_unpack or outcome.plan.remove))
    except SetupError as error:
        return None, Reason.of(error)
    if outcome.is_on_gpu or snapshot.settings.profile == "cpu":
        return outcome, None
    return outcome, outcome.reason


def _with_refusal(findings: list[Finding], refusal: Reason, has_a_build: bool) -> list[Finding]:
    """Says why no run is predicted, unless a finding does. A build that is there may work all the same."""
    if refusal.code in ("python_unsupported", "platform_unsupported"):  # which is the root cause
        return [refusal.as_finding("warning" if has_a_build else "error")]
    if any(finding.fix == refusal.fix for finding in findings):
        return findings
    refusal = replace(refusal, message=f"A run would stop. {refusal.message}")
    if refusal.code == "other_vendor":  # the user's choice, and no fault
        return [*findings, refusal.as_finding("info")]
    return [*findings, refusal.as_finding("warning")]


def _test_as_it_is(
    snapshot: Snapshot, now: Current, provider: Provider, driver: Driver, progress: Progress
) -> SmokeResult:
    progress(Event("step", f"Testing {provider.title}"))
    on_one_gpu = driver.selecting(gpu_build(snapshot, now).gpu_to_test(driver))
    has_cudnn = not (provider.is_cuda and "cudnn" in snapshot.settings.without)
    test = SmokeTest(snapshot.machine.python, provider, snapshot.options.smoke_timeout, has_cudnn, on_one_gpu)
    result = judged_without_foreign_copies(test.run(now.view), lambda variables: test.run(now.view, variables))
    if result.fails_with and not result.failure:
        return replace(result, failure=blaming(result.fails_with, "The smoke test failed."))
    return result


def _anonymous(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_anonymous, value))
    return anonymous(value) if isinstance(value, str) else value
