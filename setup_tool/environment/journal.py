"""Changes an environment by renames, each of which is written down first, so that any run can undo them.

A transaction is a folder `swap-*` with the staged files, the displaced files and `journal.json`. Deleting the
journal commits it. `recovery.py` undoes one that was not committed.
"""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from .._plumbing.files import make_folder, move, share_like, write_atomically
from ..errors import file_errors
from .recovery import JOURNAL, SCHEMA, identity, undo


class Transaction:
    """Leaving the `with` block undoes whatever was not committed."""

    def __init__(self, home: Path) -> None:
        self._root = str(home.parent)
        self._folder = home / f"swap-{os.urandom(3).hex()}"
        self._swaps: list[dict[str, object]] = []
        self._folders_made = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        undo(self._folder)

    def new_folder(self) -> Path:
        """An empty folder beside the environment's records."""
        self._folders_made += 1
        folder = self._folder / str(self._folders_made)
        with file_errors(folder):
            make_folder(folder)
        return folder

    def swap(self, outgoing: Iterable[str], incoming: Mapping[str, str], keep: Collection[str]) -> None:
        """Remove `outgoing` files and move the staged `incoming` ones in. The folders in `keep` stay if empty."""
        backups = self.new_folder()
        outgoing = list(outgoing)
        links = tuple(path + os.sep for path in outgoing if os.path.islink(path))  # what is behind one is not ours
        present = [path for path in dict.fromkeys([*outgoing, *incoming]) if _is_file(path)]
        leaving = [path for path in present if not path.startswith(links)]
        displaced = [(path, os.path.join(backups, str(number))) for number, path in enumerate(leaving)]
        parents = {os.path.dirname(path) for path in incoming}
        new_folders = _missing_folders(parents, links)
        with file_errors(self._root):
            # Relative paths, so that a copy of the environment recovers itself and not the original.
            self._swaps.append(
                {
                    "displaced": [(self._relative(path), self._relative(backup)) for path, backup in displaced],
                    "placed": [(self._relative(staged), self._relative(path)) for path, staged in incoming.items()],
                    "folders": [self._relative(folder) for folder in new_folders],
                    "identities": {self._relative(path): identity(staged) for path, staged in incoming.items()},
                }
            )
            write_atomically(self._folder / JOURNAL, json.dumps({"schema": SCHEMA, "swaps": self._swaps}).encode())
            for path, backup in displaced:
                move(path, backup)
            _prune({os.path.dirname(path) for path in leaving}, {*keep, *parents, self._root})
            for folder in parents:
                make_folder(Path(folder))
            for path, staged in incoming.items():
                share_like(staged, os.stat(os.path.dirname(path)))
                move(staged, path)

    def commit(self) -> None:
        with file_errors(self._folder):
            (self._folder / JOURNAL).unlink(missing_ok=True)
        self._swaps = []

    def _relative(self, path: str) -> str:
        inside = path.removeprefix(self._root + os.sep)
        return inside if inside != path else os.path.relpath(path, self._root)


def _is_file(path: str) -> bool:
    return os.path.isfile(path) or os.path.islink(path)


def _missing_folders(parents: Iterable[str], leaving_links: tuple[str, ...]) -> list[str]:
    """Outermost first."""
    missing = set()
    for folder in parents:
        while not os.path.isdir(folder) or (folder + os.sep).startswith(leaving_links):
            missing.add(folder)
            folder = os.path.dirname(folder)
    return sorted(missing)


def _prune(folders: Iterable[str], keep: Collection[str]) -> None:
    """An empty folder would still import, as a namespace package, and pip would still list an empty dist-info."""
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            while folder not in keep and not os.path.islink(folder):
                os.rmdir(folder)
                folder = os.path.dirname(folder)
