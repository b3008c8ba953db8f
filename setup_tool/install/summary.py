"""What a reply says of an outcome: its attempts, its changes, its warnings and the next step."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from .._plumbing import reads
from .._plumbing.words import listed, quoted, sentences
from ..documents import runs
from ..documents.runs import Change, Result
from ..documents.stored import Verdict
from ..environment import processes
from ..environment.advice import for_this_environment
from ..environment.dependencies import accepts
from ..environment.locate import python_on_path
from ..environment.overlays import Overlay
from ..environment.program import Question
from ..errors import SetupError
from ..host.advisories import advisories_for, how_to_avoid
from ..messages import Note, Reason
from ..options import SHIPPED
from ..packages import HELPER, versions_of
from ..project.pyproject import Pyproject
from ..providers import ON_CPU
from ..smoke.causes import defective_operators
from ..state.folders import usual_locks
from ..state.survey import Snapshot, layout_of
from ..state.tuned import as_settings
from ..user_python.imprint_runtime.decision import decide
from ..version import __version__
from .choose.plan import Plan, advice_on_pin
from .prove.outcome import Attempt, Outcome, why_it_is_used

_TUNE = "`imprint-setup tune -- python app.py`"


def backend_of(outcome: Outcome) -> str:
    if outcome.is_on_gpu:
        return outcome.chosen.candidate.backend
    return ON_CPU.backend


def attempts_of(outcome: Outcome) -> list[runs.Attempt]:
    """The GPU runtimes that were passed over, and last what was chosen."""
    reported = []
    for attempt in outcome.attempts:
        if attempt.candidate.is_gpu_runtime and attempt.why_not:
            reported.append(_passed_over(attempt, attempt.why_not))
    return [*reported, runs.Attempt(backend_of(outcome), "chosen", outcome.reason)]


def beside_of(outcome: Outcome) -> list[runs.Attempt]:
    reported = []
    for attempt in _attempts_beside(outcome):
        if attempt.why_not:
            reported.append(_passed_over(attempt, attempt.why_not))
            continue
        reason = why_it_is_used(attempt, outcome.attempts)
        if attempt.proof:
            how = f"A session can name {attempt.candidate.provider.name}"
            if not outcome.snapshot.settings.autoload:
                how += " once its program has called imprint_runtime.preload()"
            reason = replace(reason, fix=f"{how}.")
        reported.append(runs.Attempt(attempt.candidate.backend, "chosen", reason))
    return list(dict.fromkeys(reported))


def plugins_passed_over(outcome: Outcome) -> list[Reason]:
    """Why a plugin of --beside, or its lock's version of it, is not the one in use."""
    reasons: dict[str, Reason] = {}
    for attempt in _attempts_beside(outcome):
        title, why_not = attempt.candidate.provider.title, attempt.why_not
        if why_not:
            reasons.setdefault(title, replace(why_not, message=f"{title} was passed over. {why_not.message}"))
        elif title in reasons:
            reasons[title] = replace(reasons[title], fix=sentences(reasons[title].fix, "The installed version stays."))
    return list(reasons.values())


def changes_of(outcome: Outcome) -> list[Change]:
    snapshot = outcome.snapshot
    before, plans = list(filter(None, [snapshot.contents.active_overlay])), [outcome.plan]
    if snapshot.is_writable:  # otherwise the plugins stay as they are
        before += snapshot.contents.plugin_overlays
        plans += [plugin.plan for plugin in outcome.plugins]
    old, new = _overlay_changes(before, plans)
    old |= versions_of(outcome.remove)
    new |= versions_of(outcome.install)
    if outcome.hook_files or HELPER in old:
        new[HELPER] = __version__
        if snapshot.active.content:
            old.setdefault(HELPER, __version__)
    return [Change(name, old.get(name), new.get(name)) for name in sorted({*old, *new})]


def warnings_of(outcome: Outcome) -> list[str]:
    warnings = list(outcome.warnings)
    notes: list[Note] = []
    for part in (*outcome.chosen.parts, *outcome.plugins):
        warnings += part.staged.warnings
        notes += map(Note, part.plan.lock.skipped)
        notes += part.plan.notes
    for note in (*notes, *_notes_on_others_packages(outcome)):
        warnings.append(note.sentence(dry_run=outcome.snapshot.options.dry_run))
    for attempt in (outcome.chosen, *outcome.plugins):
        warnings += _warnings_once_proven(attempt)
    return list(dict.fromkeys([*warnings, *warnings_on_plugins(outcome)]))


def warnings_on_plugins(outcome: Outcome) -> list[str]:
    snapshot = outcome.snapshot
    warnings = [sentences(reason.message, reason.fix) for reason in plugins_passed_over(outcome)]
    for offered in snapshot.active.document.providers[1:]:
        if not snapshot.is_writable and offered.backend not in snapshot.settings.beside:
            warnings.append(f"{snapshot.environment.root} is read-only, so {offered.title} stays on offer.")
    return warnings


def pip_shows(outcome: Outcome) -> str | None:
    """The build in site-packages, if programs get another."""
    in_site, plan = outcome.chosen.parts[0].plan, outcome.plan
    if (in_site.build, in_site.version) == (plan.build, plan.version):
        return None
    return f"{in_site.build} {in_site.version}"


def _attempts_beside(outcome: Outcome) -> list[Attempt]:
    return [attempt for attempt in outcome.attempts if attempt.candidate.role == "beside"]


def _passed_over(attempt: Attempt, reason: Reason) -> runs.Attempt:
    if attempt.skipped:
        return runs.Attempt(attempt.candidate.backend, "skipped", reason)
    return runs.Attempt(attempt.candidate.backend, "failed", reason)


def _overlay_changes(before: Sequence[Overlay], plans: Sequence[Plan]) -> tuple[dict[str, str], dict[str, str]]:
    """The versions that programs lose with their overlays, and those that they gain with the plans'."""
    old: dict[str, str] = {}
    new: dict[str, str] = {}
    repaired: set[str] = set()
    for overlay in before:
        old |= versions_of(overlay.packages)
    for plan in plans:
        new |= versions_of(plan.overlay.packages if plan.overlay else plan.new_overlay)
        repaired.update(plan.repairs)
    for name in list(old):
        if old[name] == new.get(name) and name not in repaired:
            del old[name], new[name]
    return old, new


def _notes_on_others_packages(outcome: Outcome) -> list[Note]:
    successors = {pin.name: pin for pin in outcome.install}
    notes = []
    for package in outcome.remove:
        if package.ours or package.name == HELPER:
            continue
        theirs = f"{package}, which {package.installed_by} installed"
        if package.name in successors:
            notes.append(Note(f"{theirs}, with {successors[package.name]}.", "replace"))
        else:
            notes.append(Note(f"{theirs}.", "remove"))
    return notes


def _warnings_once_proven(attempt: Attempt) -> list[str]:
    if attempt.proof is None:
        return []
    return [*attempt.proof.warnings, *attempt.candidate.warnings, *_known_defects(attempt, attempt.proof)]


def _known_defects(attempt: Attempt, proof: Verdict) -> list[str]:
    """A warning for each known defect, but for one that the test has found and warned of itself."""
    name = attempt.candidate.provider.distribution
    version = attempt.plan.packages.get(name)
    if version is None:
        return []
    warnings = []
    for advisory in advisories_for(name, version):
        if defective_operators(proof.checks).isdisjoint(advisory.operators):
            warnings.append(f"In {name} {version}, {advisory.summary}. {how_to_avoid(advisory, name, version)}")
    return warnings


def next_step(result: Result, snapshot: Snapshot, *, is_new_environment: bool) -> str | None:
    is_on_gpu = result.device not in (None, "cpu")
    if result.reason.fix and not is_on_gpu:
        return result.reason.fix
    if result.dry_run and not snapshot.options.command and (result.changes or result.device is None):
        return "Run the same command without --dry-run."
    if snapshot.options.host:  # an application runs its own models
        return None
    if result.reason.code == "profile_cpu":
        return for_this_environment("To use a GPU, run `imprint-setup --profile auto`.", snapshot.environment)
    if not is_on_gpu:
        return None

    if not snapshot.settings.autoload:
        step = "With no start-up hook, call imprint_runtime.preload() before you import onnxruntime."
    elif is_new_environment and not snapshot.has_own_locks:
        then = "your program" if _has_a_tuned_model(snapshot) else _TUNE
        step = f"Install your program's packages with `{_install_command(snapshot)}`, then run {then}."
    elif _has_a_tuned_model(snapshot):
        step = "Run your program as you always do."
    else:
        step = f"Most libraries stay on the CPU until you tune your program: {_TUNE}"
    return for_this_environment(step, snapshot.environment)


def _has_a_tuned_model(before: Snapshot) -> bool:
    """Reads the environment afresh, since the run may have made a setting lapse."""
    models = before.settings.tuned.document.models
    if not models:
        return False
    decision = decide(layout_of(before.environment, before.settings.data_dir))
    return any(setting.applies for setting in as_settings(models, decision, before.settings.data_dir))


def _install_command(snapshot: Snapshot) -> str:
    environment = snapshot.environment
    if environment.search and environment.search.tool:
        return environment.search.tool.install_command()
    python = Path(environment.python.executable)
    if environment.search and environment.root.parent == Path(os.getcwd()):
        python = python.relative_to(environment.root.parent)
    project = environment.search and environment.search.project
    return f"{quoted(python)} -m pip install {f'-e {quoted(project.folder)}' if project else 'NAME'}"


def warnings_on_project(snapshot: Snapshot, build: str, version: str | None) -> list[str]:
    """For a run and for `status`. `build` and `version` are what programs get."""
    search, defaults = snapshot.environment.search, snapshot.settings.defaults
    warnings = [*(search.warnings if search else ()), *defaults.warnings, *_warnings_on_unused_locks(snapshot)]
    if defaults.project is None or version is None:
        return warnings
    for file in defaults.project.files:
        for requirement in _on_the_runtime(file, snapshot):
            if not accepts(requirement, version):
                asked = f"{file.path} asks for {requirement.name}{requirement.specifier}"
                advice = advice_on_pin(snapshot.locks["cpu"], defaults.project.root.path)
                warnings.append(f"{asked}, and programs get {build} {version}. {advice}")
    return list(dict.fromkeys(warnings))


def warnings_on_new_environment(snapshot: Snapshot) -> list[str]:
    """For one that was made although the user named none: their program does not run in it yet."""
    search, root = snapshot.environment.search, snapshot.environment.root
    if search is None or (search.tool and search.tool.making_installs):
        return []
    if search.tool:
        return [f"{root} is new, and lacks the project's packages. Run `{search.tool.install_command()}`."]
    python = python_on_path()
    if python is None or python.startswith(f"{root}{os.sep}"):
        return []
    with Question(python) as question:
        program = question.answer()
    if program is None or program.file is None:
        return []
    return [
        f"Your `python` has an ONNX Runtime of its own, and does not use the new {root}. "
        f"To set that one up, run `imprint-setup --python {quoted(python)}`."
    ]


def programs_to_restart(snapshot: Snapshot) -> list[str]:
    """Those that are running in the environment. The hook starts with Python, so they keep what they had."""
    environment = snapshot.environment
    if snapshot.options.host or environment.is_the_systems:  # which runs many programs that are not the user's
        return []
    return processes.running_in(environment.root)


def warning_on_running(programs: list[str]) -> str:
    return f"Programs and notebook kernels that are running keep their old runtime. Restart {listed(programs)}."


def _warnings_on_unused_locks(snapshot: Snapshot) -> list[str]:
    """An environment keeps the locks of its first run, and the project may have made its own since."""
    settings = snapshot.settings
    is_stated = "locks" in settings.chosen_folders or "locks" in settings.defaults.values
    if settings.locks_name != SHIPPED or is_stated:
        return []
    with reads.recording(snapshot.reads):
        found = usual_locks(snapshot.options, settings.defaults).path
    if found.resolve() == settings.locks.resolve():
        return []
    message = f"This environment was set up from the shipped locks, and not from those in {found}."
    return [f"{message} To use those, run `imprint-setup --locks {quoted(found)}`. Or give `--locks shipped` once."]


def _on_the_runtime(file: Pyproject, snapshot: Snapshot) -> list[Requirement]:
    """What a project asks of ONNX Runtime on this machine."""
    if "onnxruntime" not in file.text.lower():
        return []
    from ..locking.toml_files import (
        TomlFile,
        ranges_for_the_runtime,  # most runs do without the resolver's modules
    )

    with suppress(SetupError):  # which its own tool reports
        asked = [entry.requirement for entry in ranges_for_the_runtime(TomlFile(file.path, file.text))]
        return [each for each in asked if not each.marker or each.marker.evaluate(snapshot.machine.python.markers)]
    return []
