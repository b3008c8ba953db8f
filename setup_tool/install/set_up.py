"""`imprint-setup` and `update`, for real or as a dry run."""

import os
from dataclasses import replace

from .._plumbing.files import is_another_users
from ..documents.runs import Build, DriverVersions, Result
from ..environment import hook, recovery
from ..environment.access import require_unchanged
from ..environment.advice import for_an_application, with_this_environment
from ..environment.launch import Activation
from ..environment.locate import Environment, is_in_a_cell
from ..environment.program import Program, Question
from ..errors import SetupError
from ..host.driver import Probe
from ..messages import Progress
from ..options import Options
from ..packages import GPU_RUNTIME
from ..smoke.causes import DRIVER_LIBRARIES
from ..state.interference import Interference, data_folder_warnings, find_copy_in_front, find_interference
from ..state.survey import Snapshot, layout_of, survey
from ..state.tuned import TUNE_AGAIN, as_settings, warnings_on_lapsed
from ..user_python.imprint_runtime.decision import decide
from . import summary
from .memo import Asked, Memo
from .prove.outcome import Outcome, Work
from .prove.supply import Supply
from .run import dry_run, run
from .summary import next_step


def set_up(
    options: Options, environment: Environment, probe: Probe, progress: Progress, memo: Memo | None = None
) -> Result:
    result, _ = set_up_for_command(options, environment, probe, progress, memo)
    return result


def set_up_for_command(
    options: Options, environment: Environment, probe: Probe, progress: Progress, memo: Memo | None
) -> tuple[Result, Activation]:
    """The reply, and what a command needs to run in the environment as it is afterwards."""
    if options.command and options.require_gpu and _has_no_gpu_to_try(options, environment, probe):
        options = replace(options, dry_run=True)  # the command is refused, so nothing is changed for it
    with _question(options, environment) as question:  # beside the survey, for a run that changes nothing
        if options.dry_run:
            outcome = dry_run(survey(options, environment, probe))
        else:
            outcome = run(options, environment, probe, progress)
        is_unchanged = options.dry_run or outcome.was_idle
        program = question.answer() if is_unchanged else _ask_after_the_change(outcome)
    snapshot = outcome.snapshot
    if options.dry_run:
        result = _result_of_dry_run(outcome, program)
    else:
        require_unchanged(snapshot.environment)
        result = _result_of_run(outcome, program, was_there=environment.exists)
    if not environment.exists and not options.dry_run:
        result = _with_warnings(result, summary.warnings_on_new_environment(snapshot))
    if options.host:
        result = result.model_copy(update={"warnings": list(map(for_an_application, result.warnings))})
    step = next_step(result, snapshot, is_new_environment=not environment.exists)
    result = result.model_copy(update={"next_step": step})
    if memo and outcome.was_idle:
        remember(memo, result.to_dict(), snapshot, program)
    return result, Activation.of(snapshot.environment, snapshot.settings.data_dir)


def _has_no_gpu_to_try(options: Options, environment: Environment, probe: Probe) -> bool:
    outcome = dry_run(survey(options, environment, probe))
    return not outcome.is_on_gpu and outcome.reason.code != "smoke_pending"


def driver_versions(snapshot: Snapshot) -> DriverVersions:
    driver = snapshot.machine.driver
    if driver is None:
        return DriverVersions()
    return DriverVersions(driver.version, driver.cuda, driver.is_mig)


def build_of(distribution: str) -> Build:
    return "gpu" if distribution == GPU_RUNTIME else "cpu"


def what_programs_get_instead(obstacle: Interference, snapshot: Snapshot) -> dict[str, object]:
    """The fields of a reply that an obstacle changes. The attempts stay, since they are about the runtime."""
    fields = {
        "runtime": obstacle.runtime,
        "onnxruntime": obstacle.version,
        "device": "cpu",
        "reason": with_this_environment(obstacle.reason, snapshot.environment),
    }
    if obstacle.is_another_copy:
        return {**fields, "pip_shows": None, "beside": []}
    return dict(fields)


def _question(options: Options, environment: Environment) -> Question:
    return Question(environment.python.executable, for_any_folder=options.host is not None)


def _ask_after_the_change(outcome: Outcome) -> Program | None:
    environment = outcome.snapshot.environment
    with _question(outcome.snapshot.options, environment) as question:
        if outcome.hook_files and not is_another_users(environment.root.stat()):
            hook.compile_files(environment).wait()
        return question.answer()


def _result_of_run(outcome: Outcome, program: Program | None, *, was_there: bool) -> Result:
    snapshot, result = outcome.snapshot, _result(outcome)
    if result.runtime == "gpu" or outcome.is_on_gpu:
        result = _with_warnings(result, data_folder_warnings(snapshot))
    result = _with_warnings(result, _on_lapsed_settings(snapshot))
    has_new_runtime = bool(outcome.work & (Work.PACKAGES | Work.SWITCH))
    running = summary.programs_to_restart(snapshot) if was_there and has_new_runtime else []
    if running:
        result = _with_warnings(result, [summary.warning_on_running(running)])
        result = result.model_copy(update={"restart_needed": True})
    return _with_obstacle(result, find_interference(snapshot, program, expects_gpu=outcome.is_on_gpu), snapshot)


def _with_warnings(result: Result, warnings: list[str]) -> Result:
    return result.model_copy(update={"warnings": result.warnings + warnings})


def _on_lapsed_settings(before: Snapshot) -> list[str]:
    models = before.settings.tuned.document.models
    if not (models and before.environment.exists):
        return []
    data_dir = before.settings.data_dir
    settings = as_settings(models, decide(layout_of(before.environment, data_dir)), data_dir)
    return [f"{warning} {TUNE_AGAIN}" for warning in warnings_on_lapsed(settings)]


def _with_obstacle(result: Result, obstacle: Interference | None, snapshot: Snapshot) -> Result:
    if obstacle is None:
        return result
    return result.model_copy(update=what_programs_get_instead(obstacle, snapshot) | {"gpu": None})


def _result(outcome: Outcome) -> Result:
    snapshot, settings, plan = outcome.snapshot, outcome.snapshot.settings, outcome.plan
    device, gpu = "cpu", None
    if outcome.chosen.proof:
        device, gpu = outcome.chosen.candidate.provider.device, outcome.chosen.proof.key.gpu
    changes = summary.changes_of(outcome)
    assert outcome.pointer.placement
    return Result(
        profile=settings.profile,
        runtime=build_of(plan.build),
        onnxruntime=plan.version,
        device=device,
        gpu=gpu,
        reason=with_this_environment(outcome.reason, snapshot.environment),
        backend=summary.backend_of(outcome),
        attempts=summary.attempts_of(outcome),
        beside=summary.beside_of(outcome),
        placement=outcome.pointer.placement,
        pip_shows=summary.pip_shows(outcome),
        changed=bool(changes),
        changes=changes,
        smoke_tested=any(attempt.tested_gpu for attempt in outcome.attempts),
        downloaded_bytes=sum(attempt.staged.downloaded for attempt in outcome.attempts),
        driver=driver_versions(snapshot),
        warnings=summary.warnings_of(outcome) + summary.warnings_on_project(snapshot, plan.build, plan.version),
        without=settings.without,
        fallback=settings.fallback,
        environment=str(snapshot.environment.root),
        locks=settings.locks_name,
        origins=settings.origins,
    )


def _result_of_dry_run(outcome: Outcome, program: Program | None) -> Result:
    snapshot, chosen, result = outcome.snapshot, outcome.chosen, _result(outcome)
    warnings = list(result.warnings)
    if chosen.candidate.is_installed and chosen.candidate.test == "gpu":
        warnings.append(f"{chosen.plan.build} {chosen.plan.version} would be tested first, and kept if it works.")
    if snapshot.has_unfinished_swap:
        warnings.append("Another run's change is unfinished. If that run is dead, a real run undoes it first.")
    differences = {
        "device": result.device if chosen.proof else None,
        "changed": False,
        "dry_run": True,
        "warnings": warnings,
        "would_download_bytes": _download_size(outcome),
    }
    if chosen.proof and not outcome.work & ~Work.TEST:  # the environment stays as it is, so its answer counts
        obstacle = find_interference(snapshot, program, expects_gpu=True)
    else:
        obstacle = find_copy_in_front(snapshot, program)
    return _with_obstacle(result.model_copy(update=differences), obstacle, snapshot)


def _download_size(outcome: Outcome) -> int | None:
    """None if the sources don't tell at once: a dry run needs no network."""
    try:
        return Supply(outcome.snapshot).size_to_download(outcome.to_unpack, outcome.plan.lock)
    except SetupError:
        return None


def remember(memo: Memo, reply: object, snapshot: Snapshot, program: Program | None) -> None:
    if program and _is_repeatable(snapshot):
        asked = Asked(snapshot.machine.python.executable, program, always=snapshot.options.require_gpu)
        memo.context["activation"] = Activation.of(snapshot.environment, snapshot.settings.data_dir)
        memo.keep(reply, snapshot.reads, snapshot.machine.driver, asked)


def _is_repeatable(snapshot: Snapshot) -> bool:
    state = snapshot.verdicts.file.document
    if state.timeouts:  # the pause after them ends by itself
        return False
    if state.fails_with or _blames_a_library(snapshot) or snapshot.machine.graphics:  # only a child can tell of these
        return False
    if _depends_on_the_active_python(snapshot) or recovery.leftovers(snapshot.environment.home):
        return False
    return snapshot.environment.exists and not snapshot.options.repair


def _blames_a_library(snapshot: Snapshot) -> bool:
    blamed, driver = snapshot.verdicts.blamed, snapshot.machine.driver
    if snapshot.settings.profile != "gpu" and (driver is None or driver.state == "absent"):
        blamed = blamed.difference(DRIVER_LIBRARIES)  # they matter only once a driver answers
    return bool(blamed)


def _depends_on_the_active_python(snapshot: Snapshot) -> bool:
    named = snapshot.options.python
    if named and os.path.abspath(named) != snapshot.machine.python.executable:  # by name, or through a shim
        return True
    if snapshot.options.looks_upwards and not (named or snapshot.options.venv) and is_in_a_cell():
        return True  # another kernel has the same variables
    if snapshot.environment.is_a_scripts and snapshot.options.command[0] in ("python", "python3"):
        return True  # the memo does not know which script follows
    return snapshot.environment.is_a_guess
