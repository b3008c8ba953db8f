"""Changes an environment by renames, each of which is written down first, so that any run can undo them.

A transaction is a folder `swap-*` with the staged files, the displaced files and `journal.json`. Deleting the
journal commits it. One that was not committed is undone, last step first.

Undoing needs no record of how far the swap came: a displaced file was moved if its backup exists, and a placed file is
ours if it still has the size and time that the journal gives. Whatever another installer has written since, stays.

This file imports no third-party library: if we live in the environment, a killed swap may have moved that away.
"""

import csv
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._plumbing import files
from .._plumbing.files import MARKER, compiled_files, draft_of, make_folder, move
from .._plumbing.system import uninterrupted
from ..errors import SetupError, file_errors
from ..packages import RUNTIMES, canonical
from ..user_python.imprint_runtime.decision import IN_USE
from ..user_python.imprint_runtime.folders import entries, text_of

SCHEMA = 1
JOURNAL = "journal.json"
_COARSEST_CLOCK = 2_000_000_000  # nanoseconds; an archive or another file system rounds a file's time


class Transaction(AbstractContextManager["Transaction"]):
    """Leaving the `with` block undoes whatever was not committed."""

    def __init__(self, home: Path) -> None:
        self._root = str(home.parent)
        self._folder = home / f"swap-{os.urandom(3).hex()}"
        self._steps: list[dict[str, object]] = []
        self._folders_made = 0

    def __exit__(self, *_: object) -> None:
        self.undo()

    def new_folder(self) -> Path:
        """An empty folder beside the environment's records."""
        self._folders_made += 1
        folder = self._folder / str(self._folders_made)
        with file_errors(folder):
            if not self._folder.is_dir():
                self._folder.parent.mkdir(exist_ok=True)  # never the environment: if that is gone, the user deleted it
                make_folder(self._folder)
                (self._folder / MARKER).touch()
            make_folder(folder)
        return folder

    def swap(self, outgoing: Collection[str], incoming: Mapping[str, str], keep: Collection[str]) -> None:
        """Removes `outgoing` files and moves the staged `incoming` ones in. The folders in `keep` stay if empty."""
        backups = self.new_folder()
        links = tuple(path + os.sep for path in outgoing if os.path.islink(path))  # what is behind one is not ours
        displaced: dict[str, str] = {}
        # A package's RECORD is the first of its files to leave and the last to arrive, so it never lists a missing one.
        for path in sorted(dict.fromkeys([*outgoing, *incoming]), key=_rank, reverse=True):
            if files.is_file_or_link(path) and not path.startswith(links):
                displaced[path] = os.path.join(backups, str(len(displaced)))
        placed = [(incoming[path], path) for path in sorted(incoming, key=_rank)]
        parents = set(map(os.path.dirname, incoming))
        folders, identities = _missing(parents, links), {path: identity(staged) for staged, path in placed}
        self._write_down(displaced=displaced.items(), placed=placed, folders=folders, identities=identities)
        for path, backup in displaced.items():
            move(path, backup)
        # An empty folder would still import, as a namespace package, and pip would still list an empty dist-info.
        files.prune(set(map(os.path.dirname, displaced)), {*keep, *parents, self._root})
        for staged, path in placed:
            make_folder(Path(path).parent)
            files.share_like(staged, os.stat(os.path.dirname(path)))
            move(staged, path)

    def keep_for_undo(self, paths: Collection[Path]) -> None:
        """Backs up files that the caller replaces or deletes next. Programs read them, so they stay in place."""
        if not paths:
            return
        backups = self.new_folder()
        rewritten = []
        for number, path in enumerate(paths):
            backup = None
            if path.is_file():
                backup = backups / str(number)
                files.link_or_copy(path.resolve(), backup)
            rewritten.append((path, backup))
        self._write_down(rewritten=rewritten, folders=_missing(map(os.path.dirname, paths)))

    def commit(self) -> None:
        (self._folder / JOURNAL).unlink(missing_ok=True)
        self._steps = []

    def undo(self) -> None:
        uninterrupted(lambda: undo(self._folder))
        self._steps = []

    def _write_down(self, **entry: object) -> None:
        step = step_of({"displaced": [], "placed": [], **entry}, lambda path: os.path.relpath(path, self._root))
        self._steps.append(step._asdict())
        files.write_atomically(self._folder / JOURNAL, json.dumps({"schema": SCHEMA, "swaps": self._steps}).encode())


def _rank(path: str) -> tuple[bool, bool]:
    """A package's own files come first, then its metadata, and last its RECORD."""
    is_metadata = ".dist-info" in os.path.dirname(path)
    return is_metadata, is_metadata and os.path.basename(path) == "RECORD"


def _missing(folders: Iterable[str], leaving_links: tuple[str, ...] = ()) -> list[str]:
    """The folders to make so that these exist once the `leaving_links` are gone, outermost first."""
    missing = set()
    for folder in folders:
        while not os.path.isdir(folder) or (folder + os.sep).startswith(leaving_links):
            missing.add(folder)
            folder = os.path.dirname(folder)
    return sorted(missing)


class Step(NamedTuple):
    displaced: list[tuple[str, str]]  # (file, backup)
    placed: list[tuple[str, str]]  # (staged, file)
    folders: list[str]  # made for the placed files, outermost first
    identities: dict[str, tuple[int, int]]  # of the placed files; release 0.1.0 wrote none
    rewritten: list[tuple[str, str | None]]  # (file, backup), with no backup for a file that was not there


def step_of(entry: Mapping[str, Any], convert: Callable[[str], str]) -> Step:
    """An entry of the journal, each path converted. The stored ones are relative, so that a copy recovers itself."""
    return Step(
        displaced=[(convert(file), convert(backup)) for file, backup in entry["displaced"]],
        placed=[(convert(staged), convert(file)) for staged, file in entry["placed"]],
        folders=list(map(convert, entry["folders"])),
        identities={convert(file): (int(size), int(ns)) for file, (size, ns) in entry.get("identities", {}).items()},
        rewritten=[(convert(file), backup and convert(backup)) for file, backup in entry.get("rewritten", [])],
    )


def identity(path: str) -> tuple[int, int]:
    """The size and modification time, by which a placed file is recognised later."""
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns


def leftovers(home: Path) -> list[Path]:
    """The folders of transactions that are under way, or were cut short."""
    return sorted(filter(_is_ours, map(home.joinpath, entries(str(home)))))


def half_done(home: Path) -> bool:
    return any((folder / JOURNAL).exists() for folder in leftovers(home))


def recover(home: Path) -> bool:
    """Undoes what killed runs left, and says whether there was anything. The caller must hold the file lock."""
    found = half_done(home)
    for folder in leftovers(home):
        uninterrupted(partial(undo, folder))
    return found


def undo(folder: Path) -> None:
    """Follows the journal backwards, if there is one, and deletes the folder. It is safe to repeat."""
    journal = folder / JOURNAL
    try:
        if journal.exists():
            journal_time = journal.stat().st_mtime_ns
            for step in reversed(_read(journal)):
                _restore_rewritten(step)
                _take_out(step, journal_time)
                _put_back(step, journal_time)
            with suppress(OSError):  # earlier releases wrote no marker, and their journal is about to go
                (folder / MARKER).touch()
            journal.unlink()
    except OSError as error:
        fix = f"Clear that obstacle and run again. Keep {folder}: it holds the previous files."
        raise SetupError("recovery_failed", f"Could not undo an unfinished change: {error}.", fix) from error
    with suppress(OSError):  # what a program has imported or loaded waits for a later run
        for entry in sorted(folder.iterdir()):
            if entry.is_dir():
                if withdraw(entry):
                    shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != MARKER:
                entry.unlink()
        files.remove_emptied(folder)


def withdraw(overlay: Path) -> bool:
    """Deletes an overlay's marker, after which no program takes it. False while a program has imported it."""
    marker = overlay / IN_USE
    if sys.platform == "win32":
        with suppress(PermissionError):  # a program has it open
            marker.unlink(missing_ok=True)
        return not marker.exists()
    with suppress(FileNotFoundError), marker.open("rb+") as file:
        if lock_or_error(file):  # also if the file system has no locks, since then no one can tell
            return False
        marker.unlink()  # under the lock: a program that was waiting for it then finds no marker, and looks again
    return True


def lock_or_error(file: BinaryIO, *, shared: bool = False) -> OSError | None:
    """Returns the error, if any: another process has the lock, or it is a network file system that has none."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error
    return None


def _is_ours(folder: Path) -> bool:
    if not folder.name.startswith("swap-") or files.is_link(folder):
        return False
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    # An earlier release wrote no marker. Its journal may be damaged, and that must not pass in silence.
    if re.fullmatch("swap-[0-9a-f]{6}", folder.name) and (JOURNAL in names or not names):
        return True
    return MARKER in names


def _read(journal: Path) -> list[Step]:
    def absolute(path: str) -> str:
        if os.path.isabs(path) or ".." in Path(path).parts or b"\0" in os.fsencode(path):
            raise ValueError("it could lead out of the environment, or no file can have it")
        return os.path.join(journal.parents[2], path)

    with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        content = json.loads(files.read_text(journal, megabytes=256))
        if content["schema"] <= SCHEMA:
            return [step_of(entry, absolute) for entry in content["swaps"]]
    fix = f"Upgrade imprint-setup; or delete {journal.parent} and run `imprint-setup --repair`."
    raise SetupError("recovery_failed", f"{journal} is damaged, or was written by a newer imprint-setup.", fix)


def _restore_rewritten(step: Step) -> None:
    """Gives each rewritten file its old content, or deletes it if it is new."""
    for path, backup in reversed(step.rewritten):
        target = os.path.realpath(path)  # a file that is a link was written through it
        stale = [draft_of(target), *compiled_files([path])]
        if not backup:
            stale.append(path)
        elif os.path.lexists(backup):
            make_folder(Path(target).parent)
            move(backup, target)
            stale.append(backup)  # renaming does nothing where both are one file
        for file in filter(os.path.isfile, stale):
            os.unlink(file)


def _take_out(step: Step, journal_time: int) -> None:
    """Deletes the files that the step placed, with their bytecode, and the folders that it made, if they are empty."""
    backups = dict(step.displaced)
    # A link that was to be displaced is in its place, so what lies behind it is not ours.
    links = tuple(path + os.sep for path in backups if os.path.islink(path))
    ours = []
    for staged, path in reversed(step.placed):
        is_the_old_file = path in backups and not os.path.lexists(backups[path])  # still in its place, or back in it
        if is_the_old_file or path.startswith(links) or not os.path.lexists(path):
            continue
        if _is_as_placed(path, staged, step.identities.get(path), journal_time):
            ours.append(path)
    # A move to another file system leaves a draft if it is cut short.
    drafts = filter(os.path.lexists, map(draft_of, [*backups, *dict(step.placed).values()]))
    for path in dict.fromkeys([*compiled_files(ours), *ours, *drafts]):
        os.unlink(path)
    for new_folder in reversed(step.folders):
        for folder in (os.path.join(new_folder, "__pycache__"), new_folder):
            if not (folder + os.sep).startswith(links):
                with suppress(OSError):
                    os.rmdir(folder)


def _is_as_placed(path: str, staged: str, placed: tuple[int, int] | None, journal_time: int) -> bool:
    """Whether the file at `path` is the one that the step put there. `placed` is its identity in the journal."""
    size, time = identity(path)
    if placed is None:  # every staged file was written before the journal
        return not os.path.lexists(staged) and time <= journal_time
    placed_size, placed_time = placed
    is_rounded = time % 1_000_000 == 0 and abs(time - placed_time) <= _COARSEST_CLOCK
    return size == placed_size and (time == placed_time or is_rounded)


def _put_back(step: Step, journal_time: int) -> None:
    """Restores the displaced files, except those of a package that another installer has installed since."""
    backups = dict(step.displaced)
    superseded: set[str] = set()
    for path, backup in step.displaced:
        info, name = os.path.split(path)
        if name == "RECORD" and os.path.isfile(backup) and _is_installed_anew(Path(info), backups, journal_time):
            superseded |= _give_up(info, backups)
    for path, backup in reversed(step.displaced):
        if os.path.lexists(backup) and not os.path.lexists(path) and path not in superseded:
            make_folder(Path(path).parent)
            move(backup, path)


def _is_installed_anew(info: Path, backups: Mapping[str, str], journal_time: int) -> bool:
    """Whether another installer has installed this package since. Another build may have been there all along."""
    for record in info.parent.glob("*.dist-info/RECORD"):
        names = {canonical(folder.name.partition("-")[0]) for folder in (info, record.parent)}
        if len(names) > 1 and names != set(RUNTIMES):  # both builds write one folder, so they count as one package
            continue
        if str(record) in backups:
            if os.path.lexists(backups[str(record)]):  # so it is not the one that was there
                return True
        elif max(record.stat().st_mtime_ns, record.parent.stat().st_mtime_ns) > journal_time:
            return True
    return False


def _give_up(info: str, backups: Mapping[str, str]) -> set[str]:
    """Finishes removing a package, and returns the files that stay away: its own, their bytecode and its metadata."""
    site, record = os.path.dirname(info), os.path.join(info, "RECORD")
    recorded = set()
    with suppress(csv.Error):
        for row in filter(None, csv.reader(text_of(backups[record]).splitlines())):
            recorded.add(os.path.normpath(os.path.join(site, row[0])))
    bytecode_folders = {os.path.join(os.path.dirname(file), "__pycache__") for file in recorded}
    bytecode = [path for path in backups if os.path.dirname(path) in bytecode_folders]
    metadata = [path for path in backups if path.startswith(info + os.sep)]
    if not os.path.exists(record):  # installers fail on a dist-info folder that has none
        for path in filter(os.path.lexists, metadata):
            move(path, backups[path])
        files.prune(map(os.path.dirname, metadata), keep=[site])
    return {*recorded, *bytecode, *metadata}
