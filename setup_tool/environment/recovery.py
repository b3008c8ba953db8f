"""Undoes a transaction that was not committed, whether this run or a killed one left it.

It needs no record of how far the swap came: a displaced file was moved if its backup exists, and a placed file is
ours if it still has the size and time that the journal gives. Whatever another installer has written since, stays.

It imports no third-party library: if we live in the environment, a killed swap may have moved that away.
"""

import csv
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._plumbing import files
from .._plumbing.files import MARKER, compiled_files, draft_of, make_folder, move
from .._plumbing.system import uninterrupted
from ..errors import SetupError
from ..packages import RUNTIMES, canonical
from ..user_python.imprint_runtime.decision import IN_USE
from ..user_python.imprint_runtime.folders import entries, text_of

SCHEMA = 1
JOURNAL = "journal.json"
_COARSEST_CLOCK = 2_000_000_000  # nanoseconds; an archive or another file system rounds a file's time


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
        if try_to_lock(file):  # also if the file system has no locks, since then no one can tell
            return False
        marker.unlink()  # under the lock: a program that was waiting for it then finds no marker, and looks again
    return True


def try_to_lock(file: BinaryIO, *, shared: bool = False) -> OSError | None:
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
    is_readable = os.path.isfile(folder / JOURNAL)
    return MARKER in names or (is_readable and text_of(str(folder), JOURNAL).startswith('{"schema": 1, "swaps": '))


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
