"""The folder `swap-*` in which a transaction keeps its staged files, its backups and its journal."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from .._plumbing.deletion import MARKER, remove_emptied
from .._plumbing.files import is_link, share_like
from .in_use import withdraw

JOURNAL = "journal.json"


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
