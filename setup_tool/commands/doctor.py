"""`doctor`: diagnoses any environment, changes nothing, and is safe to paste into a bug report."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._plumbing.redaction import anonymous
from ..diagnose.advice import for_this_environment
from ..diagnose.examine import gpu_build, tolerant_survey
from ..diagnose.installed import installed_findings
from ..diagnose.machine import machine_findings
from ..documents.reports import Diagnosis, GpuSeen
from ..documents.runs import Attempt, DriverVersions
from ..engine.choose import choose
from ..engine.current import Current, current
from ..engine.execute import predict
from ..engine.obstacles import Obstacle, find_obstacle
from ..engine.survey import Snapshot, packages_to_check
from ..environment.integrity import checked_lines
from ..environment.inventory import Distribution
from ..environment.locate import locate_to_look
from ..environment.program import Program, Question
from ..errors import SetupError
from ..host import advisories
from ..host.driver import Driver, Probe
from ..messages import Event, Finding, Progress, worst_first
from ..options import Options
from ..smoke.foreign import blaming, judged_without_foreign_copies
from ..smoke.run import Outcome, smoke_test


def diagnose(options: Options, progress: Progress) -> Diagnosis:
    environment = locate_to_look(options)
    progress(Event("step", "Checking the installed files' hashes"))
    with Probe() as probe, Question(environment.python.executable) as question:
        snapshot, notes = tolerant_survey(replace(options, repair=True), environment, probe)
        driver, program = probe.driver(), question.answer()
    now = current(snapshot)
    attempts, findings = _what_a_run_would_do(snapshot)
    if not findings:  # which would be the root cause
        findings = _findings_without_a_test(snapshot, now, driver, attempts, _obstacle(snapshot, now, program))
    outcome = Outcome()
    if now.build or snapshot.contents.inventory.unlisted_version:
        progress(Event("step", "Running the smoke test"))
        outcome = _test_as_it_is(snapshot, now, driver)
    findings += _smoke_findings(outcome, findings) + notes
    if all(finding.code != "gpu_too_old" for finding in findings):  # which the libraries' own limits would repeat
        findings += _known_defects(snapshot, now, driver, outcome)

    contents = snapshot.contents
    packages = [each for each in packages_to_check(contents, snapshot.locks) if not each.owner]
    in_overlay = now.overlay.packages if now.overlay else ()
    diagnosis = Diagnosis(
        findings=[replace(each, fix=for_this_environment(each.fix, environment)) for each in worst_first(findings)],
        driver=DriverVersions(driver.version, driver.cuda),
        gpus=[GpuSeen(gpu.name, gpu.capability) for gpu in driver.gpus],
        environment=str(environment.root),
        python=str(environment.python),
        placement=snapshot.active.document.placement,
        attempts=attempts,
        builds={each.name: each.version for each in (*contents.inventory.builds, now.build) if each},
        cuda_needed=now.cuda_major,
        nvidia_wheels={
            e.name: e.version for e in (*in_overlay, *contents.inventory.nvidia) if e.name.startswith("nvidia")
        },
        files_hashed=sum(len(checked_lines(package)) for package in packages),
        damaged={
            each.name: fault for each, fault in contents.damaged.items() if not each.in_overlay or each in in_overlay
        },
        libraries=outcome.libraries,
        checks=outcome.checks,
    )
    return Diagnosis.model_validate(_anonymous(diagnosis.to_dict()))


def _obstacle(snapshot: Snapshot, now: Current, program: Program | None) -> Obstacle | None:
    """A library that is no longer installed has a finding of its own."""
    if not snapshot.environment.exists:
        return None
    obstacle = find_obstacle(snapshot, program, expects_gpu=now.is_gpu_build or bool(snapshot.decision.plugin))
    if obstacle and obstacle.reason.code == "files_damaged" and now.missing_libraries:
        return None
    return obstacle


def _test_as_it_is(snapshot: Snapshot, now: Current, driver: Driver) -> Outcome:
    provider = now.provider

    def test(variables: Mapping[str, str]) -> Outcome:
        return smoke_test(
            snapshot.machine.python,
            now.view,
            provider,
            snapshot.options.smoke_timeout,
            cudnn=not provider.is_cuda or "cudnn" not in snapshot.settings.without,
            env={**driver.selecting(gpu_build(snapshot, now).gpu_to_test(driver)), **variables},
        )

    outcome = judged_without_foreign_copies(test({}), test)
    if outcome.fails_with and not outcome.failure:
        return replace(outcome, failure=blaming(outcome.fails_with, "The smoke test failed."))
    return outcome


def _what_a_run_would_do(snapshot: Snapshot) -> tuple[list[Attempt], list[Finding]]:
    try:
        return list(predict(choose(replace(snapshot, options=replace(snapshot.options, repair=False)))).attempts), []
    except SetupError as error:
        if error.code not in ("python_unsupported", "platform_unsupported"):
            return [], []
        is_in_use = bool(snapshot.contents.inventory.builds)
        return [], [Finding(error.code, "warning" if is_in_use else "error", error.message, error.fix)]


def _findings_without_a_test(
    snapshot: Snapshot, now: Current, driver: Driver, attempts: list[Attempt], obstacle: Obstacle | None
) -> list[Finding]:
    environment = snapshot.environment
    on_plugin = bool(now.provider.plugin)
    findings = [] if on_plugin else machine_findings(driver, gpu_build(snapshot, now), has_gpu_build=now.is_gpu_build)
    is_usable = not (findings or on_plugin)
    if (
        findings
        and len(attempts) > 1
        and attempts[-1].backend == "cpu"
        and attempts[-1].reason.code == findings[0].code
    ):
        findings[0] = replace(findings[0], fix=attempts[-1].reason.fix or "")  # it names the fallback that would fit
    if not environment.exists:
        message = f"There is no environment at {environment.root}."
        fix = "Name one with --venv or --python, or run `imprint-setup`."
        return [*findings, Finding("no_environment", "error" if snapshot.options.venv else "warning", message, fix)]
    findings += installed_findings(snapshot, now, obstacle)
    if is_usable and now.build and not now.is_gpu_build and all(each.severity != "error" for each in findings):
        ruled_out = attempts[-1].reason if len(attempts) > 1 and attempts[-1].backend == "cpu" else None
        message = "This machine can run the GPU build, but the environment does not have it."
        if ruled_out:
            findings.append(Finding("gpu_unused", "warning", f"{message} {ruled_out.message}", ruled_out.fix or ""))
        else:
            findings.append(Finding("gpu_unused", "warning", message, "Run `imprint-setup --profile auto`."))
    return findings


def _smoke_findings(outcome: Outcome, earlier: list[Finding]) -> list[Finding]:
    """A failure that follows from an error above is not told again."""
    findings = [Finding(each.code, "warning", each.message, each.fix or "") for each in outcome.warnings]
    failure = outcome.failure
    if failure and all(finding.severity != "error" for finding in earlier):
        findings.insert(0, Finding(failure.code, "error", failure.message, failure.fix))
    return findings


def _known_defects(snapshot: Snapshot, now: Current, driver: Driver, outcome: Outcome) -> list[Finding]:
    in_use = [now.build, *now.libraries] if now.is_gpu_build and driver.state == "answering" else []
    if now.provider.plugin:
        in_use = [now.package_of(now.provider)]
    lock = snapshot.locks.get(snapshot.active.document.backend or "") or snapshot.locks.get("gpu")
    accepted = lock.noted("accept") if lock else []
    capabilities = [gpu.capability for gpu in driver.gpus if gpu.capability]
    findings = [
        _if_pinned_by_another(finding, package, snapshot)
        for package in filter(None, in_use)
        for finding in advisories.findings_for({package.name: package.version}, capabilities, accepted)
    ]
    if any(warning.code == "average_pool_defect" for warning in outcome.warnings) and accepted:
        return [each for each in findings if "AveragePool" not in each.message]
    return findings


def _if_pinned_by_another(finding: Finding, package: Distribution, snapshot: Snapshot) -> Finding:
    """To upgrade a library that PyTorch pins would break PyTorch, so its defect is no error that the user can mend."""
    if finding.severity == "info" or finding.code == "defect_unsupported":
        return finding
    for demand in snapshot.contents.neighbours.demands(package.name):
        if demand.accepts(package.version) and any(each.operator == "==" for each in demand.requirement.specifier):
            fix = f"{demand.by} requires this version. If the defect affects you, upgrade {demand.by.name}."
            return replace(finding, severity="warning", fix=fix)
    return finding


def _anonymous(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_anonymous(item) for item in value]
    return anonymous(value) if isinstance(value, str) else value
