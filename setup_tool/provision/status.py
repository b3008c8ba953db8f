"""`status`: what `gpu_state.json` says, and whether it still applies here."""

from typing import Literal

from ..decide import Action, decide, proven
from ..environment import journal
from ..environment.integrity import damage
from ..messages import Document, Reason
from ..options import Profile
from ..packages import NEEDED_FOR, Build
from ..state import Key, Verdict
from .previous import find_previous
from .records import Records
from .result import Device, DriverVersions, build_of
from .survey import Survey


class Status(Document, frozen=True, kw_only=True):
    profile: Profile
    runtime: Build | None
    device: Device | None  # None if what is installed is damaged or was never tested
    reason: Reason
    up_to_date: bool  # `update` has nothing to install, and no proof is owed
    verdict: Literal["ok", "broken"] | None
    verdict_reason: str | None
    verdict_time: str | None
    applies: bool
    key_changes: list[str]
    recorded_key: Key | None
    current_key: Key | None
    driver: DriverVersions
    warnings: list[str]
    onnxruntime: str | None
    without: tuple[str, ...]
    environment: str
    locks: str
    state_file: str


def read_status(survey: Survey) -> Status:
    state, builds = survey.state, survey.inventory.builds
    facts = survey.facts()
    decision = decide(facts)
    reason = decision.reason
    verdict, key = state.in_force, survey.lock_key() if state.in_force or state.history else None
    verdict = (key and state.verdict_for(key)) or verdict
    working = verdict if verdict and verdict.key == key and verdict.result == "ok" and facts.lock_installed else None

    previous = find_previous(survey) if decision.action in (Action.FALL_BACK, Action.PROVE) else None
    if key and previous and previous.verdict:
        working = previous.verdict
        if previous.verdict.kept_instead_of == key.runtime:
            verdict, key, reason = working, working.key, previous.kept(reason)
    kept = reason.code == "kept_previous"
    if working and not previous and decision.action is Action.PROVE:  # the gpu profile tests on every run
        reason = proven(working)

    on_gpu = kept or decision.action not in (Action.CPU, Action.FALL_BACK)
    plan = survey.plan("gpu" if on_gpu else "cpu", keep_runtime=kept or decision.action is Action.LEAVE)
    sound = (
        len(builds) == 1 and not plan.damaged and not damage(builds) and not journal.half_done(survey.environment.home)
    )
    device: Device | None = "cuda" if working and sound else "cpu" if sound and Records(survey).ran_on_cpu else None
    key_changes = verdict.key.differences(key) if verdict and key else []
    applies = bool(verdict and not key_changes and survey.standing(verdict))
    return Status(
        profile=survey.settings.profile,
        runtime=build_of(builds[0].name) if len(builds) == 1 else None,
        device=device,
        reason=reason,
        up_to_date=bool(device and plan.empty and (applies or decision.action is not Action.PROVE)),
        verdict=verdict.result if verdict else None,
        verdict_reason=verdict.reason if verdict else None,
        verdict_time=verdict.time if verdict else None,
        applies=applies,
        key_changes=key_changes,
        recorded_key=verdict.key if verdict else None,
        current_key=key,
        driver=DriverVersions.of(survey.probe.answer),
        warnings=_warnings(survey, plan.damaged, working),
        onnxruntime=builds[0].version if len(builds) == 1 else None,
        without=survey.settings.without,
        environment=str(survey.environment.root),
        locks=survey.settings.locks_name,
        state_file=str(state.file.path),
    )


def _warnings(survey: Survey, damaged: dict[str, str], working: Verdict | None) -> list[str]:
    builds = survey.inventory.builds
    warnings = [
        f"{file.path} is unreadable ({file.unreadable}). Correct it, or the next run will set it aside."
        for file in (survey.state.file, survey.settings.saved)
        if file.unreadable
    ]
    if len(builds) > 1:
        warnings.append(f"{' and '.join(map(str, builds))} have overwritten each other.")
    else:
        warnings += [f"{name} is damaged: {fault}." for name, fault in damaged.items()]
    if survey.inventory.gpu_build:
        warnings += [f"Without {name}, {NEEDED_FOR[name]} won't run on the GPU." for name in survey.settings.without]
    return warnings + (working.warnings if working else [])
