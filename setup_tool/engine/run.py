"""One run, top to bottom: survey, choose, execute, activate, record."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

from .._plumbing import signals
from .._plumbing.files import writable
from ..documents import storage
from ..documents.stored import ActiveRuntime
from ..environment import overlays
from ..environment.access import locked_and_created, require_unchanged
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..errors import SetupError
from ..host.driver import Probe
from ..messages import Event, Progress
from ..options import Options
from ..providers import MAIN, PROVIDERS
from . import record
from .activate import activated
from .checked_files import has_news_for, write_checked_files
from .choose import Choice, choose
from .execute import Ending, execute, predict
from .limits import refuse_other_vendors
from .settings import require_usable
from .survey import Snapshot, survey, with_files_checked
from .trial import Prover
from .work import Work, work_for


@dataclass(frozen=True)
class Run:
    """A run that has ended, or one that is foreseen."""

    snapshot: Snapshot
    choice: Choice
    ending: Ending
    work: Work
    warnings: tuple[str, ...] = ()
    downloaded: int = 0
    tested_gpu: bool = False
    was_idle: bool = False


def run(options: Options, environment: Environment, probe: Probe, progress: Progress) -> Run:
    if not (options.repair and environment.exists):  # hashing everything is too slow to do twice
        snapshot = survey(options, environment, probe)
        foreseen = foresee(snapshot)
        if _is_idle(foreseen):  # and so it takes no file lock
            if has_news_for(snapshot.checked_file, snapshot.checked):
                write_checked_files(snapshot.checked_file, snapshot.checked, snapshot.contents, installed=())
            return replace(foreseen, was_idle=True)
    is_read_only = environment.exists and not writable(environment.home)
    with nullcontext(environment) if is_read_only else locked_and_created(environment, progress) as whole:
        snapshot = survey(options, whole, probe)  # another run may have come first
        record.require_data_folder(snapshot)
        with Transaction(whole.home) as transaction:
            return _carry_out(snapshot, transaction, progress)


def foresee(snapshot: Snapshot) -> Run:
    """What a run does if every test passes."""
    choice = _choose_for_a_run(snapshot)
    ending = predict(choice)
    return Run(snapshot, choice, ending, work_for(snapshot, choice, ending))


def _choose_for_a_run(snapshot: Snapshot) -> Choice:
    require_usable(snapshot.settings, snapshot.options)
    refuse_other_vendors(snapshot)
    return choose(snapshot)


def _carry_out(snapshot: Snapshot, transaction: Transaction, progress: Progress) -> Run:
    choice = _choose_for_a_run(snapshot)
    prover = Prover(snapshot, choice, transaction, progress)
    ending: Ending | SetupError
    try:
        ending = execute(choice, prover, keeps_gpu_build=snapshot.settings.profile == "gpu")
    except SetupError as error:
        ending = error
    finally:
        require_unchanged(snapshot.environment)  # or what was tested, and why it failed, means nothing
    if prover.suspects_old_files:  # before the GPU is blamed
        progress(Event("step", "Checking the installed files' hashes"))
        hashed = with_files_checked(snapshot, all_hashed=True)
        if hashed.contents.damaged != snapshot.contents.damaged:
            return _carry_out(hashed, transaction, progress)
    learned = record.Learned(prover.verdicts, prover.timed_out, prover.fails_with)
    if isinstance(ending, SetupError):
        if ending.code != "runtime_broken":  # what the tests showed still holds
            on_cuda = [verdict for verdict in learned.verdicts if PROVIDERS.get(verdict.backend or "", MAIN).is_cuda]
            record.record_verdicts(snapshot, learned, on_cuda[0] if on_cuda else None)
        raise ending

    work = work_for(snapshot, choice, ending)
    staged = [prover.staged(part.step) for part in ending.chosen.parts]
    with activated(snapshot, work, staged, transaction, progress) as warnings:
        signals.past_undoing()
        warnings += record.record(snapshot, choice, ending, learned)
    for overlay in _superseded_overlays(snapshot, ending):
        overlays.remove(overlay)
    write_checked_files(snapshot.checked_file, snapshot.checked, snapshot.contents, [pin.name for pin in work.install])
    warnings += [warning for each in staged for warning in each.warnings]
    return Run(snapshot, choice, ending, work, tuple(warnings), prover.downloaded, prover.tested_gpu)


def _superseded_overlays(snapshot: Snapshot, ending: Ending) -> list[overlays.Overlay]:
    if ending.chosen.candidate.device == "cpu" or not snapshot.is_writable:  # then they stay, for the way back
        return []
    active = storage.read(snapshot.active.path, ActiveRuntime).document
    return overlays.removable(snapshot.environment, kept=[active.overlay or active.spare])


def _is_idle(run: Run) -> bool:
    snapshot, work = run.snapshot, run.work
    if not snapshot.environment.exists or (snapshot.has_unfinished_swap and snapshot.is_writable):
        return False
    if work.changes_files or work.moves_pointer or any(part.step.test for part in run.ending.chosen.parts):
        return False
    return not (record.has_news(snapshot, run.choice, run.ending) or _superseded_overlays(snapshot, run.ending))
