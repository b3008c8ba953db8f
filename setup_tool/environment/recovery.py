"""Undoes a transaction that was not committed, whether this run or a killed one left it.

It needs no record of how far the swap came: a displaced file was moved if its backup exists, and a placed file is
ours if it still has the size and time that the journal gives. Whatever another installer has written since, stays.
"""

import csv
import glob
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plumbing.files import (
    MARKER,
    compiled_files,
    draft_of,
    is_link,
    make_folder,
    move,
    prune,
    read_text,
    remove_emptied,
    share_like,
)
from .._plumbing.system import uninterrupted
from ..errors import SetupError
from ..packages import RUNTIMES, canonical
from .overlays import withdraw

SCHEMA = 1
_COARSEST_CLOCK = 2_000_000_000  # nanoseconds; an archive or another file system rounds a file's time
JOURNAL = "journal.json"


@dataclass(frozen=True)
class _Swap:
    displaced: list[tuple[str, str]]  # (file, backup)
    placed: list[tuple[str, str]]  # (staged, file)
    folders: list[str]  # made for the placed files, outermost first
    identities: dict[str, tuple[int, int]]  # of the placed files; release 0.1.0 wrote none
    rewritten: list[tuple[str, str | None]]  # (file, backup), with no backup for a file that was not there


def identity(path: str) -> tuple[int, int]:
    """The size and modification time, by which a placed file is recognised later."""
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns


def recover(home: Path) -> bool:
    """Undo what killed runs left; says whether there was anything. The caller must hold the file lock."""
    found = half_done(home)
    for folder in leftovers(home):
        undo(folder)
    return found


def undo(folder: Path) -> None:
    uninterrupted(lambda: _undo(folder))


def _undo(folder: Path) -> None:
    path = folder / JOURNAL
    if path.exists():
        try:
            journal_time = path.stat().st_mtime_ns
            for swap in reversed(_read(path, str(folder.parent.parent))):
                _restore_rewritten(swap)
                _take_out(swap, journal_time)
                _put_back(swap, journal_time)
            claim(folder)
            path.unlink()
        except OSError as error:
            raise SetupError(
                "recovery_failed",
                f"Could not undo an unfinished change: {error}.",
                f"Clear that obstacle and run again. Keep {folder}: it holds the previous files.",
            ) from error
    remove(folder)


def _read(path: Path, root: str) -> list[_Swap]:
    with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        journal = json.loads(read_text(path, megabytes=256))
        if journal["schema"] <= SCHEMA:
            return [_parse_swap(entry, root) for entry in journal["swaps"]]
    raise SetupError(
        "recovery_failed",
        f"{path} is damaged, or was written by a newer imprint-setup.",
        f"Upgrade imprint-setup; or delete {path.parent} and run `imprint-setup --repair`.",
    )


def _parse_swap(entry: dict[str, Any], root: str) -> _Swap:
    """One step of the journal, with its paths made absolute."""
    swap = _Swap(displaced=[], placed=[], folders=[], identities={}, rewritten=[])
    for file, backup in entry["displaced"]:
        swap.displaced.append((_absolute(root, file), _absolute(root, backup)))
    for staged, file in entry["placed"]:
        swap.placed.append((_absolute(root, staged), _absolute(root, file)))
    for folder in entry["folders"]:
        swap.folders.append(_absolute(root, folder))
    for file, (size, time) in entry.get("identities", {}).items():
        swap.identities[_absolute(root, file)] = (int(size), int(time))
    for file, backup in entry.get("rewritten", []):
        if backup:
            backup = _absolute(root, backup)
        swap.rewritten.append((_absolute(root, file), backup))
    return swap


def _absolute(root: str, relative: str) -> str:
    """Raises ValueError for a path that could lead out of `root`, or that no file can have."""
    if os.path.isabs(relative) or ".." in relative.replace("/", os.sep).split(os.sep):
        raise ValueError
    if b"\0" in os.fsencode(relative):
        raise ValueError
    return os.path.join(root, relative)


def _restore_rewritten(swap: _Swap) -> None:
    """Gives each rewritten file its old content, or deletes it if it is new."""
    for path, backup in reversed(swap.rewritten):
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


def _take_out(swap: _Swap, journal_time: int) -> None:
    """Deletes the files that the swap placed, with their bytecode, and the folders that it made for them."""
    backups = dict(swap.displaced)
    # A link that was to be displaced is in its place, so what lies behind it is not ours.
    links = tuple(path + os.sep for path in backups if os.path.islink(path))
    ours = []
    for staged, path in reversed(swap.placed):
        if path in backups and not os.path.lexists(backups[path]):
            continue  # the old file is still in its place, or is back in it, so ours is not
        if path.startswith(links):
            continue
        if _is_as_placed(path, staged, swap.identities.get(path), journal_time):
            ours.append(path)
    for path in dict.fromkeys([*compiled_files(ours), *ours]):
        os.unlink(path)
    _remove_drafts(swap)
    _remove_new_folders(swap, links)


def _remove_drafts(swap: _Swap) -> None:
    """A move to another file system leaves a draft if it is cut short."""
    displaced = [path for path, _ in swap.displaced]
    placed = [path for _, path in swap.placed]
    for path in displaced + placed:
        if os.path.lexists(draft_of(path)):
            os.unlink(draft_of(path))


def _remove_new_folders(swap: _Swap, links: tuple[str, ...]) -> None:
    """Removes only empty ones, and none that is behind one of the `links`."""
    for new_folder in reversed(swap.folders):
        for folder in (os.path.join(new_folder, "__pycache__"), new_folder):
            if (folder + os.sep).startswith(links):
                continue
            with suppress(OSError):
                os.rmdir(folder)


def _is_as_placed(path: str, staged: str, placed: tuple[int, int] | None, journal_time: int) -> bool:
    """Whether the file at `path` is the one that the swap put there. `placed` is its identity in the journal."""
    if not os.path.lexists(path):
        return False
    size, time = identity(path)
    if placed is None:  # every staged file was written before the journal
        return not os.path.lexists(staged) and time <= journal_time
    placed_size, placed_time = placed
    if size != placed_size:
        return False
    is_rounded = time % 1_000_000 == 0 and abs(time - placed_time) <= _COARSEST_CLOCK
    return time == placed_time or is_rounded


def _put_back(swap: _Swap, journal_time: int) -> None:
    """Restores the displaced files, except those of a package that another installer has installed since."""
    superseded: set[str] = set()
    for record, backup in swap.displaced:
        if os.path.basename(record) == "RECORD" and os.path.isfile(backup):
            info = os.path.dirname(record)
            if _is_installed_anew(info, swap, journal_time):
                superseded |= _displaced_files_of(info, backup, swap)
                _finish_removing(info, swap)
    for path, backup in reversed(swap.displaced):
        if os.path.lexists(backup) and not os.path.lexists(path) and path not in superseded:
            make_folder(Path(path).parent)
            move(backup, path)


def _is_installed_anew(info: str, swap: _Swap, journal_time: int) -> bool:
    """Whether another installer has installed this package since. Another build may have been there all along."""
    backups = dict(swap.displaced)
    for record in glob.glob(os.path.join(glob.escape(os.path.dirname(info)), "*.dist-info", "RECORD")):
        other = os.path.dirname(record)
        if _package_of(other) != _package_of(info):
            continue
        if record in backups:
            if os.path.lexists(backups[record]):  # so it is not the one that was there
                return True
        elif max(os.stat(record).st_mtime_ns, os.stat(other).st_mtime_ns) > journal_time:
            return True
    return False


def _displaced_files_of(info: str, record: str, swap: _Swap) -> set[str]:
    """The files that a package's RECORD lists, and its displaced bytecode and metadata."""
    files = _recorded_files(record, site=os.path.dirname(info))
    bytecode_folders = {os.path.join(os.path.dirname(file), "__pycache__") for file in files}
    for path, _ in swap.displaced:
        if os.path.dirname(path) in bytecode_folders or path.startswith(info + os.sep):
            files.add(path)
    return files


def _recorded_files(record: str, site: str) -> set[str]:
    """The paths that a RECORD lists, or none if it is not valid CSV."""
    try:
        with open(record, encoding="utf-8", errors="replace", newline="") as lines:
            return {os.path.normpath(os.path.join(site, row[0])) for row in csv.reader(lines) if row}
    except csv.Error:
        return set()


def _finish_removing(info: str, swap: _Swap) -> None:
    """Removes the dist-info folder of a package that is not put back. Installers fail on one that has no RECORD."""
    if os.path.exists(os.path.join(info, "RECORD")):  # the new package has the same version
        return
    metadata = [(path, backup) for path, backup in swap.displaced if path.startswith(info + os.sep)]
    for path, backup in metadata:
        if os.path.lexists(path):
            move(path, backup)
    prune({os.path.dirname(path) for path, _ in metadata}, keep=[os.path.dirname(info)])


def _package_of(info: str) -> str:
    name = canonical(os.path.basename(info).partition("-")[0])
    if name in RUNTIMES:  # both builds write one folder, so they count as one package
        return RUNTIMES[0]
    return name


def new_name(home: Path) -> Path:
    return home / f"swap-{os.urandom(3).hex()}"


def create(folder: Path) -> None:
    """Makes the folder, but never the environment itself: if that is gone, the user has deleted it."""
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        folder.mkdir()
        (folder / MARKER).touch()
        share_like(folder, folder.parent.stat())


def leftovers(home: Path) -> list[Path]:
    """The folders of transactions that are under way, or were cut short."""
    if not os.path.isdir(home):
        return []
    return sorted(filter(_is_ours, home.glob("swap-*")))


def half_done(home: Path) -> bool:
    return any((folder / JOURNAL).exists() for folder in leftovers(home))


def claim(folder: Path) -> None:
    """Earlier releases wrote no marker, and their journal is about to go."""
    with suppress(OSError):
        (folder / MARKER).touch()


def remove(folder: Path) -> None:
    """Deletes it, but for a bridge that a program has imported or a DLL that one has loaded.

    A later run tries again.
    """
    with suppress(OSError):
        for entry in sorted(folder.iterdir()):
            if entry.is_dir():
                if withdraw(entry):
                    shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != MARKER:
                entry.unlink()
        remove_emptied(folder)


def _is_ours(folder: Path) -> bool:
    try:
        entries = os.listdir(folder)
    except OSError:
        return False
    if is_link(folder):
        return False
    if MARKER in entries:
        return True
    # An earlier release wrote no marker. Its journal may be damaged, and that must not pass in silence.
    is_named_as_ours = bool(re.fullmatch("swap-[0-9a-f]{6}", folder.name))
    if JOURNAL in entries:
        return is_named_as_ours or _starts_as_our_journal(folder / JOURNAL)
    return is_named_as_ours and not entries


def _starts_as_our_journal(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(32).startswith(b'{"schema": 1, "swaps": ')
    return False
