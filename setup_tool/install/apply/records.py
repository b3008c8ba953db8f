"""Writes what a run leaves behind: the verdicts, the saved options, and what the environment remembers."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..._plumbing.files import copy_atomically, is_newer, make_folder, share_like, writable, write_atomically
from ..._plumbing.system import boot_id
from ...documents import storage
from ...documents.stored import CheckedFiles, CheckedPackage, GpuState, Remembered, SavedProfile, Verdict
from ...environment.integrity import checked_lines, key_of
from ...environment.inventory import Inventory
from ...environment.overlays import read_overlays
from ...errors import SetupError, file_errors
from ...lockfile import Pin
from ...state.bundle_copy import copy_of, remove_copies
from ...state.settings import PROFILE_FILE, Settings, chosen_in
from ...state.survey import Snapshot
from ...state.tuned import awaits_migration, gather
from ...state.verdicts import News, read_verdicts
from ...user_python.imprint_runtime.record import unasked
from ...wheels.cache import Cache
from ..choose.plan import fingerprint
from ..prove.outcome import Attempt, Outcome

DATA_LOCK = ".data.lock"


def record(outcome: Outcome) -> list[str]:
    """Returns warnings."""
    snapshot, settings = outcome.snapshot, outcome.snapshot.settings
    _prepare_data_folder(settings)
    warnings = _write_gpu_state(snapshot, _news_of(outcome))
    if _unsaved_options(snapshot) or settings.saved.unreadable:
        with data_folder_locked(snapshot):
            current = storage.read(settings.saved.path, SavedProfile)
            warnings += current.write(SavedProfile(**_unsaved_options(snapshot)))
    if (settings.moves_from or awaits_migration(settings.tuned)) and writable(settings.data_dir):
        with data_folder_locked(snapshot):
            warnings += gather(settings.data_dir, settings.moves_from)
    for path, content in _bundle_copy(snapshot)[1].items():  # before the record that names it
        write_atomically(path, content or b"")
    changes = _to_remember(outcome)
    if changes:
        warnings += settings.remembered.write(Remembered(**changes))
    if settings.tune == "off":
        delete_recording(settings, snapshot.environment.home)
    if "locks_copy" in changes:
        remove_copies(snapshot.environment.home, kept=changes["locks_copy"])
    return warnings


def record_tests_of_a_failed_run(snapshot: Snapshot, attempts: Sequence[Attempt]) -> None:
    """Nothing was chosen, so the first new CUDA verdict is the one in force."""
    on_cuda = [attempt.verdict for attempt in attempts if attempt.tested_gpu and attempt.candidate.provider.is_cuda]
    news = _news_of_tests(attempts, in_force=next(filter(None, on_cuda), None))
    if _changes_gpu_state(snapshot, news):
        _prepare_data_folder(snapshot.settings)
        _write_gpu_state(snapshot, news)


def record_checked_files(snapshot: Snapshot, installed: Sequence[Pin]) -> None:
    """Stores what the survey has checked and what the run has unpacked since, and drops packages that are gone.

    The file only saves hashing, so the run does not fail if it cannot be written.
    """
    file, environment, inventory = snapshot.checked_file, snapshot.environment, Inventory(snapshot.environment)
    unpacked = []
    for pin in installed:
        unpacked += inventory.inside(pin.name)
    old_overlays = {overlay.folder for overlay in snapshot.contents.overlays}
    for overlay in read_overlays(environment):
        if overlay.folder not in old_overlays:
            unpacked += overlay.packages
    known = {**file.document.packages, **snapshot.checked}
    packages = {key: package for key, package in known.items() if os.path.exists(environment.root / key)}
    with suppress(OSError, SetupError):
        for package in unpacked:  # from verified wheels, so their files are right
            times = {line.name: os.stat(line.path).st_mtime_ns for line in checked_lines(package)}
            packages[key_of(package, environment.root)] = CheckedPackage(times=times, boot=boot_id())
        if packages != file.document.packages:
            file.write(CheckedFiles(packages=packages))


def has_news(outcome: Outcome) -> bool:
    """Whether `record` would write anything."""
    snapshot = outcome.snapshot
    if _changes_gpu_state(snapshot, _news_of(outcome)) or snapshot.settings.saved.unreadable:
        return True
    if awaits_migration(snapshot.settings.tuned) and writable(snapshot.settings.data_dir):
        return True
    return bool(_unsaved_options(snapshot) or _to_remember(outcome) or _bundle_copy(snapshot)[1])


def require_data_folder(snapshot: Snapshot) -> None:
    if not writable(snapshot.settings.data_dir):
        fix = "Run as a user who may write there, or name another folder with --data-dir."
        raise SetupError("not_writable", f"Cannot write to the data folder {snapshot.settings.data_dir}.", fix)


@contextmanager
def data_folder_locked(snapshot: Snapshot) -> Iterator[None]:
    """Several environments can share a data folder."""
    folder = snapshot.settings.data_dir
    with file_errors(folder):
        make_folder(folder)
        with FileLock(folder / DATA_LOCK):
            with suppress(OSError):
                share_like(folder / DATA_LOCK, folder.stat())
            yield


def _news_of(outcome: Outcome) -> News:
    """The verdict in force is the chosen runtime's if it runs on CUDA, else the GPU lock's if that ruled CUDA out."""
    proof, main, in_force = outcome.chosen.proof, outcome.main, None
    if outcome.is_on_gpu and outcome.chosen.candidate.provider.is_cuda:
        in_force = outcome.chosen.verdict
    elif main and main.verdict and main.verdict.result == "broken":
        in_force = main.verdict
    news = _news_of_tests(outcome.attempts, in_force)
    if outcome.reason.code != "kept_previous" or proof is None or main is None:
        return news
    # The kept runtime's verdict notes which lock it was preferred to. It is written last, since a later run takes
    # the latest verdict on the installed packages, and the lock that failed may pin the same versions.
    lock = main.candidate.key.runtime
    if lock and (news.verdicts or proof.kept_instead_of != lock):
        news.verdicts = [verdict for verdict in news.verdicts if verdict is not proof]
        news.verdicts.append(proof.model_copy(update={"kept_instead_of": lock}))
    return news


def _news_of_tests(attempts: Sequence[Attempt], in_force: Verdict | None) -> News:
    news = News(in_force=in_force)
    for attempt in attempts:
        if not attempt.tested_gpu:
            continue
        key = attempt.candidate.key
        if attempt.verdict:
            news.verdicts.append(attempt.verdict)
        if attempt.failure and attempt.failure.code == "smoke_timeout":
            news.timed_out = key
        if attempt.fails_with is not None:
            news.fails_with[str(key.runtime)] = attempt.fails_with
    return news


def _changes_gpu_state(snapshot: Snapshot, news: News) -> bool:
    return bool(snapshot.verdicts.changes(news) or snapshot.verdicts.file.unreadable)


def _write_gpu_state(snapshot: Snapshot, news: News) -> list[str]:
    if not _changes_gpu_state(snapshot, news):
        return []
    with data_folder_locked(snapshot):
        current = read_verdicts(snapshot.settings.data_dir)  # another environment's run may have written since
        return current.file.write(GpuState.model_construct(**current.changes(news)))


def _unsaved_options(snapshot: Snapshot) -> dict[str, Any]:
    """The options that this run was given, and that `profile.json` does not have yet."""
    unsaved: dict[str, Any] = {}
    if snapshot.options.host:  # a variable at an application's start holds for that start
        return unsaved
    for name in SavedProfile.model_fields:
        given = getattr(snapshot.options, name, None)  # `schema` is no option
        if isinstance(given, tuple):
            given = list(given)
        if given is not None and snapshot.settings.saved.content.get(name) != given:
            unsaved[name] = given
    return unsaved


def _to_remember(outcome: Outcome) -> dict[str, Any]:
    """The fields of `environment.json` that change."""
    snapshot = outcome.snapshot
    settings, home = snapshot.settings, snapshot.environment.home
    if not writable(home):
        return {}
    in_site = dict((outcome.chosen.base or outcome.chosen).plan.packages)  # the versions, once the run has ended
    if outcome.chosen.base:
        for package in outcome.chosen.plan.remove:  # our NVIDIA libraries, which move to the overlay
            in_site.pop(package.name, None)
    before, defaults = settings.remembered.document, settings.defaults.to_remember
    wanted: dict[str, Any] = {
        "locks": settings.named_locks.name,
        "data_dir": None if settings.data_dir == home else str(settings.data_dir),
        "defaults": defaults.model_dump() if defaults else None,
        "tuner": _tuner(snapshot) if settings.tune == "auto" else None,
        "ran_on_cpu": fingerprint(in_site, snapshot.python.version),
    }
    chosen = set(settings.chosen_folders)
    if snapshot.options.host and snapshot.options.data_dir:  # a variable at an application's start holds for that start
        wanted["data_dir"] = before.data_dir
        if "data_dir" not in chosen_in(before):
            chosen.discard("data_dir")
    if snapshot.options.host and before.locks:  # the shipped locks are the application's choice, for its own runs
        wanted["locks"] = before.locks
        if "locks" in chosen_in(before):
            chosen.add("locks")
    elif settings.locks == settings.named_locks.path:  # otherwise the copy is in use, and stays
        wanted["locks_copy"] = _bundle_copy(snapshot)[0]
    goes_without_saying = sorted(chosen) == chosen_in(Remembered(locks=wanted["locks"], data_dir=wanted["data_dir"]))
    wanted["chosen"] = None if goes_without_saying else sorted(chosen)
    return {name: value for name, value in wanted.items() if settings.remembered.content.get(name) != value}


def _tuner(snapshot: Snapshot) -> dict[str, Any]:
    """The program's PYTHON* variables are not for the tool's Python, and its first imports give way already."""
    options, parent = snapshot.options, str(Path(__file__).parents[3])
    start = (
        "import os, sys; hasattr(os, 'nice') and os.nice(19); sys.path.append(sys.argv[1]); "
        "from setup_tool.tune.waiter import main; main(*sys.argv[2:])"
    )
    wheelhouse = os.path.abspath(options.wheelhouse) if options.wheelhouse else ""
    command = [sys.executable, "-I", "-Xutf8", "-c", start, parent, snapshot.python.executable, wheelhouse]
    return {"command": command, "cache": str(Cache(options.cache_dir).folder)}


def delete_recording(settings: Settings, home: Path) -> None:
    """That which programs have made unasked. Its tuner then ends."""
    tuner = settings.remembered.document.tuner
    if tuner:
        unasked.delete(unasked.folder_for(str(home), tuner.cache))


def _bundle_copy(snapshot: Snapshot) -> tuple[str | None, dict[Path, bytes | None]]:
    settings, home = snapshot.settings, snapshot.environment.home
    if settings.is_bundle and writable(home):
        return copy_of(settings.locks, home)
    return None, {}


def _prepare_data_folder(settings: Settings) -> None:
    """The earlier folder stays as it is. Its verdicts are left behind, since a test takes only seconds."""
    folder = settings.data_dir
    is_the_projects = settings.defaults.values.get("data_dir") == str(folder)
    with file_errors(folder):
        if is_the_projects and not folder.exists():
            make_folder(folder)
            write_atomically(folder / ".gitignore", b"# What is kept here holds for one machine only.\n*\n")
        if settings.moves_from is None:
            return
        make_folder(folder)
        if is_newer(settings.moves_from / PROFILE_FILE, than=folder / PROFILE_FILE):  # as after a change of branch
            copy_atomically(settings.moves_from / PROFILE_FILE, folder / PROFILE_FILE)
