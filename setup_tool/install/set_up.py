"""`imprint-setup` and `update`: one run, top to bottom.

survey  ->  Snapshot  ->  choose  ->  Candidates  ->  prove  ->  Outcome  ->  apply  ->  Result
"""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

from .._plumbing import signals
from .._plumbing.files import is_another_users, writable
from .._plumbing.words import listed
from ..documents.runs import Result
from ..environment import hook, journal, overlays
from ..environment.access import locked_and_created, made_by_its_tool, require_unchanged
from ..environment.journal import Transaction
from ..environment.locate import Environment, is_in_a_cell
from ..environment.program import Program, ask_program
from ..errors import SetupError
from ..host.driver import Probe, detect
from ..messages import Event, Progress
from ..options import Options
from ..smoke.causes import DRIVER_LIBRARIES
from ..state.survey import Snapshot, survey, surveyed_again, with_files_checked
from .apply import records
from .apply.activate import activated, superseded_overlays
from .choose.candidate import Candidate
from .choose.refusals import refusal_to_choose, require_command
from .choose.runtimes import choose
from .graph_tools import fetch_for_the_tuner
from .memo import Asked, Memo
from .prove.attempts import Prover, execute, predict
from .prove.outcome import Attempt, Outcome
from .prove.stage import without_declined
from .shared_settings import take_shared
from .summary import result_of


def set_up(options: Options, environment: Environment, progress: Progress, memo: Memo | None = None) -> Result:
    """The memo's context gets what a command needs to run in the environment as it is afterwards."""
    probe = cache(detect)  # the driver is slow to answer, so all of the run's surveys go by one answer
    if options.command and options.require_gpu:
        outcome = dry_run(survey(options, environment, probe))
        if not outcome.is_on_gpu and outcome.reason.code != "smoke_pending":
            options = replace(options, dry_run=True)  # the command is refused, so nothing is changed for it
    if options.dry_run:
        outcome, idle = dry_run(survey(options, environment, probe)), None
    else:
        idle = _if_there_is_nothing_to_do(options, environment, probe)
        outcome = idle or _run(options, environment, probe, progress)
    snapshot, settings, program = outcome.snapshot, outcome.snapshot.settings, _ask_python(outcome)
    if memo:
        memo.context["activation"] = snapshot.environment.activation(settings.data_dir)
    if options.dry_run:
        return result_of(outcome, snapshot, program, not environment.exists)

    require_unchanged(snapshot.environment)
    tuner_warnings = _prepare_the_tuner(outcome, progress)
    has_entries = settings.tuned.document.models or settings.shared.wanted or settings.shared.taken
    if not idle and (has_entries or settings.moves_from):
        snapshot = surveyed_again(snapshot)  # the run may have made a setting lapse
    took_shared, shared_warnings = take_shared(snapshot, progress)
    if took_shared:
        snapshot = surveyed_again(snapshot)

    outcome = replace(outcome, warnings=[*outcome.warnings, *tuner_warnings, *shared_warnings])
    result = result_of(outcome, snapshot, program, not environment.exists)
    if memo and idle and not (took_shared or tuner_warnings or options.require_tuned):  # that goes by the cores too
        remember(memo, result.to_dict(), snapshot, program)
    return result


def _if_there_is_nothing_to_do(options: Options, environment: Environment, probe: Probe) -> Outcome | None:
    """Predicts the run first. Most have nothing to do, end here, and so take no file lock."""
    if options.repair and environment.exists:  # hashing everything is too slow to do twice
        return None
    snapshot = survey(options, environment, probe)
    outcome = dry_run(snapshot)
    if not (snapshot.has_own_locks and outcome.install):  # which may bring the command
        require_command(snapshot)
    needs_recovery = snapshot.has_unfinished_swap and snapshot.is_writable
    if not environment.exists or needs_recovery:
        return None
    if outcome.work or records.has_news(outcome) or superseded_overlays(outcome):
        return None
    known = snapshot.checked_file.document.packages
    if known | dict(snapshot.checked) != known and writable(snapshot.checked_file.path.parent):
        records.record_checked_files(snapshot, installed=())
    return outcome


def _run(options: Options, environment: Environment, probe: Probe, progress: Progress) -> Outcome:
    with made_by_its_tool(environment, options, progress) as environment:
        is_read_only = environment.exists and not writable(environment.home)  # no run can change it, so none waits
        lock = nullcontext(environment) if is_read_only else locked_and_created(environment, progress)
        with lock as environment, Transaction(environment.home) as transaction:
            snapshot = survey(options, environment, probe)  # again, since another run may have come first
            records.require_data_folder(snapshot)
            return _apply(_prove(snapshot, transaction, progress), transaction, progress)


def dry_run(snapshot: Snapshot) -> Outcome:
    """What a run does if every test passes."""
    return predict(snapshot, _choose(snapshot))


def _choose(snapshot: Snapshot) -> list[Candidate]:
    """Lists the ways to run, best first, each with its plan."""
    refusal = refusal_to_choose(snapshot)
    if refusal:
        raise refusal
    return without_declined(snapshot, choose(snapshot))


def _prove(snapshot: Snapshot, transaction: Transaction, progress: Progress) -> Outcome:
    """Stages and tests the candidates until one works. No program sees any of it yet."""
    candidates, builds = _choose(snapshot), snapshot.contents.inventory.builds
    if len(builds) > 1 and not snapshot.contents.active_overlay:
        progress(Event("step", f"Found {listed(builds)}, which have overwritten each other"))
    attempts: list[Attempt] = []
    result: Outcome | SetupError
    try:
        result = execute(snapshot, candidates, Prover(snapshot, candidates, transaction, progress).attempt, attempts)
    except SetupError as error:
        result = error
    finally:
        require_unchanged(snapshot.environment)  # or what was tested, and why it failed, means nothing

    # A failure counts only on files that have passed their hashes, and those that were not unpacked now may not have.
    failed = [attempt.plan for attempt in attempts if attempt.has_failed_for_good]
    if not snapshot.all_hashed and any(len(plan.to_unpack) < len(plan.lock.pins) for plan in failed):
        progress(Event("step", "Checking the installed files' hashes"))
        hashed = with_files_checked(snapshot, all_hashed=True)
        if hashed.contents.damaged != snapshot.contents.damaged:  # then the GPU is not to blame
            return _prove(hashed, transaction, progress)
    if isinstance(result, Outcome):
        return result
    if result.code != "runtime_broken":  # after a failed download, what the tests showed still holds
        records.record_tests_of_a_failed_run(snapshot, attempts)
    raise result


def _apply(outcome: Outcome, transaction: Transaction, progress: Progress) -> Outcome:
    """Gives programs the chosen runtime, writes the records, and removes the overlays that it supersedes."""
    snapshot = outcome.snapshot
    with activated(outcome, transaction, progress) as warnings:
        require_command(snapshot)
        signals.past_undoing()
        warnings += records.record(outcome)
    for overlay in superseded_overlays(outcome):
        overlays.remove(overlay)
    records.record_checked_files(snapshot, outcome.install)
    return replace(outcome, warnings=warnings)


def _prepare_the_tuner(outcome: Outcome, progress: Progress) -> list[str]:
    """For programs that are to tune themselves. Returns warnings."""
    snapshot, settings = outcome.snapshot, outcome.snapshot.settings
    if settings.tune != "auto":
        return []
    if not settings.autoload or not (writable(snapshot.environment.home) or settings.remembered.document.tuner):
        return ["Programs cannot tune themselves: that takes the start-up hook, and one run that may write here."]
    if not outcome.is_on_gpu:
        return []
    is_agreed = any(each.staged.downloaded for each in outcome.attempts if each.candidate.role != "cpu")
    return fetch_for_the_tuner(snapshot, progress, is_agreed=is_agreed)


def _ask_python(outcome: Outcome) -> Program | None:
    """What it would import now. A new start-up hook is compiled first."""
    options, environment = outcome.snapshot.options, outcome.snapshot.environment
    if outcome.hook_files and not options.dry_run and not is_another_users(environment.root.stat()):
        hook.compile_files(environment)
    return ask_program(environment.python.executable, for_any_folder=options.host is not None)


def remember(memo: Memo, reply: object, snapshot: Snapshot, program: Program | None) -> None:
    """Keeps the reply for the next request, if it rests only on files and the driver."""
    options, environment, driver = snapshot.options, snapshot.environment, snapshot.driver
    state, blamed = snapshot.verdicts.file.document, snapshot.verdicts.blamed
    if snapshot.settings.profile != "gpu" and (driver is None or driver.state == "absent"):
        blamed = blamed.difference(DRIVER_LIBRARIES)  # they matter only once a driver answers
    if state.timeouts:  # the pause after them ends by itself
        return
    if state.fails_with or blamed or snapshot.graphics:  # only a child can tell of these
        return
    if not program or not environment.exists or options.repair or journal.leftovers(environment.home):
        return
    if not _depends_on_the_active_python(snapshot):
        asked = Asked(environment.python.executable, program, always=options.require_gpu)
        memo.keep(reply, snapshot.reads, driver, asked)


def _depends_on_the_active_python(snapshot: Snapshot) -> bool:
    named = snapshot.options.python
    if named and os.path.abspath(named) != snapshot.python.executable:  # by name, or through a shim
        return True
    if snapshot.options.looks_upwards and not (named or snapshot.options.venv) and is_in_a_cell():
        return True  # another kernel has the same variables
    if snapshot.environment.is_a_scripts and snapshot.options.command[0] in ("python", "python3"):
        return True  # the memo does not know which script follows
    return snapshot.environment.is_a_guess
