"""Changes an environment by renames, each of which is written down first, so that any run can undo them.

A transaction is a folder `swap-*` with the staged files, the displaced files and `journal.json`. Deleting the
journal commits it. `recovery.py` undoes one that was not committed, last step first.
"""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Self

from .._plumbing.files import is_file_or_link, link_or_copy, make_folder, move, prune, share_like, write_atomically
from ..errors import file_errors
from . import recovery
from .recovery import JOURNAL, SCHEMA, identity, undo


class Transaction:
    """Leaving the `with` block undoes whatever was not committed."""

    def __init__(self, home: Path) -> None:
        self._root = str(home.parent)
        self._folder = recovery.new_name(home)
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
            recovery.create(self._folder)
            make_folder(folder)
        return folder

    def swap(self, outgoing: Iterable[str], incoming: Mapping[str, str], keep: Collection[str]) -> None:
        """Remove `outgoing` files and move the staged `incoming` ones in. The folders in `keep` stay if empty."""
        backup_folder = self.new_folder()
        outgoing = list(outgoing)
        links = tuple(path + os.sep for path in outgoing if os.path.islink(path))  # what is behind one is not ours
        # A package's RECORD is the first of its files to leave and the last to arrive, so it never lists a missing one.
        leaving = sorted(_existing_files([*outgoing, *incoming], links), key=_rank, reverse=True)
        arriving = sorted(incoming, key=_rank)
        displaced = []
        for number, path in enumerate(leaving):
            displaced.append((path, os.path.join(backup_folder, str(number))))
        placed = [(incoming[path], path) for path in arriving]
        parents = {os.path.dirname(path) for path in incoming}
        with file_errors(self._root):
            self._write_down(
                displaced=self._relative_moves(displaced),
                placed=self._relative_moves(placed),
                folders=self._folders_to_make(parents, links),
                identities=self._identities(incoming),
            )
            for path, backup in displaced:
                move(path, backup)
            # An empty folder would still import, as a namespace package, and pip would still list an empty dist-info.
            prune({os.path.dirname(path) for path in leaving}, {*keep, *parents, self._root})
            for folder in parents:
                make_folder(Path(folder))
            for staged, path in placed:
                share_like(staged, os.stat(os.path.dirname(path)))
                move(staged, path)

    def keep_for_undo(self, files: Collection[Path]) -> None:
        """Backs up files that the caller replaces or deletes next.

        Programs read them, so they stay in place, and undoing never leaves one missing.
        """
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
            parents = {str(path.parent) for path in files}
            self._write_down(rewritten=rewritten, folders=self._folders_to_make(parents, ()))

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

    def _relative_moves(self, moves: list[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(self._relative(source), self._relative(destination)) for source, destination in moves]

    def _folders_to_make(self, parents: Iterable[str], leaving_links: tuple[str, ...]) -> list[str]:
        return [self._relative(folder) for folder in _missing_folders(parents, leaving_links)]

    def _identities(self, incoming: Mapping[str, str]) -> dict[str, tuple[int, int]]:
        """The size and time of each staged file, by the path that it will have."""
        return {self._relative(path): identity(staged) for path, staged in incoming.items()}

    def _relative(self, path: str) -> str:
        """The journal's paths are relative, so that a copy of the environment recovers itself and not the original."""
        prefix = self._root + os.sep
        if path.startswith(prefix):
            return path.removeprefix(prefix)
        return os.path.relpath(path, self._root)


def _existing_files(paths: Iterable[str], leaving_links: tuple[str, ...]) -> list[str]:
    """Those that are files or links, each once, except what is behind one of the `leaving_links`."""
    existing = []
    for path in dict.fromkeys(paths):
        if is_file_or_link(path) and not path.startswith(leaving_links):
            existing.append(path)
    return existing


def _rank(path: str) -> int:
    """0 for a package's own file, 1 for its metadata, and 2 for its RECORD."""
    folder, name = os.path.split(path)
    if ".dist-info" not in folder:
        return 0
    if name != "RECORD":
        return 1
    return 2


def _missing_folders(parents: Iterable[str], leaving_links: tuple[str, ...]) -> list[str]:
    """The folders to make so that `parents` exist once the `leaving_links` are gone, outermost first."""
    missing = set()
    for folder in parents:
        while not os.path.isdir(folder) or (folder + os.sep).startswith(leaving_links):
            missing.add(folder)
            folder = os.path.dirname(folder)
    return sorted(missing)
