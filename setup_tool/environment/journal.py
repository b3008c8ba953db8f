"""Changes an environment by renames, each of which is written down first, so that any run can undo them.

A transaction is a folder `swap-*` with the staged files, the displaced files and `journal.json`. Deleting the
journal commits it. `recovery.py` undoes one that was not committed, last step first.
"""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from .._plumbing import files
from .._plumbing.files import MARKER, make_folder, move
from .._plumbing.system import uninterrupted
from ..errors import file_errors
from .recovery import JOURNAL, SCHEMA, identity, step_of, undo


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
