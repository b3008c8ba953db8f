"""`status`: what programs get, whether its test still holds, and what a run would do."""

from collections.abc import Sequence
from dataclasses import replace

from ..documents.runs import Device, ModelSetting, Status
from ..documents.stored import Key, Verdict
from ..environment.advice import NEW_ENVIRONMENT, for_this_environment, with_this_environment
from ..environment.inventory import Distribution
from ..environment.locate import locate_to_look
from ..environment.program import Program, Question
from ..host.driver import Probe
from ..install import summary
from ..install.choose.candidate import Candidate
from ..install.choose.plan import fingerprint
from ..install.choose.refusals import refusal_of_a_run
from ..install.choose.runtimes import choose
from ..install.memo import Memo
from ..install.prove.attempts import predict
from ..install.prove.outcome import Outcome, Work
from ..install.set_up import build_of, driver_versions, remember, what_programs_get_instead
from ..messages import Event, Progress
from ..options import Options
from ..packages import CPU_RUNTIME, GPU_RUNTIME, NEEDED_FOR
from ..state.current_runtime import Current, current
from ..state.interference import Interference, data_folder_warnings, find_interference
from ..state.survey import Snapshot, survey
from ..user_python.imprint_runtime.names import CPU
from ..user_python.imprint_runtime.tuned.lookup import why_switched_off

_PURPOSES = {  # of an update; the first that applies is named
    Work.PACKAGES: "install what suits this machine",
    Work.TEST: "test the runtime",
    Work.SWITCH: "change the runtime that programs get",
    Work.HOOK: "renew the start-up hook",
}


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


def _status(snapshot: Snapshot) -> Status:
    settings, now = snapshot.settings, current(snapshot)
    candidates = choose(snapshot)
    outcome = predict(snapshot, candidates, by_verdicts=True)
    working = _working(candidates, outcome)
    device = _device(snapshot, now, working, outcome)
    is_up_to_date = device is not None and not outcome.work & ~Work.UPKEEP
    next_step = _how_to_set_up(snapshot, outcome.work)

    build = _one_build(snapshot, now)
    warnings = _warnings(snapshot, now) + summary.warnings_on_plugins(outcome)
    if working and working.verdict:
        warnings += working.verdict.warnings
    warnings += summary.warnings_on_project(snapshot, build.name if build else "", build.version if build else None)
    refusal = refusal_of_a_run(snapshot)
    if refusal and not is_up_to_date:
        warnings.append(refusal.message)
        next_step = for_this_environment(refusal.fix, snapshot.environment)
    verdict, key, applies = _verdict(snapshot, candidates, outcome)
    placement = snapshot.active.document.placement or outcome.pointer.placement
    assert placement
    return Status(
        profile=settings.profile,
        runtime=build_of(build.name) if build else None,
        onnxruntime=build.version if build else None,
        device=device,
        reason=with_this_environment(outcome.reason, snapshot.environment),
        backend=summary.backend_of(outcome),
        attempts=summary.attempts_of(outcome),
        beside=summary.beside_of(outcome),
        placement=placement,
        pip_shows=_pip_shows(snapshot, now),
        up_to_date=is_up_to_date,
        next_step=None if is_up_to_date else next_step,
        verdict=verdict.result if verdict else None,
        verdict_reason=verdict.reason if verdict else None,
        verdict_time=verdict.time if verdict else None,
        applies=applies,
        key_changes=verdict.key.differences(key) if verdict and key else [],
        recorded_key=verdict.key if verdict else None,
        current_key=key,
        models=list(snapshot.models),
        driver=driver_versions(snapshot),
        warnings=warnings,
        without=settings.without,
        fallback=settings.fallback,
        environment=str(snapshot.environment.root),
        locks=settings.locks_name,
        origins=settings.origins,
        packages=_packages(snapshot, now),
        state_file=str(snapshot.verdicts.file.path),
    )


def _how_to_set_up(snapshot: Snapshot, work: Work) -> str:
    environment = snapshot.environment
    if environment.is_the_systems_by_default and not snapshot.contents.inventory.builds:
        return NEW_ENVIRONMENT
    purpose = next((words for kind, words in _PURPOSES.items() if kind in work), "bring it up to date")
    return for_this_environment(f"Run `imprint-setup update` to {purpose}.", environment)


def _as_programs_get_it(status: Status, snapshot: Snapshot, program: Program | None) -> Status:
    differences: dict[str, object] = {}
    if status.verdict and snapshot.active.document.backend != "cpu":
        differences["warnings"] = status.warnings + data_folder_warnings(snapshot)
    obstacle = find_interference(snapshot, program, expects_gpu=status.device not in (None, "cpu"))
    if obstacle:
        differences |= what_programs_get_instead(obstacle, snapshot)
        if obstacle.is_another_copy:
            differences["packages"] = _packages_despite(obstacle, snapshot)
        if status.device is None and snapshot.is_hook_missing:
            differences["device"] = None
    differences["models"] = [_as_programs_get(setting, obstacle) for setting in status.models]
    return status.model_copy(update=differences)


def _as_programs_get(setting: ModelSetting, obstacle: Interference | None) -> ModelSetting:
    if not (setting.applies and setting.source == "tune"):
        return setting
    if obstacle and obstacle.is_another_copy:
        why_not: str | None = "programs import another copy of onnxruntime"
    elif obstacle and obstacle.reason.code == "no_autoload":
        why_not = "the start-up hook does not run"
    else:
        why_not = why_switched_off(setting.provider)
    return replace(setting, applies=why_not is None, lapsed=why_not)


def _packages(snapshot: Snapshot, now: Current) -> dict[str, str]:
    """What programs can import. Of the builds of ONNX Runtime, only the one whose files they get."""
    versions = _beside_the_runtime(snapshot)
    for package in (*now.overlay_packages, *now.plugins_beside.values(), *now.libraries, now.build):
        if package:
            versions[package.name] = package.version
    return dict(sorted(versions.items()))


def _packages_despite(obstacle: Interference, snapshot: Snapshot) -> dict[str, str]:
    """The same, where programs import another copy than the one that was set up."""
    versions = _beside_the_runtime(snapshot)
    if obstacle.version:
        versions[GPU_RUNTIME if obstacle.runtime == "gpu" else CPU_RUNTIME] = obstacle.version
    return dict(sorted(versions.items()))


def _beside_the_runtime(snapshot: Snapshot) -> dict[str, str]:
    inventory = snapshot.contents.inventory
    builds = {CPU_RUNTIME, GPU_RUNTIME, *(build.name for build in inventory.builds)}
    versions: dict[str, str] = {}
    for package in inventory.all:
        if package.version and package.name not in builds:
            versions.setdefault(package.name, package.version)
    return versions


def _working(candidates: Sequence[Candidate], outcome: Outcome) -> Candidate | None:
    """The candidate that programs get now, if that is whole and has passed on this GPU."""
    skipped = [attempt.candidate for attempt in outcome.attempts if attempt.skipped]
    for candidate in candidates:
        if candidate.skipped or candidate in skipped or candidate.plan.differs or candidate.plan.repairs:
            continue
        if candidate.is_gpu_runtime and candidate.verdict and candidate.verdict.result == "ok":
            return candidate
    return None


def _device(snapshot: Snapshot, now: Current, working: Candidate | None, outcome: Outcome) -> Device | None:
    """Where what programs get now is known to run."""
    if _damaged(snapshot, now) or snapshot.has_unfinished_swap or _one_build(snapshot, now) is None:
        return None
    if now.overlay and snapshot.is_hook_missing:
        return None
    if working:
        return working.provider.device
    if snapshot.settings.profile == "cpu" and snapshot.decision.provider != CPU:  # until a run carries that profile out
        return now.provider.device
    if now.overlay or _has_run_on_the_cpu(snapshot, outcome):
        return "cpu"
    return None


def _has_run_on_the_cpu(snapshot: Snapshot, outcome: Outcome) -> bool:
    """Whether the runtime in site-packages has passed its test on the CPU."""
    installed = fingerprint(snapshot.contents.inventory.versions(), snapshot.machine.python.version)
    in_site = outcome.chosen.parts[0].candidate
    return snapshot.settings.remembered.document.ran_on_cpu == installed or in_site.test is None


def _verdict(
    snapshot: Snapshot, candidates: Sequence[Candidate], outcome: Outcome
) -> tuple[Verdict | None, Key | None, bool]:
    """The verdict to show, the key that it would need to have, and whether it applies."""
    candidate = next((each for each in candidates if each.role == "main"), None)
    if outcome.chosen.verdict:
        candidate = outcome.chosen.candidate
    if candidate and candidate.verdict:
        return candidate.verdict, candidate.verdict.key, True
    verdict = snapshot.verdicts.in_force
    if verdict and candidate and candidate.key.runtime:
        return verdict, candidate.key, False
    return verdict, None, False


def _one_build(snapshot: Snapshot, now: Current) -> Distribution | None:
    """None if programs get no build, or the files of several that have overwritten each other."""
    contents = snapshot.contents
    if contents.active_overlay or len(contents.inventory.builds) < 2 or now.build is contents.gpu_build:
        return now.build
    return None


def _pip_shows(snapshot: Snapshot, now: Current) -> str | None:
    builds = snapshot.contents.inventory.builds
    if snapshot.contents.active_overlay and builds and str(builds[0]) != str(now.build):
        return str(builds[0])
    return None


def _damaged(snapshot: Snapshot, now: Current) -> dict[str, str]:
    """The faults of what programs use, by package."""
    contents = snapshot.contents
    faults = {}
    for package in (now.build, *now.libraries, *now.overlay_packages, *_our_other_damaged_packages(snapshot)):
        if package and package in contents.damaged:
            faults[package.name] = contents.damaged[package]
    for name in now.missing_libraries:
        faults[f"NVIDIA's {name}"] = "it is no longer installed"
    if snapshot.is_overlay_missing:
        faults["The overlay"] = "it is missing, or was made for another environment"
    return faults


def _our_other_damaged_packages(snapshot: Snapshot) -> list[Distribution]:
    """Our damaged packages that every program uses, such as numpy.

    Not NVIDIA's, or a build that an overlay covers: programs may not use those.
    """
    contents = snapshot.contents
    maybe_unused = list(contents.inventory.nvidia)
    if contents.active_overlay:
        maybe_unused += contents.inventory.builds
    return [each for each in contents.damaged if each.ours and not each.in_overlay and each not in maybe_unused]


def _warnings(snapshot: Snapshot, now: Current) -> list[str]:
    warnings = []
    for file in (snapshot.verdicts.file, snapshot.settings.saved, snapshot.settings.tuned):
        if file.unreadable:
            warnings.append(f"{file.path} is unreadable ({file.unreadable}). Correct it.")
    tuned = snapshot.settings.tuned
    if tuned.flaw:
        warnings.append(f"{tuned.path} has {tuned.flaw}. Correct it, or run `imprint-setup tune --forget`.")
    if snapshot.has_unfinished_swap:
        warnings.append("A change to this environment is under way, or was cut short. The next run undoes it.")

    builds = snapshot.contents.inventory.builds
    if len(builds) > 1:
        overwritten = f"{' and '.join(map(str, builds))} have overwritten each other."
        if now.overlay and not snapshot.contents.active_overlay:
            overwritten += " Programs get the GPU build's spare copy."
        warnings.append(overwritten)
    else:
        for name, fault in _damaged(snapshot, now).items():
            warnings.append(f"{name} is damaged: {fault}.")
    for package in now.plugins_beside.values():
        if package in snapshot.contents.damaged:
            warnings.append(f"{package.name} is damaged: {snapshot.contents.damaged[package]}.")

    if snapshot.active.content and snapshot.settings.autoload and snapshot.is_hook_missing:
        warnings.append("The start-up hook is missing, so programs do not get the GPU.")
    if now.is_gpu_build:
        for name in snapshot.settings.without:
            warnings.append(f"Without {name}, {NEEDED_FOR[name]} won't run on the GPU.")
    return warnings
