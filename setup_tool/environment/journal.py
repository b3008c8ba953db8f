"""Changes an environment by renames, each of which is written down first, so that any run can undo them.

A transaction is a folder `swap-*` with the staged files, the displaced files and `journal.json`. Deleting the
journal commits it. `recovery.py` undoes one that was not committed, last step first.
"""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Self

from .._plumbing.deletion import is_file_or_link, prune
from .._plumbing.files import link_or_copy, make_folder, move, share_like, write_atomically
from ..errors import file_errors
from . import swap_folder
from .recovery import SCHEMA, identity, undo
from .swap_folder import JOURNAL


class Transaction:
    """Leaving the `with` block undoes whatever was not committed."""

    def __init__(self, home: Path) -> None:
        self._root = str(home.parent)
        self._folder = swap_folder.new_name(home)
        self._steps: list[dict[str, object]] = []
        self._folders_made = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def new_folder(self) -> Path:
        """An empty folder beside the environment's records."""
        self._folders_made += 1
        folder = self._folder / str(self._folders_made)
        with file_errors(folder):
            swap_folder.create(self._folder)
            make_folder(folder)
        return folder

    def swap(self, outgoing: Iterable[str], incoming: Mapping[str, str], keep: Collection[str]) -> None:
        """Remove `outgoing` files and move the staged `incoming` ones in. The folders in `keep` stay if empty."""
        backups = self.new_folder()
        outgoing = list(outgoing)
        links = tuple(path + os.sep for path in outgoing if os.path.islink(path))  # what is behind one is not ours
        present = filter(is_file_or_link, dict.fromkeys([*outgoing, *incoming]))
        # A package's RECORD is the first of its files to leave and the last to arrive, so it never lists a missing one.
        leaving = sorted((path for path in present if not path.startswith(links)), key=_rank, reverse=True)
        arriving = sorted(incoming, key=_rank)
        displaced = [(path, os.path.join(backups, str(number))) for number, path in enumerate(leaving)]
        parents = {os.path.dirname(path) for path in incoming}
        with file_errors(self._root):
            self._write_down(
                displaced=[(self._relative(path), self._relative(backup)) for path, backup in displaced],
                placed=[(self._relative(incoming[path]), self._relative(path)) for path in arriving],
                folders=[self._relative(folder) for folder in _missing_folders(parents, links)],
                identities={self._relative(path): identity(staged) for path, staged in incoming.items()},
            )
            for path, backup in displaced:
                move(path, backup)
            # An empty folder would still import, as a namespace package, and pip would still list an empty dist-info.
            prune({os.path.dirname(path) for path in leaving}, {*keep, *parents, self._root})
            for folder in parents:
                make_folder(Path(folder))
            for path in arriving:
                share_like(incoming[path], os.stat(os.path.dirname(path)))
                move(incoming[path], path)

    def keep_for_undo(self, files: Collection[Path]) -> None:
        """For files that programs read, which the caller replaces or deletes next. Undoing never leaves one missing."""
        if not files:
            return
        backups = self.new_folder()
        rewritten: list[tuple[str, str | None]] = []
        with file_errors(self._root):
            for number, path in enumerate(files):
                backup = None
                if path.is_file():
                    link_or_copy(path.resolve(), backups / str(number))
                    backup = self._relative(str(backups / str(number)))
                rewritten.append((self._relative(str(path)), backup))
            new_folders = _missing_folders({str(path.parent) for path in files}, ())
            self._write_down(rewritten=rewritten, folders=[self._relative(folder) for folder in new_folders])

    def commit(self) -> None:
        with file_errors(self._folder):
            (self._folder / JOURNAL).unlink(missing_ok=True)
        self._steps = []

    def undo(self) -> None:
        undo(self._folder)
        self._steps = []

    def _write_down(self, **step: object) -> None:
        self._steps.append({"displaced": [], "placed": [], **step})
        write_atomically(self._folder / JOURNAL, json.dumps({"schema": SCHEMA, "swaps": self._steps}).encode())

    def _relative(self, path: str) -> str:
        """So that a copy of the environment recovers itself and not the original."""
        inside = path.removeprefix(self._root + os.sep)
        return inside if inside != path else os.path.relpath(path, self._root)


def _rank(path: str) -> int:
    """0 for a package's own file, 1 for its metadata, and 2 for its RECORD."""
    folder, name = os.path.split(path)
    if ".dist-info" not in folder:
        return 0
    return 2 if name == "RECORD" else 1


def _missing_folders(parents: Iterable[str], leaving_links: tuple[str, ...]) -> list[str]:
    """Outermost first."""
    missing = set()
    for folder in parents:
        while not os.path.isdir(folder) or (folder + os.sep).startswith(leaving_links):
            missing.add(folder)
            folder = os.path.dirname(folder)
    return sorted(missing)
