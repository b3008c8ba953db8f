"""`imprint-setup` and `update`, for real or as a dry run."""

from dataclasses import replace

from ..diagnose.advice import with_this_environment
from ..documents.runs import Build, Device, DriverVersions, Result
from ..engine.inputs import remember
from ..engine.memo import Memo
from ..engine.run import Run, foresee, run
from ..engine.supply import Supply
from ..engine.survey import Snapshot, survey
from ..engine.work import changes_of, pip_shows, warnings_of
from ..environment.locate import Environment
from ..errors import SetupError
from ..host.driver import Probe
from ..messages import Progress
from ..options import Options
from ..packages import GPU_RUNTIME

_WOULD = {"Repaired": "Would repair", "Kept": "Would keep", "Replaced": "Would replace", "Removed": "Would remove"}


def set_up(
    options: Options, environment: Environment, probe: Probe, progress: Progress, memo: Memo | None = None
) -> Result:
    if options.dry_run:
        return _dry_run(foresee(survey(options, environment, probe)))
    done = run(options, environment, probe, progress)
    result = _result(done)
    if memo and done.was_idle:
        remember(memo, result.to_dict(), done.snapshot)
    return result


def driver_versions(snapshot: Snapshot) -> DriverVersions:
    driver = snapshot.machine.driver
    return DriverVersions(driver.version, driver.cuda) if driver else DriverVersions()


def build_of(distribution: str) -> Build:
    return "gpu" if distribution == GPU_RUNTIME else "cpu"


def _result(done: Run) -> Result:
    snapshot, ending, work = done.snapshot, done.ending, done.work
    settings, proof, changes = snapshot.settings, ending.proof, changes_of(snapshot, work)
    device: Device = ending.chosen.candidate.device if proof else "cpu"
    return Result(
        profile=settings.profile,
        runtime=build_of(work.plan.build),
        onnxruntime=work.plan.version,
        device=device,
        gpu=proof.key.gpu if proof else None,
        reason=with_this_environment(ending.reason, snapshot.environment),
        backend=ending.attempts[-1].backend,
        attempts=list(ending.attempts),
        placement=work.pointer.placement or done.choice.placement,
        pip_shows=pip_shows(ending),
        changed=bool(changes),
        changes=changes,
        smoke_tested=done.tested_gpu,
        downloaded_bytes=done.downloaded,
        driver=driver_versions(snapshot),
        warnings=[*done.warnings, *warnings_of(snapshot, ending, work)],
        without=settings.without,
        fallback=settings.fallback,
        environment=str(snapshot.environment.root),
        locks=settings.locks_name,
    )


def _dry_run(foreseen: Run) -> Result:
    result, chosen = _result(foreseen), foreseen.ending.chosen
    warnings = [_in_the_conditional(warning) for warning in result.warnings]
    if chosen.candidate.is_installed and chosen.step.test == "gpu":
        warnings.append(f"{foreseen.work.plan.build} {result.onnxruntime} would be tested first, and kept if it works.")
    if foreseen.snapshot.has_unfinished_swap:
        warnings.append("Another run's change is unfinished. If that run is dead, a real run undoes it first.")
    differences = {
        "device": result.device if foreseen.ending.proof else None,
        "changed": False,
        "dry_run": True,
        "warnings": warnings,
        "would_download_bytes": _download_size(foreseen),
    }
    return result.model_copy(update=differences)


def _in_the_conditional(warning: str) -> str:
    for done, would in _WOULD.items():
        if warning.startswith(done):
            return would + warning.removeprefix(done)
    return warning


def _download_size(foreseen: Run) -> int | None:
    """None if the sources don't tell at once: a dry run needs no network."""
    supply, work = Supply(foreseen.snapshot), foreseen.work
    pins = [
        pin
        for pin in (*work.install, *work.plan.new_overlay)
        if not (supply.in_cache(pin) or supply.installed_copy(pin))
    ]
    if not pins:
        return 0
    sources = replace(supply.sources(work.plan), retries=0, timeout=5)
    try:
        with supply.fetcher(sources) as fetcher:
            sizes = [each.to_download for each in fetcher.find(pins)]
    except SetupError:
        return None
    return None if None in sizes else sum(filter(None, sizes))
