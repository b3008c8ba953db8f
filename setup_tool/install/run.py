"""One run, top to bottom.

survey  ->  Snapshot  ->  choose  ->  Candidates  ->  prove  ->  Outcome  ->  apply
"""

from contextlib import nullcontext
from dataclasses import replace

from .._plumbing import signals
from .._plumbing.files import writable
from .._plumbing.words import listed
from ..environment import overlays
from ..environment.access import locked_and_created, made_by_its_tool, require_unchanged
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..errors import SetupError
from ..host.driver import Probe
from ..messages import Event, Progress
from ..options import Options
from ..state.checked_files import has_news_for, write_checked_files
from ..state.survey import Snapshot, survey, with_files_checked
from .apply import records
from .apply.activate import activated, superseded_overlays
from .choose.candidate import Candidate
from .choose.refusals import refusal_to_choose, require_command
from .choose.runtimes import choose
from .prove.attempts import Prover, execute, predict
from .prove.outcome import Attempt, Outcome
from .prove.stage import without_declined


def run(options: Options, environment: Environment, probe: Probe, progress: Progress) -> Outcome:
    idle = _if_there_is_nothing_to_do(options, environment, probe)
    if idle:
        return idle
    with made_by_its_tool(environment, options, progress) as environment:
        is_read_only = environment.exists and not writable(environment.home)  # no run can change it, so none waits
        lock = nullcontext(environment) if is_read_only else locked_and_created(environment, progress)
        with lock as environment, Transaction(environment.home) as transaction:
            snapshot = survey(options, environment, probe)  # again, since another run may have come first
            records.require_data_folder(snapshot)
            candidates = _choose(snapshot)
            outcome = _prove(snapshot, candidates, transaction, progress)
            return _apply(outcome, transaction, progress)


def dry_run(snapshot: Snapshot) -> Outcome:
    """What a run does if every test passes."""
    return predict(snapshot, _choose(snapshot))


def _choose(snapshot: Snapshot) -> list[Candidate]:
    """Lists the ways to run, best first, each with its plan."""
    refusal = refusal_to_choose(snapshot)
    if refusal:
        raise refusal
    return without_declined(snapshot, choose(snapshot))


def _prove(snapshot: Snapshot, candidates: list[Candidate], transaction: Transaction, progress: Progress) -> Outcome:
    """Stages and tests the candidates until one works. No program sees any of it yet."""
    builds = snapshot.contents.inventory.builds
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

    if not snapshot.all_hashed and any(map(_may_be_down_to_damage, attempts)):
        progress(Event("step", "Checking the installed files' hashes"))
        hashed = with_files_checked(snapshot, all_hashed=True)
        if hashed.contents.damaged != snapshot.contents.damaged:  # then the GPU is not to blame
            return _prove(hashed, _choose(hashed), transaction, progress)
    if isinstance(result, Outcome):
        return result
    if result.code != "runtime_broken":  # after a failed download, what the tests showed still holds
        records.record_tests_of_a_failed_run(snapshot, attempts)
    raise result


def _may_be_down_to_damage(attempt: Attempt) -> bool:
    """Whether it failed for good, on files of which some were trusted by their size and time."""
    return attempt.has_failed_for_good and len(attempt.plan.to_unpack) < len(attempt.plan.lock.pins)


def _apply(outcome: Outcome, transaction: Transaction, progress: Progress) -> Outcome:
    """Gives programs the chosen runtime, writes the records, and removes the overlays that it supersedes."""
    snapshot = outcome.snapshot
    with activated(outcome, transaction, progress) as warnings:
        require_command(snapshot)
        signals.past_undoing()
        warnings += records.record(outcome)
    for overlay in superseded_overlays(outcome):
        overlays.remove(overlay)
    installed = [pin.name for pin in outcome.install]
    write_checked_files(snapshot.checked_file, snapshot.checked, snapshot.contents, installed)
    return replace(outcome, warnings=warnings)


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
    if has_news_for(snapshot.checked_file, snapshot.checked):
        write_checked_files(snapshot.checked_file, snapshot.checked, snapshot.contents, installed=())
    return replace(outcome, was_idle=True)
