"""What a reply says of an outcome: its attempts, its changes, its warnings and the next step."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from .._plumbing import reads
from .._plumbing.words import listed, quoted, sentences
from ..documents import runs
from ..documents.runs import Change, DriverVersions, ModelSetting, Result
from ..documents.stored import Verdict
from ..environment import processes
from ..environment.advice import for_an_application, for_this_environment, with_this_environment
from ..environment.inventory import accepts
from ..environment.locate import Environment, python_on_path
from ..environment.program import Program, ask_program
from ..errors import SetupError
from ..host.advisories import advisories_for, how_to_avoid
from ..messages import Note, Reason
from ..options import SHIPPED
from ..packages import GPU_RUNTIME, HELPER, versions_of
from ..project.pyproject import Pyproject
from ..providers import ON_CPU
from ..smoke.causes import defective_operators
from ..state.current_runtime import Interference, find_copy_in_front, find_interference, why_not_tuned
from ..state.settings import usual_locks
from ..state.survey import Snapshot
from ..state.tuned_here import TUNE_AGAIN, warnings_on_lapsed
from ..user_python.imprint_runtime.decision import is_same_folder
from ..user_python.imprint_runtime.records import data_folder
from ..version import __version__
from .choose.candidate import Candidate
from .choose.plan import advice_on_pin
from .prove.outcome import Attempt, Outcome, Work
from .prove.stage import Supply

UNFINISHED_CHANGE = "A change to this environment is under way, or was cut short. The next run undoes it."
_TUNE = "`imprint-setup tune -- python app.py`"


def result_of(outcome: Outcome, after: Snapshot, program: Program | None, is_new_environment: bool) -> Result:
    """A run's reply. `after` has the tuned models as the run has left them, and `program` what Python now imports."""
    snapshot, chosen, plan, proof = outcome.snapshot, outcome.chosen, outcome.plan, outcome.chosen.proof
    is_dry_run, changes = snapshot.options.dry_run, changes_of(outcome)
    tuned = [setting for setting in after.models if setting.source == "tune"]
    if is_dry_run and (not proof or outcome.work & ~Work.TEST):  # the interpreter's answer is not yet the one to come
        interference = find_copy_in_front(snapshot, program)
    else:
        interference = find_interference(snapshot, program, expects_gpu=outcome.is_on_gpu)
    device = gpu = download = None
    if proof and not interference:
        device, gpu = chosen.candidate.provider.device, proof.key.gpu
    elif interference or not is_dry_run:
        device = "cpu"

    running = []
    if is_dry_run:
        with suppress(SetupError):  # the sources don't tell at once, and a dry run needs no network
            download = Supply(snapshot).size_to_download(outcome.to_unpack, plan.lock)
    elif not is_new_environment:
        running = _programs_to_restart(outcome)
    in_site, pip_shows = chosen.parts[0].plan, None
    if (in_site.build, in_site.version) != (plan.build, plan.version):
        pip_shows = f"{in_site.build} {in_site.version}"
    result = Result(
        **situation(outcome, interference, plan.build, plan.version, pip_shows),
        device=device,
        not_tuned=why_not_tuned(after, interference),
        gpu=gpu,
        warnings=_warnings(outcome, tuned, running, is_new_environment),
        changed=bool(changes) and not is_dry_run,
        changes=changes,
        smoke_tested=any(attempt.tested_gpu for attempt in outcome.attempts),
        downloaded_bytes=sum(attempt.staged.downloaded for attempt in outcome.attempts),
        dry_run=is_dry_run,
        would_download_bytes=download,
        restart_needed=bool(running),
    )
    is_tuned = snapshot.settings.tune == "auto" or any(setting.applies for setting in tuned)
    step = next_step(result, snapshot, is_new_environment=is_new_environment, is_tuned=is_tuned)
    return result.model_copy(update={"next_step": step})


def _programs_to_restart(outcome: Outcome) -> list[str]:
    """Those that are running in the environment. The hook starts with Python, so they keep what they had."""
    environment, has_new_runtime = outcome.snapshot.environment, outcome.work & (Work.PACKAGES | Work.SWITCH)
    # The system's Python runs many programs that are not the user's.
    if not has_new_runtime or outcome.snapshot.options.host or environment.is_the_systems:
        return []
    return processes.running_in(environment.root)


def situation(
    outcome: Outcome, interference: Interference | None, build: str | None, version: str | None, pip_shows: str | None
) -> dict[str, Any]:
    """The fields that a run's reply shares with `status`. Programs get `build`, unless something interferes."""
    snapshot, settings, driver = outcome.snapshot, outcome.snapshot.settings, outcome.snapshot.driver
    reason, attempts, beside = outcome.reason, attempts_of(outcome), beside_of(outcome)
    if interference:  # the attempts stay, since they are about the runtime
        reason, build, version = interference.reason, interference.build, interference.version
        if interference.is_another_copy:
            pip_shows, beside = None, []
    return {
        "profile": settings.profile,
        "runtime": build and ("gpu" if build == GPU_RUNTIME else "cpu"),
        "onnxruntime": version,
        "pip_shows": pip_shows,
        "reason": with_this_environment(reason, snapshot.environment),
        "backend": attempts[-1].backend,
        "attempts": attempts,
        "beside": beside,
        "placement": outcome.pointer.placement,
        "driver": DriverVersions(driver.version, driver.cuda, driver.is_mig) if driver else DriverVersions(),
        "without": settings.without,
        "fallback": settings.fallback,
        "environment": str(snapshot.environment.root),
        "locks": settings.named_locks.name,
        "origins": settings.origins,
    }


def attempts_of(outcome: Outcome) -> list[runs.Attempt]:
    """The GPU runtimes that were passed over, and last what was chosen."""
    passed_over = [attempt for attempt in outcome.attempts if attempt.candidate.is_gpu_runtime and attempt.why_not]
    backend = outcome.chosen.candidate.backend if outcome.is_on_gpu else ON_CPU.backend
    return [*(_reported(attempt, outcome) for attempt in passed_over), runs.Attempt(backend, "chosen", outcome.reason)]


def beside_of(outcome: Outcome) -> list[runs.Attempt]:
    return list(dict.fromkeys(_reported(attempt, outcome) for attempt in outcome.attempts_beside))


def _reported(attempt: Attempt, outcome: Outcome) -> runs.Attempt:
    """Of a runtime that was passed over, or of a plugin."""
    if attempt.why_not:
        return runs.Attempt(attempt.candidate.backend, "skipped" if attempt.skipped else "failed", attempt.why_not)
    reason = outcome.why_it_is_used(attempt)
    if attempt.proof:
        how = f"A session can name {attempt.candidate.provider.name}"
        if not outcome.snapshot.settings.autoload:
            how += " once its program has called imprint_runtime.preload()"
        reason = replace(reason, fix=f"{how}.")
    return runs.Attempt(attempt.candidate.backend, "chosen", reason)


def plugins_passed_over(outcome: Outcome) -> list[Reason]:
    """Why a plugin of --beside, or its lock's version of it, is not the one in use."""
    reasons: dict[str, Reason] = {}
    for attempt in outcome.attempts_beside:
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
    old: dict[str, str] = {}
    new: dict[str, str] = {}
    for overlay in before:
        old |= versions_of(overlay.packages)
    for plan in plans:
        for name, version in versions_of(plan.overlay.packages if plan.overlay else plan.new_overlay).items():
            if old.get(name) == version and name not in plan.repairs:
                del old[name]
            else:
                new[name] = version
    old |= versions_of(outcome.remove)
    new |= versions_of(outcome.install)
    if outcome.hook_files or HELPER in old:
        new[HELPER] = __version__
        if snapshot.active.content:
            old.setdefault(HELPER, __version__)
    return [Change(name, old.get(name), new.get(name)) for name in sorted({*old, *new})]


def _warnings(outcome: Outcome, tuned: list[ModelSetting], running: list[str], is_new_environment: bool) -> list[str]:
    snapshot, candidate, plan = outcome.snapshot, outcome.chosen.candidate, outcome.plan
    warnings = [*outcome.warnings, *warnings_on_packages(outcome)]
    for attempt in (outcome.chosen, *outcome.plugins):
        if attempt.proof:
            warnings += _warnings_once_proven(attempt.candidate, attempt.proof)
    warnings += warnings_on_plugins(outcome) + warnings_on_project(snapshot, plan.build, plan.version)
    if snapshot.options.dry_run:
        if candidate.role == "installed" and candidate.test == "gpu":
            warnings.append(f"{plan.build} {plan.version} would be tested first, and kept if it works.")
        if snapshot.has_unfinished_swap:
            warnings.append(UNFINISHED_CHANGE)
    else:
        if plan.build == GPU_RUNTIME or outcome.is_on_gpu:
            warnings += warnings_on_data_folder(snapshot)
        for lapsed in warnings_on_lapsed(tuned):
            warnings.append(f"{lapsed} {for_this_environment(TUNE_AGAIN, snapshot.environment)}")
        if running:
            warnings.append(f"Running programs and notebook kernels keep their old runtime. Restart {listed(running)}.")
        if is_new_environment:
            warnings += _warnings_on_new_environment(snapshot)
    if snapshot.options.host:
        warnings = list(map(for_an_application, warnings))
    return list(dict.fromkeys(warnings))


def warnings_on_packages(outcome: Outcome) -> list[str]:
    """A run names every package of the user's that it replaces or removes."""
    warnings: list[str] = []
    notes: list[Note] = []
    for part in (*outcome.chosen.parts, *outcome.plugins):
        warnings += part.staged.warnings
        notes += [*map(Note, part.plan.lock.skipped), *part.plan.notes]
    successors = versions_of(outcome.install)
    for package in outcome.remove:
        if package.ours or package.name == HELPER:
            continue
        theirs = f"{package}, which {package.installed_by} installed"
        if package.name in successors:
            notes.append(Note(f"{theirs}, with {package.name} {successors[package.name]}.", "replace"))
        else:
            notes.append(Note(f"{theirs}.", "remove"))
    return warnings + [note.sentence(dry_run=outcome.snapshot.options.dry_run) for note in notes]


def _warnings_once_proven(candidate: Candidate, proof: Verdict) -> list[str]:
    provider, name = candidate.provider, candidate.provider.distribution
    warning = provider.warning
    if warning and provider.plugin and candidate.role != "beside":  # no program names it by itself, as many do CUDA
        warning += " A program must ask for it, with providers=imprint_runtime.providers(), or be tuned."
    warnings = [*proof.warnings, *filter(None, [candidate.warning, warning])]
    version = candidate.plan.packages.get(name)
    if version is None:
        return warnings
    for advisory in advisories_for(name, version):
        if defective_operators(proof.checks).isdisjoint(advisory.operators):  # or the test has warned of it itself
            warnings.append(f"In {name} {version}, {advisory.summary}. {how_to_avoid(advisory, name, version)}")
    return warnings


def warnings_on_plugins(outcome: Outcome) -> list[str]:
    snapshot = outcome.snapshot
    warnings = [sentences(reason.message, reason.fix) for reason in plugins_passed_over(outcome)]
    for offered in snapshot.active.document.providers[1:]:
        if not snapshot.is_writable and offered.backend not in snapshot.settings.beside:
            warnings.append(f"{snapshot.environment.root} is read-only, so {offered.title} stays on offer.")
    return warnings


def next_step(result: Result, snapshot: Snapshot, *, is_new_environment: bool, is_tuned: bool) -> str | None:
    is_on_gpu = result.device not in (None, "cpu")
    if result.reason.code == "no_gpu" and result.changed and snapshot.settings.autoload and not snapshot.options.host:
        tune = for_this_environment(f"To make a program faster on the CPU, run {_TUNE}.", snapshot.environment)
        return sentences(tune, result.reason.fix)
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
        then = "your program" if is_tuned else _TUNE
        step = f"Install your program's packages with `{_install_command(snapshot.environment)}`, then run {then}."
    elif is_tuned:
        step = "Run your program as you always do."
    else:
        step = f"Most libraries stay on the CPU until you tune your program: {_TUNE}"
    return for_this_environment(step, snapshot.environment)


def _install_command(environment: Environment) -> str:
    python, search, what = Path(environment.python.executable), environment.search, "NAME"
    if search and search.tool:
        return search.tool.install_command()
    if search and environment.root.parent == Path(os.getcwd()):
        python = python.relative_to(environment.root.parent)
    if search and search.project:
        what = f"-e {quoted(search.project.folder)}"
    return f"{quoted(python)} -m pip install {what}"


def warnings_on_project(snapshot: Snapshot, build: str | None, version: str | None) -> list[str]:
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


def warnings_on_data_folder(snapshot: Snapshot) -> list[str]:
    """A read-only environment cannot remember its data folder, so programs may look in another."""
    data_dir = str(snapshot.settings.data_dir)
    if is_same_folder(data_folder(str(snapshot.environment.home)), data_dir):
        return []
    message = f"Programs do not know of the data folder {data_dir}, and so cannot go by its verdicts."
    return [f"{message} Start them with IMPRINT_DATA_DIR={quoted(data_dir)}."]


def _warnings_on_new_environment(snapshot: Snapshot) -> list[str]:
    """For one that was made although the user named none: their program does not run in it yet."""
    search, root = snapshot.environment.search, snapshot.environment.root
    if search is None or (search.tool and search.tool.making_installs):
        return []
    if search.tool:
        return [f"{root} is new, and lacks the project's packages. Run `{search.tool.install_command()}`."]
    python = python_on_path()
    if python is None or python.startswith(f"{root}{os.sep}"):
        return []
    program = ask_program(python)
    if program is None or program.file is None:
        return []
    return [
        f"Your `python` has an ONNX Runtime of its own, and does not use the new {root}. "
        f"To set that one up, run `imprint-setup --python {quoted(python)}`."
    ]


def _warnings_on_unused_locks(snapshot: Snapshot) -> list[str]:
    """An environment keeps the locks of its first run, and the project may have made its own since."""
    settings = snapshot.settings
    if settings.named_locks.name != SHIPPED or settings.named_locks.is_chosen or "locks" in settings.defaults.values:
        return []
    with reads.recording(snapshot.reads):
        found = usual_locks(snapshot.options, settings.defaults).path
    if found.resolve() == settings.locks.resolve():
        return []
    message = f"This environment was set up from the shipped locks, and not from those in {found}."
    return [f"{message} To use those, run `imprint-setup --locks {quoted(found)}`. Or give `--locks shipped` once."]


def _on_the_runtime(file: Pyproject, snapshot: Snapshot) -> Iterator[Requirement]:
    """What a project asks of ONNX Runtime on this machine."""
    if "onnxruntime" not in file.text.lower():
        return
    from ..locking.projects import ranges_for_the_runtime  # most runs do without the resolver's modules

    with suppress(SetupError):  # which its own tool reports
        for entry in ranges_for_the_runtime(file):
            marker = entry.requirement.marker
            if marker is None or marker.evaluate(snapshot.python.markers):
                yield entry.requirement
