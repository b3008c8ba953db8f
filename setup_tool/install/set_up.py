"""`imprint-setup` and `update`: makes a run or a dry run, and gives its reply."""

import os
from contextlib import suppress
from dataclasses import replace

from .._plumbing.files import is_another_users, writable
from .._plumbing.words import listed
from ..documents.runs import ModelSetting, Result
from ..environment import hook, journal, processes
from ..environment.access import require_unchanged
from ..environment.advice import for_an_application, for_this_environment
from ..environment.launch import Activation
from ..environment.locate import Environment, is_in_a_cell
from ..environment.program import Program, Question
from ..errors import SetupError
from ..host.driver import Probe
from ..messages import Progress
from ..options import Options
from ..packages import GPU_RUNTIME
from ..smoke.causes import DRIVER_LIBRARIES
from ..state.current_runtime import data_folder_warnings, find_copy_in_front, find_interference, why_not_tuned
from ..state.survey import Snapshot, survey, surveyed_again
from ..state.tuned_here import TUNE_AGAIN, warnings_on_lapsed
from . import summary
from .graph_tools import fetch_for_the_tuner
from .memo import Asked, Memo
from .prove.outcome import Outcome, Work
from .prove.stage import Supply
from .run import dry_run, run
from .shared_settings import take_shared


def set_up(
    options: Options, environment: Environment, probe: Probe, progress: Progress, memo: Memo | None = None
) -> Result:
    return set_up_for_command(options, environment, probe, progress, memo)[0]


def set_up_for_command(
    options: Options, environment: Environment, probe: Probe, progress: Progress, memo: Memo | None
) -> tuple[Result, Activation]:
    """The reply, and what a command needs to run in the environment as it is afterwards."""
    if options.command and options.require_gpu:
        outcome = dry_run(survey(options, environment, probe))
        if not outcome.is_on_gpu and outcome.reason.code != "smoke_pending":
            options = replace(options, dry_run=True)  # the command is refused, so nothing is changed for it
    with _question(options, environment) as question:  # beside the survey, for a run that changes nothing
        if options.dry_run:
            outcome = dry_run(survey(options, environment, probe))
        else:
            outcome = run(options, environment, probe, progress)
        program = question.answer() if options.dry_run or outcome.was_idle else _ask_after_the_change(outcome)
    snapshot = outcome.snapshot
    if not options.dry_run:
        require_unchanged(snapshot.environment)
    after, is_settled, warnings = _for_tuned_models(outcome, progress)
    result = _result(replace(outcome, warnings=[*outcome.warnings, *warnings]), after, program, not environment.exists)
    if memo and outcome.was_idle and is_settled and not options.require_tuned:  # which goes by the cores too
        remember(memo, result.to_dict(), snapshot, program)
    return result, Activation.of(snapshot.environment, snapshot.settings.data_dir)


def _for_tuned_models(outcome: Outcome, progress: Progress) -> tuple[Snapshot, bool, list[str]]:
    """Gets them what they need. Returns the environment as it then is, whether they needed nothing, and warnings."""
    snapshot, settings, warnings = outcome.snapshot, outcome.snapshot.settings, []
    if snapshot.options.dry_run:
        return snapshot, False, []
    can_start_the_tuner = settings.autoload and (
        writable(snapshot.environment.home) or settings.remembered.document.tuner
    )
    if settings.tune == "auto" and not can_start_the_tuner:
        warnings.append(
            "Programs cannot tune themselves: that takes the start-up hook, and one run that may write here."
        )
    elif settings.tune == "auto" and outcome.is_on_gpu:
        is_agreed = any(each.staged.downloaded for each in outcome.attempts if each.candidate.role != "cpu")
        warnings = fetch_for_the_tuner(snapshot, progress, is_agreed=is_agreed)
    has_entries = settings.tuned.document.models or settings.shared.wanted or settings.shared.taken
    if not outcome.was_idle and (has_entries or settings.moves_from):
        snapshot = surveyed_again(snapshot)  # the run may have made a setting lapse
    had_work, more = take_shared(snapshot, progress)
    if had_work:
        snapshot = surveyed_again(snapshot)
    return snapshot, not (had_work or warnings), warnings + more


def _question(options: Options, environment: Environment) -> Question:
    return Question(environment.python.executable, for_any_folder=options.host is not None)


def _ask_after_the_change(outcome: Outcome) -> Program | None:
    environment = outcome.snapshot.environment
    with _question(outcome.snapshot.options, environment) as question:
        if outcome.hook_files and not is_another_users(environment.root.stat()):
            hook.compile_files(environment).wait()
        return question.answer()


def _result(outcome: Outcome, after: Snapshot, program: Program | None, is_new_environment: bool) -> Result:
    snapshot, chosen, plan, proof = outcome.snapshot, outcome.chosen, outcome.plan, outcome.chosen.proof
    is_dry_run, changes = snapshot.options.dry_run, summary.changes_of(outcome)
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
        **summary.situation(outcome, interference, plan.build, plan.version, pip_shows),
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
    step = summary.next_step(result, snapshot, is_new_environment=is_new_environment, is_tuned=is_tuned)
    return result.model_copy(update={"next_step": step})


def _warnings(outcome: Outcome, tuned: list[ModelSetting], running: list[str], is_new_environment: bool) -> list[str]:
    snapshot, candidate, plan = outcome.snapshot, outcome.chosen.candidate, outcome.plan
    warnings = summary.warnings_of(outcome) + summary.warnings_on_project(snapshot, plan.build, plan.version)
    if snapshot.options.dry_run:
        if candidate.role == "installed" and candidate.test == "gpu":
            warnings.append(f"{plan.build} {plan.version} would be tested first, and kept if it works.")
        if snapshot.has_unfinished_swap:
            warnings.append(summary.UNFINISHED_CHANGE)
    else:
        if plan.build == GPU_RUNTIME or outcome.is_on_gpu:
            warnings += data_folder_warnings(snapshot)
        for lapsed in warnings_on_lapsed(tuned):
            warnings.append(f"{lapsed} {for_this_environment(TUNE_AGAIN, snapshot.environment)}")
        if running:
            warnings.append(f"Running programs and notebook kernels keep their old runtime. Restart {listed(running)}.")
        if is_new_environment:
            warnings += summary.warnings_on_new_environment(snapshot)
    if snapshot.options.host:
        return list(map(for_an_application, warnings))
    return warnings


def _programs_to_restart(outcome: Outcome) -> list[str]:
    """Those that are running in the environment. The hook starts with Python, so they keep what they had."""
    environment, has_new_runtime = outcome.snapshot.environment, outcome.work & (Work.PACKAGES | Work.SWITCH)
    # The system's Python runs many programs that are not the user's.
    if not has_new_runtime or outcome.snapshot.options.host or environment.is_the_systems:
        return []
    return processes.running_in(environment.root)


def remember(memo: Memo, reply: object, snapshot: Snapshot, program: Program | None) -> None:
    """Keeps the reply for the next request, if it rests only on files and the driver."""
    options, environment, machine = snapshot.options, snapshot.environment, snapshot.machine
    state, blamed = snapshot.verdicts.file.document, snapshot.verdicts.blamed
    if snapshot.settings.profile != "gpu" and (machine.driver is None or machine.driver.state == "absent"):
        blamed = blamed.difference(DRIVER_LIBRARIES)  # they matter only once a driver answers
    if state.timeouts:  # the pause after them ends by itself
        return
    if state.fails_with or blamed or machine.graphics:  # only a child can tell of these
        return
    if not program or not environment.exists or options.repair or journal.leftovers(environment.home):
        return
    if not _depends_on_the_active_python(snapshot):
        asked = Asked(machine.python.executable, program, always=options.require_gpu)
        memo.context["activation"] = Activation.of(environment, snapshot.settings.data_dir)
        memo.keep(reply, snapshot.reads, machine.driver, asked)


def _depends_on_the_active_python(snapshot: Snapshot) -> bool:
    named = snapshot.options.python
    if named and os.path.abspath(named) != snapshot.machine.python.executable:  # by name, or through a shim
        return True
    if snapshot.options.looks_upwards and not (named or snapshot.options.venv) and is_in_a_cell():
        return True  # another kernel has the same variables
    if snapshot.environment.is_a_scripts and snapshot.options.command[0] in ("python", "python3"):
        return True  # the memo does not know which script follows
    return snapshot.environment.is_a_guess
