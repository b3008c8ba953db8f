"""`status`: what programs get, whether its test still holds, and what a run would do."""

from collections.abc import Sequence

from .._plumbing import reads
from .._plumbing.words import sentences
from ..documents.runs import Device, ModelSetting, Status
from ..documents.stored import Key, Verdict
from ..environment.advice import NEW_ENVIRONMENT, for_this_environment
from ..environment.inventory import Distribution
from ..environment.locate import locate_to_look
from ..environment.program import Program, ask_program
from ..install import summary
from ..install.choose.candidate import Candidate
from ..install.choose.plan import fingerprint
from ..install.choose.refusals import refusal_of_a_run
from ..install.choose.runtimes import choose
from ..install.memo import Memo
from ..install.prove.attempts import predict
from ..install.prove.outcome import Outcome, Work
from ..install.set_up import remember
from ..messages import Event, Progress, Reason
from ..options import Options
from ..packages import NEEDED_FOR, RUNTIMES, versions_of
from ..state.current_runtime import Current, Interference, current, find_interference, why_not_tuned
from ..state.survey import Snapshot, survey
from ..state.tuned_here import sessions_in
from ..user_python.imprint_runtime.names import CPU
from ..user_python.imprint_runtime.tuned.store import why_switched_off


def read_status(options: Options, progress: Progress, memo: Memo | None = None) -> Status:
    environment = locate_to_look(options)
    progress(Event("detail", f"Reading {environment.root}"))
    snapshot, program = survey(options, environment), ask_program(environment.python.executable)
    if snapshot.settings.shared.fault and not options.host:
        raise snapshot.settings.shared.fault
    status = _status(snapshot, program)
    if memo and not options.require_tuned:  # which goes by the cores too
        remember(memo, status.to_dict(), snapshot, program)
    return status


def _status(snapshot: Snapshot, program: Program | None) -> Status:
    environment, now, candidates = snapshot.environment, current(snapshot), choose(snapshot)
    outcome = predict(snapshot, candidates, by_verdicts=True)
    working, build = _working(candidates, outcome), _one_build(snapshot, now)
    device = _device(snapshot, now, working, outcome) if build else None
    with reads.recording(snapshot.reads):
        has_the_projects_settings = snapshot.tuned_here.wanted() == list(snapshot.settings.shared.taken)
        sessions = sessions_in(snapshot.settings.data_dir)
    is_up_to_date = device is not None and not outcome.work & ~Work.UPKEEP and has_the_projects_settings
    verdict, key, applies = _verdict(snapshot, candidates, outcome)
    name, version = (build.name, build.version) if build else (None, None)

    warnings = _warnings(snapshot, now) + summary.warnings_on_plugins(outcome)
    if working and working.verdict:
        warnings += working.verdict.warnings
    warnings += summary.warnings_on_project(snapshot, name, version)

    refusal = refusal_of_a_run(snapshot)
    if is_up_to_date:
        next_step = None
    elif refusal:
        warnings.append(refusal.message)
        next_step = for_this_environment(refusal.fix, environment)
    elif environment.is_the_systems_by_default and not snapshot.contents.inventory.builds:
        next_step = NEW_ENVIRONMENT
    else:
        next_step = for_this_environment(
            "Run `imprint-setup update` for the packages and tests that are due.", environment
        )

    interference = None
    if environment.exists:
        interference = find_interference(snapshot, program, expects_gpu=device not in (None, "cpu"))
        if verdict and snapshot.active.document.backend != "cpu":
            warnings += summary.warnings_on_data_folder(snapshot)
    if interference and (device or not snapshot.is_hook_missing):
        device = "cpu"

    not_tuned = why_not_tuned(snapshot, interference)
    if not_tuned and next_step and outcome.work & Work.TEST:  # only that will show which kind of machine this is
        not_tuned = Reason(not_tuned.code, "The runtime has yet to be tested on this machine.", next_step)

    listed, pip_shows = snapshot.contents.inventory.builds, None
    if snapshot.contents.active_overlay and listed and str(listed[0]) != str(now.build):
        pip_shows = str(listed[0])
    situation = summary.situation(outcome, interference, name, version, pip_shows)
    situation["placement"] = snapshot.active.document.placement or outcome.pointer.placement
    return Status(
        **situation,
        device=device,
        warnings=warnings,
        up_to_date=is_up_to_date,
        next_step=next_step,
        verdict=verdict.result if verdict else None,
        verdict_reason=verdict.reason if verdict else None,
        verdict_time=verdict.time if verdict else None,
        applies=applies,
        key_changes=verdict.key.differences(key) if verdict and key else [],
        recorded_key=verdict.key if verdict else None,
        current_key=key,
        models=[_as_programs_get(setting, interference) for setting in snapshot.models],
        not_tuned=not_tuned,
        sessions=sessions,
        packages=_packages(snapshot, now, interference),
        state_file=str(snapshot.verdicts.file.path),
    )


def _as_programs_get(setting: ModelSetting, interference: Interference | None) -> ModelSetting:
    if not (setting.applies and setting.source == "tune"):
        return setting
    why_not = (interference.why_not_tuned if interference else None) or why_switched_off(setting.provider)
    return setting.model_copy(update={"applies": why_not is None, "lapsed": why_not})


def _packages(snapshot: Snapshot, now: Current, interference: Interference | None) -> dict[str, str]:
    """What programs can import. Of the builds of ONNX Runtime, only the one whose files they get."""
    inventory = snapshot.contents.inventory
    builds = {*RUNTIMES, *versions_of(inventory.builds)}
    versions: dict[str, str] = {}
    for package in inventory.all:
        if package.version and package.name not in builds:
            versions.setdefault(package.name, package.version)
    if not (interference and interference.is_another_copy):
        packages = (*now.overlay_packages, *now.plugins_beside.values(), *now.libraries, now.build)
        versions |= versions_of(filter(None, packages))
    elif interference.version:
        versions[interference.build] = interference.version
    return dict(sorted(versions.items()))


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
    if _damaged(snapshot, now) or snapshot.has_unfinished_swap or (now.overlay and snapshot.is_hook_missing):
        return None
    if working:
        return working.provider.device
    if snapshot.settings.profile == "cpu" and snapshot.decision.provider != CPU:  # until a run carries that profile out
        return now.provider.device
    installed = fingerprint(snapshot.contents.inventory.versions(), snapshot.python.version)
    has_run_on_the_cpu = snapshot.settings.remembered.document.ran_on_cpu == installed
    if now.overlay or has_run_on_the_cpu or outcome.chosen.parts[0].candidate.test is None:
        return "cpu"
    return None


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


def _damaged(snapshot: Snapshot, now: Current) -> dict[str, str]:
    """The faults of what programs use, by package."""
    contents, faults = snapshot.contents, {}
    in_use = [now.build, *now.libraries, *now.overlay_packages]
    for package, fault in contents.damaged.items():
        # Our other packages count too, such as numpy. But not NVIDIA's, or a build that an overlay covers.
        is_covered = contents.active_overlay and package in contents.inventory.builds
        may_be_unused = package.in_overlay or is_covered or package in contents.inventory.nvidia
        if package in in_use or (package.ours and not may_be_unused):
            faults[package.name] = fault
    for name in now.missing_libraries:
        faults[f"NVIDIA's {name}"] = "it is no longer installed"
    if snapshot.is_overlay_missing:
        faults["The overlay"] = "it is missing, or was made for another environment"
    return faults


def damaged_records(snapshot: Snapshot) -> list[Reason]:
    """Of the files that programs go by. A program passes over a damaged one in silence."""
    tuned, verdicts, reasons = snapshot.settings.tuned, snapshot.verdicts.file, []
    fix = "Correct it, or run `imprint-setup tune --forget` and tune again."
    if tuned.unreadable:
        message = f"{tuned.path} is unreadable ({tuned.unreadable}), so programs get none of its settings."
        reasons.append(Reason("tuning_lapsed", message, fix))
    elif tuned.flaw:
        reasons.append(Reason("tuning_lapsed", f"{tuned.path} has {tuned.flaw}.", fix))
    if verdicts.unreadable:
        message = f"{verdicts.path} is unreadable ({verdicts.unreadable}), so programs have no verdict to go by."
        reasons.append(Reason("profile_invalid", message, "Correct it, or run `imprint-setup` to test again."))
    return reasons


def _warnings(snapshot: Snapshot, now: Current) -> list[str]:
    warnings = [sentences(reason.message, reason.fix) for reason in damaged_records(snapshot)]
    saved = snapshot.settings.saved
    if snapshot.options.venv and not snapshot.environment.exists:
        warnings.append(f"There is no environment at {snapshot.environment.root}. Check that path: a run creates it.")
    if saved.unreadable:
        warnings.append(f"{saved.path} is unreadable ({saved.unreadable}). Correct it.")
    if snapshot.has_unfinished_swap:
        warnings.append(summary.UNFINISHED_CHANGE)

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
