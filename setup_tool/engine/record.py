"""Writes what a run leaves behind: the verdicts, the saved options, and what the environment remembers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from filelock import FileLock

from .._plumbing.files import make_folder, share_like, writable
from ..documents import storage
from ..documents.stored import GpuState, Key, Remembered, SavedProfile, Verdict
from ..environment.plan import fingerprint
from ..errors import SetupError, file_errors
from .bundle_copy import BundleCopy, remove_copies
from .choose import Choice
from .execute import Ending
from .survey import Snapshot
from .verdicts import Verdicts, read_verdicts

DATA_LOCK = ".data.lock"


@dataclass(frozen=True)
class Learned:
    """What the tests of one run have shown."""

    verdicts: Sequence[Verdict] = ()
    timed_out: Key | None = None
    fails_with: Mapping[str, list[str]] = field(default_factory=dict)


def has_news(snapshot: Snapshot, choice: Choice, ending: Ending) -> bool:
    """Whether a run that tested and changed nothing still has something to write."""
    verdicts = _with_kept(Learned(), choice, ending)
    state_changes = snapshot.verdicts.changes(verdicts, ending.in_force, None)
    unreadable = snapshot.verdicts.file.unreadable or snapshot.settings.saved.unreadable
    copy = _bundle_copy(snapshot)
    if copy and not copy.is_written:
        return True
    return bool(state_changes or unreadable or _to_save(snapshot) or _to_remember(snapshot, ending))


def require_data_folder(snapshot: Snapshot) -> None:
    if not writable(snapshot.settings.data_dir):
        raise SetupError(
            "not_writable",
            f"Cannot write to the data folder {snapshot.settings.data_dir}.",
            "Run as a user who may write there, or name another folder with --data-dir.",
        )


def record(snapshot: Snapshot, choice: Choice, ending: Ending, learned: Learned) -> list[str]:
    """Returns warnings."""
    settings = snapshot.settings
    learned = replace(learned, verdicts=_with_kept(learned, choice, ending))
    warnings = record_verdicts(snapshot, learned, ending.in_force)
    if _to_save(snapshot) or settings.saved.unreadable:
        with data_folder_locked(snapshot):
            warnings += storage.read(settings.saved.path, SavedProfile).write(SavedProfile(**_to_save(snapshot)))
    if copy := _bundle_copy(snapshot):
        copy.write()
    if remember := _to_remember(snapshot, ending):
        warnings += settings.remembered.write(Remembered(**remember))
    if "locks_copy" in remember:
        remove_copies(snapshot.environment.home, kept=remember["locks_copy"])
    return warnings


def record_verdicts(snapshot: Snapshot, learned: Learned, in_force: Verdict | None) -> list[str]:
    def changes(verdicts: Verdicts) -> dict[str, Any]:
        of_verdicts = verdicts.changes(learned.verdicts, in_force, learned.timed_out)
        return of_verdicts | verdicts.changes_of_blame(learned.fails_with)

    if not (changes(snapshot.verdicts) or snapshot.verdicts.file.unreadable):
        return []
    with data_folder_locked(snapshot):
        current = read_verdicts(snapshot.settings.data_dir)
        return current.file.write(GpuState.model_construct(**changes(current)))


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


def _with_kept(learned: Learned, choice: Choice, ending: Ending) -> list[Verdict]:
    """The verdict of a runtime that was kept says instead of which lock, and is the latest on its packages."""
    proof, main = ending.proof, choice.main and choice.main.candidate
    was_kept = ending.chosen.candidate.is_installed and ending.reason.code != "gpu_ok"
    if not (proof and main and was_kept):
        return list(learned.verdicts)
    if not learned.verdicts and proof.kept_instead_of == main.key.runtime:
        return []
    others = [verdict for verdict in learned.verdicts if verdict is not proof]
    return [*others, proof.model_copy(update={"kept_instead_of": main.key.runtime})]


def _to_save(snapshot: Snapshot) -> dict[str, Any]:
    """The options that were given, and are not saved yet."""
    changes = {}
    for name in ("profile", "placement", "fallback", "without", "autoload"):
        given = getattr(snapshot.options, name)
        value = list(given) if isinstance(given, tuple) else given
        if value is not None and snapshot.settings.saved.content.get(name) != value:
            changes[name] = value
    return changes


def _to_remember(snapshot: Snapshot, ending: Ending) -> dict[str, Any]:
    settings, home = snapshot.settings, snapshot.environment.home
    if not writable(home):
        return {}
    packages = dict(ending.chosen.parts[0].candidate.plan.packages)
    for package in ending.chosen.candidate.plan.remove if ending.chosen.base else ():
        packages.pop(package.name, None)
    wanted = {
        "locks": settings.locks_name,
        "data_dir": None if settings.data_dir == home else str(settings.data_dir),
        "ran_on_cpu": fingerprint(packages, snapshot.machine.python.version),
    }
    if settings.locks == settings.named_locks:  # otherwise the copy is in use
        copy = _bundle_copy(snapshot)
        wanted["locks_copy"] = copy.folder.name if copy else None
    return {name: value for name, value in wanted.items() if settings.remembered.content.get(name) != value}


def _bundle_copy(snapshot: Snapshot) -> BundleCopy | None:
    settings, home = snapshot.settings, snapshot.environment.home
    return BundleCopy(settings.locks, home) if settings.is_bundle and writable(home) else None
