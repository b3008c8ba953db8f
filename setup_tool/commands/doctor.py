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
from ..environment.program import Program, Question
from ..errors import SetupError
from ..host.driver import Driver, Probe
from ..install import summary
from ..install.choose.refusals import read_only, refusal_of_a_run, vendor_build
from ..install.choose.runtimes import choose
from ..install.prove.attempts import predict
from ..install.prove.outcome import Outcome
from ..messages import Event, Finding, Progress, Reason, worst_first
from ..options import Options
from ..packages import nvidia_library, versions_of
from ..providers import PLUGINS, Provider
from ..smoke.run import SmokeResult, SmokeTest, blaming, judged_without_foreign_copies
from ..state.current_runtime import Current, current, gpu_build, tolerant_survey
from ..state.interference import Interference, find_interference
from ..state.survey import Snapshot, packages_to_check
from ..state.tuned import TUNE_AGAIN, warnings_on_lapsed
from .doctor_findings import installed_findings, machine_findings, telemetry_findings, with_known_defects

_UNSUPPORTED = ("python_unsupported", "platform_unsupported")


def diagnose(options: Options, progress: Progress) -> Diagnosis:
    environment = locate_to_look(options)
    progress(Event("step", "Checking the installed files' hashes"))
    with Probe() as probe, Question(environment.python.executable) as question:
        snapshot, notes = tolerant_survey(replace(options, repair=True), environment, probe)
        driver, program = probe.driver(), question.answer()
    now, contents = current(snapshot), snapshot.contents

    outcome, refusal = _what_a_run_would_do(snapshot)
    if refusal and refusal.code in _UNSUPPORTED:  # which is the root cause
        findings = [_unsupported(snapshot, refusal)]
    else:
        findings = _findings_without_a_test(snapshot, now, driver, _why_on_the_cpu(outcome, refusal), program)
        findings += _findings_on_a_refusal(refusal, findings)
    if notes:  # a run would stop at the file that could not be read
        outcome = None
    test = SmokeResult()
    if now.build or contents.inventory.unlisted_version:
        progress(Event("step", "Running the smoke test"))
        test = _test_as_it_is(snapshot, now, now.provider, driver)
    findings += _smoke_findings(test, findings)
    findings += _plugin_findings(snapshot, now, driver, findings, progress) + notes
    findings += [Finding("tuning_lapsed", "warning", each, TUNE_AGAIN) for each in warnings_on_lapsed(snapshot.models)]
    findings += telemetry_findings(now, snapshot.machine.python)
    if outcome:
        for reason in summary.plugins_passed_over(outcome):
            findings.append(Finding(reason.code, "warning", reason.message, reason.fix or ""))
    if all(finding.code != "gpu_too_old" for finding in findings):  # which the libraries' own limits would repeat
        findings = with_known_defects(findings, snapshot, now, driver, test)

    diagnosis = Diagnosis(
        findings=[replace(each, fix=for_this_environment(each.fix, environment)) for each in worst_first(findings)],
        driver=DriverVersions(driver.version, driver.cuda, driver.is_mig),
        gpus=[GpuSeen(gpu.name, gpu.capability) for gpu in driver.gpus],
        environment=str(environment.root),
        python=str(environment.python),
        placement=snapshot.active.document.placement,
        attempts=summary.attempts_of(outcome) if outcome else [],
        beside=summary.beside_of(outcome) if outcome else [],
        builds=versions_of(filter(None, [*contents.inventory.builds, now.build])),
        cuda_needed=now.cuda_major,
        nvidia_wheels=_nvidia_wheels(snapshot, now),
        files_hashed=_number_of_files_hashed(snapshot),
        damaged={package.name: fault for package, fault in contents.damaged.items() if now.can_use(package)},
        libraries=test.libraries,
        checks=test.checks,
    )
    return Diagnosis.model_validate(_anonymous(diagnosis.to_dict()))


def _what_a_run_would_do(snapshot: Snapshot) -> tuple[Outcome | None, SetupError | None]:
    """Its outcome, or the error that it would stop with."""
    without_repair = replace(snapshot, options=replace(snapshot.options, repair=False))
    refusal = refusal_of_a_run(without_repair)
    try:
        outcome = predict(without_repair, choose(without_repair))
    except SetupError as error:
        if refusal is None or error.code in _UNSUPPORTED:
            return None, error
        return None, refusal
    if refusal:
        return None, refusal
    plan = outcome.plan
    if plan.changes_packages and not snapshot.is_writable:
        return None, read_only(snapshot, listed(plan.to_unpack or plan.remove))
    return outcome, None


def _unsupported(snapshot: Snapshot, error: SetupError) -> Finding:
    if snapshot.contents.inventory.builds:  # which may well work
        return Finding(error.code, "warning", error.message, error.fix)
    return Finding(error.code, "error", error.message, error.fix)


def _findings_on_a_refusal(refusal: SetupError | None, earlier: list[Finding]) -> list[Finding]:
    """Says why no run is predicted, unless an earlier finding does. Programs may work all the same."""
    if refusal is None:
        return []
    for finding in earlier:
        if finding.fix == refusal.fix:
            return []
    message = f"A run would stop. {refusal.message}"
    if refusal.code == "other_vendor":  # the user's choice, and no fault
        return [Finding(refusal.code, "info", message, refusal.fix)]
    return [Finding(refusal.code, "warning", message, refusal.fix)]


def _why_on_the_cpu(outcome: Outcome | None, refusal: SetupError | None) -> Reason | None:
    """Why a run would not bring the GPU, if it would look for one."""
    if refusal:
        return Reason(refusal.code, refusal.message, refusal.fix)
    if outcome is None or outcome.is_on_gpu or outcome.snapshot.settings.profile == "cpu":
        return None
    return outcome.reason


def _findings_without_a_test(
    snapshot: Snapshot, now: Current, driver: Driver, why_on_cpu: Reason | None, program: Program | None
) -> list[Finding]:
    findings = []
    if not now.provider.plugin:  # which needs no CUDA
        build = gpu_build(snapshot, now)
        findings = machine_findings(driver, build, snapshot.machine.python, has_gpu_build=now.is_gpu_build)
    could_use_cuda = not findings and not now.provider.plugin
    if findings and why_on_cpu and findings[0].code == why_on_cpu.code.replace("no_gpu", "no_driver"):
        findings[0] = replace(findings[0], fix=why_on_cpu.fix or "")  # it names the fallback that would fit
    if not snapshot.environment.exists:
        return [*findings, _no_environment(snapshot)]

    findings += installed_findings(snapshot, now, _obstacle(snapshot, now, program))
    has_cpu_build = now.build and not now.is_gpu_build and not vendor_build(snapshot.contents)
    if could_use_cuda and has_cpu_build and not _has_an_error(findings):
        findings.append(_gpu_unused(why_on_cpu))
    return findings


def _no_environment(snapshot: Snapshot) -> Finding:
    message = f"There is no environment at {snapshot.environment.root}."
    fix = "Name one with --venv or --python, or run `imprint-setup`."
    return Finding("no_environment", "error" if snapshot.options.venv else "warning", message, fix)


def _gpu_unused(why: Reason | None) -> Finding:
    message = "The GPU and its driver suit the GPU build, but the environment does not have it."
    if why:
        return Finding("gpu_unused", "warning", f"{message} {why.message}", why.fix or "")
    return Finding("gpu_unused", "warning", message, "Run `imprint-setup --profile auto`.")


def _obstacle(snapshot: Snapshot, now: Current, program: Program | None) -> Interference | None:
    """A library that is no longer installed has a finding of its own."""
    obstacle = find_interference(snapshot, program, expects_gpu=not now.provider.is_cpu)
    if obstacle and obstacle.reason.code == "files_damaged" and now.missing_libraries:
        return None
    return obstacle


def _test_as_it_is(snapshot: Snapshot, now: Current, provider: Provider, driver: Driver) -> SmokeResult:
    on_one_gpu = driver.selecting(gpu_build(snapshot, now).gpu_to_test(driver))

    test = SmokeTest(
        snapshot.machine.python,
        provider,
        snapshot.options.smoke_timeout,
        cudnn=not (provider.is_cuda and "cudnn" in snapshot.settings.without),
        env=on_one_gpu,
    )
    result = judged_without_foreign_copies(test.run(now.view), lambda variables: test.run(now.view, variables))
    if result.fails_with and not result.failure:
        return replace(result, failure=blaming(result.fails_with, "The smoke test failed."))
    return result


def _smoke_findings(test: SmokeResult, earlier: list[Finding]) -> list[Finding]:
    """A failure that follows from an earlier error is not told again."""
    findings = []
    if test.failure and not _has_an_error(earlier):
        findings.append(Finding(test.failure.code, "error", test.failure.message, test.failure.fix))
    for warning in test.warnings:
        findings.append(Finding(warning.code, "warning", warning.message, warning.fix or ""))
    return findings


def _plugin_findings(
    snapshot: Snapshot, now: Current, driver: Driver, earlier: list[Finding], progress: Progress
) -> list[Finding]:
    """Tests each plugin that programs are offered beside the runtime, unless an error would explain its failure."""
    findings = []
    for provider in PLUGINS:
        if provider.name in now.plugins_beside and not _has_an_error(earlier):
            progress(Event("step", f"Testing {provider.title}"))
            failure = _test_as_it_is(snapshot, now, provider, driver).failure
            if failure:
                findings.append(Finding(failure.code, "error", f"{provider.title}: {failure.message}", failure.fix))
    return findings


def _has_an_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _nvidia_wheels(snapshot: Snapshot, now: Current) -> dict[str, str]:
    packages = [*now.overlay_packages, *snapshot.contents.inventory.nvidia]
    return versions_of(package for package in packages if nvidia_library(package.name))


def _number_of_files_hashed(snapshot: Snapshot) -> int:
    packages = packages_to_check(snapshot.contents, snapshot.locks)
    return sum(len(checked_lines(package)) for package in packages if not package.owner)


def _anonymous(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_anonymous, value))
    if isinstance(value, str):
        return anonymous(value)
    return value
