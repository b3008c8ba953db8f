"""`status`: what programs get, whether its test still holds, and what a run would do."""

from ..diagnose.advice import for_this_environment, with_this_environment
from ..documents.runs import Device, Status
from ..documents.stored import Key, Verdict
from ..engine.choose import Choice, Step, choose
from ..engine.current import Current, current
from ..engine.execute import Ending, predict
from ..engine.memo import Memo
from ..engine.obstacles import data_folder_warnings, find_obstacle
from ..engine.repeatable import remember
from ..engine.survey import Snapshot, survey
from ..engine.work import Work, work_for
from ..environment.locate import locate_to_look
from ..environment.plan import fingerprint
from ..environment.program import Program, Question
from ..host.driver import Probe
from ..messages import Event, Progress
from ..options import Options
from ..packages import NEEDED_FOR
from ..target.imprint_runtime.names import CPU
from .setup import build_of, driver_versions


def read_status(options: Options, progress: Progress, memo: Memo | None = None) -> Status:
    environment = locate_to_look(options)
    progress(Event("detail", f"Reading {environment.root}"))
    with Probe() as probe, Question(environment.python.executable) as question:
        snapshot = survey(options, environment, probe)
        program = question.answer()
    status = _status(snapshot)
    if environment.exists:
        status = _as_programs_get_it(status, snapshot, program)
    if memo:
        remember(memo, status.to_dict(), snapshot, program)
    return status


def _as_programs_get_it(status: Status, snapshot: Snapshot, program: Program | None) -> Status:
    differences: dict[str, object] = {}
    if status.verdict and snapshot.active.document.backend != "cpu":
        differences["warnings"] = status.warnings + data_folder_warnings(snapshot)
    obstacle = find_obstacle(snapshot, program, expects_gpu=status.device not in (None, "cpu"))
    if obstacle:
        differences |= {
            "runtime": obstacle.runtime,
            "onnxruntime": obstacle.version,
            "device": None if status.device is None and snapshot.is_hook_missing else "cpu",
            "pip_shows": None if obstacle.is_another_copy else status.pip_shows,
            "reason": with_this_environment(obstacle.reason, snapshot.environment),
        }
    return status.model_copy(update=differences)


def _status(snapshot: Snapshot) -> Status:
    settings, choice, now = snapshot.settings, choose(snapshot), current(snapshot)
    ending = predict(choice, by_verdicts=True, keeps_gpu_build=settings.profile == "gpu")
    work, working = work_for(snapshot, choice, ending), _working(choice)
    device = _device(snapshot, now, working, ending)
    verdict, key, applies = _verdict(snapshot, choice, ending)
    owes_a_test = ending.reason.code == "smoke_pending" or any(p.step.test == "cpu" for p in ending.chosen.parts)
    up_to_date = bool(device) and not (owes_a_test or _has_something_to_do(snapshot, work))
    listed = snapshot.contents.inventory.builds[:1] if snapshot.contents.active_overlay else []
    return Status(
        profile=settings.profile,
        runtime=build_of(now.build.name) if now.build and _has_one_build(snapshot, now) else None,
        onnxruntime=now.build.version if now.build and _has_one_build(snapshot, now) else None,
        device=device,
        reason=with_this_environment(ending.reason, snapshot.environment),
        backend=ending.attempts[-1].backend,
        attempts=list(ending.attempts),
        placement=snapshot.active.document.placement or work.pointer.placement or choice.placement,
        pip_shows=next((str(each) for each in listed if str(each) != str(now.build)), None),
        up_to_date=up_to_date,
        next_step=None if up_to_date else for_this_environment("Run `imprint-setup update`.", snapshot.environment),
        verdict=verdict.result if verdict else None,
        verdict_reason=verdict.reason if verdict else None,
        verdict_time=verdict.time if verdict else None,
        applies=applies,
        key_changes=verdict.key.differences(key) if verdict and key and not applies else [],
        recorded_key=verdict.key if verdict else None,
        current_key=key,
        models=list(snapshot.models),
        driver=driver_versions(snapshot),
        warnings=_warnings(snapshot, now) + (working.verdict.warnings if working and working.verdict else []),
        without=settings.without,
        fallback=settings.fallback,
        environment=str(snapshot.environment.root),
        locks=settings.locks_name,
        state_file=str(snapshot.verdicts.file.path),
    )


def _working(choice: Choice) -> Step | None:
    """The step for what programs get now, if that is whole and has passed on this GPU."""
    for step in choice.on_gpu:
        plan = step.candidate.plan if step.candidate else None
        is_in_use = plan and not (plan.differs or plan.repairs or step.skipped)
        if is_in_use and step.verdict and step.verdict.result == "ok":
            return step
    return None


def _device(snapshot: Snapshot, now: Current, working: Step | None, ending: Ending) -> Device | None:
    if _damaged(snapshot, now) or snapshot.has_unfinished_swap or not _has_one_build(snapshot, now):
        return None
    if now.overlay and snapshot.is_hook_missing:
        return None
    if working and working.candidate:
        return working.candidate.device
    if snapshot.settings.profile == "cpu" and snapshot.decision.provider != CPU:  # until a run carries that profile out
        return now.provider.device
    installed = fingerprint(snapshot.contents.inventory.versions(), snapshot.machine.python.version)
    has_run = snapshot.settings.remembered.document.ran_on_cpu == installed or not ending.chosen.parts[0].step.test
    return "cpu" if now.overlay or has_run else None


def _verdict(snapshot: Snapshot, choice: Choice, ending: Ending) -> tuple[Verdict | None, Key | None, bool]:
    """The verdict to show, the key that it would need to have, and whether it applies."""
    step = ending.chosen.step if ending.chosen.verdict else choice.main
    if step and step.verdict:
        return step.verdict, step.verdict.key, True
    verdict = snapshot.verdicts.in_force
    return verdict, step.candidate.key if verdict and step and step.candidate else None, False


def _has_one_build(snapshot: Snapshot, now: Current) -> bool:
    contents = snapshot.contents
    if now.build is None:
        return False
    return bool(contents.active_overlay) or len(contents.inventory.builds) < 2 or now.build is contents.gpu_build


def _has_something_to_do(snapshot: Snapshot, work: Work) -> bool:
    switches = work.pointer.overlay != snapshot.active.document.overlay
    return bool(work.install or work.remove or work.plan.new_overlay or work.hook_files or switches)


def _damaged(snapshot: Snapshot, now: Current) -> dict[str, str]:
    """Of what programs use."""
    contents = snapshot.contents
    unused = [*contents.inventory.nvidia, *(contents.inventory.builds if contents.active_overlay else ())]
    around = [each for each in contents.damaged if each.ours and not each.in_overlay and each not in unused]
    used = [*filter(None, [now.build]), *now.libraries, *(now.overlay.packages if now.overlay else ()), *around]
    faults = {package.name: contents.damaged[package] for package in used if package in contents.damaged}
    faults |= {f"NVIDIA's {name}": "it is no longer installed" for name in now.missing_libraries}
    if snapshot.is_overlay_missing:
        faults["The overlay"] = "it is missing, or was made for another environment"
    return faults


def _warnings(snapshot: Snapshot, now: Current) -> list[str]:
    builds = snapshot.contents.inventory.builds
    files = (snapshot.verdicts.file, snapshot.settings.saved)
    warnings = [f"{file.path} is unreadable ({file.unreadable}). Correct it." for file in files if file.unreadable]
    if snapshot.has_unfinished_swap:
        warnings.append("A change to this environment is under way, or was cut short. The next run undoes it.")
    if len(builds) > 1:
        spare = (
            " Programs get the GPU build's spare copy." if now.overlay and not snapshot.contents.active_overlay else ""
        )
        warnings.append(f"{' and '.join(map(str, builds))} have overwritten each other.{spare}")
    else:
        warnings += [f"{name} is damaged: {fault}." for name, fault in _damaged(snapshot, now).items()]
    if snapshot.active.content and snapshot.settings.autoload and snapshot.is_hook_missing:
        warnings.append("The start-up hook is missing, so programs do not get the GPU.")
    if now.is_gpu_build:
        warnings += [f"Without {name}, {NEEDED_FOR[name]} won't run on the GPU." for name in snapshot.settings.without]
    return warnings
