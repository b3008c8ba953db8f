"""`imprint-setup` and `update`, for real or as a dry run."""

from .._plumbing.files import is_another_users
from ..diagnose.advice import with_this_environment
from ..documents.runs import Build, Device, DriverVersions, Result
from ..engine.memo import Memo
from ..engine.obstacles import Obstacle, data_folder_warnings, find_copy_in_front, find_obstacle
from ..engine.repeatable import remember
from ..engine.run import Run, foresee, run
from ..engine.supply import Supply
from ..engine.survey import Snapshot, survey
from ..engine.work import changes_of, pip_shows, warnings_of
from ..environment import hook
from ..environment.access import require_unchanged
from ..environment.locate import Environment
from ..environment.program import Program, Question
from ..errors import SetupError
from ..host.driver import Probe
from ..messages import Progress
from ..options import Options
from ..packages import GPU_RUNTIME


def set_up(
    options: Options, environment: Environment, probe: Probe, progress: Progress, memo: Memo | None = None
) -> Result:
    with Question(environment.python.executable) as question:  # beside the survey, for a run that changes nothing
        if options.dry_run:
            foreseen = foresee(survey(options, environment, probe))
            return _dry_run(foreseen, question.answer())
        done = run(options, environment, probe, progress)
        program = question.answer() if done.was_idle else _ask_after_the_change(done)
    require_unchanged(done.snapshot.environment)
    result = _as_programs_get_it(_result(done), done.snapshot, program)
    if memo and done.was_idle:
        remember(memo, result.to_dict(), done.snapshot, program)
    return result


def driver_versions(snapshot: Snapshot) -> DriverVersions:
    driver = snapshot.machine.driver
    return DriverVersions(driver.version, driver.cuda) if driver else DriverVersions()


def build_of(distribution: str) -> Build:
    return "gpu" if distribution == GPU_RUNTIME else "cpu"


def _ask_after_the_change(done: Run) -> Program | None:
    environment = done.snapshot.environment
    with Question(environment.python.executable) as question:
        if done.work.hook_files and not is_another_users(environment.root.stat()):
            hook.compile_files(environment).wait()
        return question.answer()


def _as_programs_get_it(result: Result, snapshot: Snapshot, program: Program | None) -> Result:
    if result.runtime == "gpu" or result.backend != "cpu":
        result = result.model_copy(update={"warnings": result.warnings + data_folder_warnings(snapshot)})
    return _with_obstacle(result, find_obstacle(snapshot, program, expects_gpu=result.backend != "cpu"), snapshot)


def _with_obstacle(result: Result, obstacle: Obstacle | None, snapshot: Snapshot) -> Result:
    """Says what programs get instead. The attempts stay, since they are about the runtime."""
    if obstacle is None:
        return result
    instead = {
        "runtime": obstacle.runtime,
        "onnxruntime": obstacle.version,
        "device": "cpu",
        "gpu": None,
        "pip_shows": None if obstacle.is_another_copy else result.pip_shows,
        "reason": with_this_environment(obstacle.reason, snapshot.environment),
    }
    return result.model_copy(update=instead)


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


def _dry_run(foreseen: Run, program: Program | None) -> Result:
    result, chosen = _result(foreseen), foreseen.ending.chosen
    warnings = list(result.warnings)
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
    result, snapshot = result.model_copy(update=differences), foreseen.snapshot
    if foreseen.work.changes_files or foreseen.work.moves_pointer or not foreseen.ending.proof:
        return _with_obstacle(result, find_copy_in_front(snapshot, program), snapshot)
    return _with_obstacle(result, find_obstacle(snapshot, program, expects_gpu=True), snapshot)


def _download_size(foreseen: Run) -> int | None:
    """None if the sources don't tell at once: a dry run needs no network."""
    try:
        return Supply(foreseen.snapshot).size_to_download(foreseen.work)
    except SetupError:
        return None
