"""Undoes a transaction that was not committed, whether this run or a killed one left it.

It needs no record of how far the swap came: a displaced file was moved if its backup exists, and a placed file is
ours if it still has the size and time that the journal gives. Whatever another installer has written since, stays.
"""

import csv
import glob
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plumbing.files import draft_of, make_folder, move, read_text
from .._plumbing.system import uninterrupted
from ..errors import SetupError
from ..packages import RUNTIMES, canonical

JOURNAL = "journal.json"
SCHEMA = 1
_COARSEST_CLOCK = 2_000_000_000  # nanoseconds; an archive or another file system rounds a file's time


@dataclass(frozen=True)
class _Swap:
    displaced: list[tuple[str, str]]  # (file, backup)
    placed: list[tuple[str, str]]  # (staged, file)
    folders: list[str]  # made for the placed files, outermost first
    identities: dict[str, tuple[int, int]]  # of the placed files; release 0.1.0 wrote none


def identity(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns


def leftovers(home: Path) -> list[Path]:
    """Transactions that are under way, or were cut short."""
    return sorted(home.glob("swap-*")) if os.path.isdir(home) else []


def half_done(home: Path) -> bool:
    return any((folder / JOURNAL).exists() for folder in leftovers(home))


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
            for swap in reversed(_read(path, str(folder.parent.parent))):
                _take_out(swap, path.stat().st_mtime_ns)
                _put_back(swap)
            path.unlink()
        except OSError as error:
            raise SetupError(
                "recovery_failed",
                f"Could not undo an unfinished change: {error}.",
                f"Clear that obstacle and run again. Keep {folder}: it holds the previous files.",
            ) from error
    # Windows cannot delete a DLL that a program has loaded. A later run tries again.
    shutil.rmtree(folder, ignore_errors=True)


def _read(path: Path, root: str) -> list[_Swap]:
    def absolute(relative: str) -> str:
        if (
            os.path.isabs(relative)
            or ".." in relative.replace("/", os.sep).split(os.sep)
            or b"\0" in os.fsencode(relative)
        ):
            raise ValueError
        return os.path.join(root, relative)

    def swap(entry: dict[str, Any]) -> _Swap:
        return _Swap(
            [(absolute(file), absolute(backup)) for file, backup in entry["displaced"]],
            [(absolute(staged), absolute(file)) for staged, file in entry["placed"]],
            [absolute(folder) for folder in entry["folders"]],
            {absolute(file): (int(size), int(time)) for file, (size, time) in entry.get("identities", {}).items()},
        )

    with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        journal = json.loads(read_text(path, megabytes=256))
        if journal["schema"] <= SCHEMA:
            return [swap(entry) for entry in journal["swaps"]]
    raise SetupError(
        "recovery_failed",
        f"{path} is damaged, or was written by a newer imprint-setup.",
        f"Upgrade imprint-setup; or delete {path.parent} and run `imprint-setup --repair`.",
    )


def _take_out(swap: _Swap, journal_time: int) -> None:
    backups = dict(swap.displaced)
    # Where the old file is still in its place, or is back in it, ours is not.
    vacated = [(staged, path) for staged, path in swap.placed if path not in backups or os.path.lexists(backups[path])]
    links = tuple(path + os.sep for path in backups if os.path.islink(path))
    ours = [
        path
        for staged, path in vacated
        if not path.startswith(links) and _is_as_placed(path, staged, swap.identities.get(path), journal_time)
    ]
    for path in dict.fromkeys([*compiled_files(ours), *ours]):
        os.unlink(path)
    for _, path in swap.placed:
        if os.path.lexists(draft_of(path)):  # a move to another file system was cut short
            os.unlink(draft_of(path))
    for folder in reversed(swap.folders):
        for empty in (os.path.join(folder, "__pycache__"), folder):
            with suppress(OSError):
                if not (empty + os.sep).startswith(links):
                    os.rmdir(empty)


def _is_as_placed(path: str, staged: str, placed: tuple[int, int] | None, journal_time: int) -> bool:
    if not os.path.lexists(path):
        return False
    size, time = identity(path)
    if placed is None:  # every staged file was written before the journal
        return not os.path.lexists(staged) and time <= journal_time
    is_rounded = time % 1_000_000 == 0 and abs(time - placed[1]) <= _COARSEST_CLOCK
    return size == placed[0] and (time == placed[1] or is_rounded)


def _put_back(swap: _Swap) -> None:
    superseded = _of_superseded_packages(swap)
    for path, backup in reversed(swap.displaced):
        if os.path.lexists(backup) and not os.path.lexists(path) and path not in superseded:
            make_folder(Path(path).parent)
            move(backup, path)


def _of_superseded_packages(swap: _Swap) -> set[str]:
    """The displaced files of each package that another installer has installed since."""
    displaced = dict(swap.displaced)
    files: set[str] = set()
    for path, backup in swap.displaced:
        info, name = os.path.split(path)
        if name != "RECORD" or not os.path.isfile(backup):
            continue
        site = os.path.dirname(info)
        records = glob.glob(os.path.join(glob.escape(site), "*.dist-info", "RECORD"))
        newer = [each for each in records if each not in displaced or os.path.lexists(displaced[each])]
        if any(_package_of(os.path.dirname(each)) == _package_of(info) for each in newer):
            with suppress(csv.Error), open(backup, encoding="utf-8", errors="replace", newline="") as record:
                files |= {os.path.normpath(os.path.join(site, row[0])) for row in csv.reader(record) if row}
            folders = {os.path.join(os.path.dirname(file), "__pycache__") for file in files}
            files |= {file for file in displaced if os.path.dirname(file) in folders or file.startswith(info + os.sep)}
    return files


def _package_of(info: str) -> str:
    name = canonical(os.path.basename(info).partition("-")[0])
    return RUNTIMES[0] if name in RUNTIMES else name  # both builds write one folder


def compiled_files(paths: Iterable[str]) -> list[str]:
    """The bytecode that Python has cached for these files."""
    stems: dict[str, set[str]] = {}
    for folder, name in map(os.path.split, paths):
        if name.endswith(".py"):
            stems.setdefault(os.path.join(folder, "__pycache__"), set()).add(name[:-3])
    return [
        os.path.join(cache, name)
        for cache in filter(os.path.isdir, stems)
        for name in os.listdir(cache)
        if name.partition(".")[0] in stems[cache]
    ]
