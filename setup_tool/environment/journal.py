"""Changes an environment by renames, each of which is written down first, so that any run can undo them.

A transaction is a folder `swap-*` with the staged files, the displaced files and `journal.json`. Deleting the
journal commits it. Undoing needs no record of how far it came: a displaced file was moved if its backup
exists, and a staged file was moved if it is gone.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from ..errors import SetupError, file_errors
from ..storage import SCHEMA, rename, write_atomically

_JOURNAL = "journal.json"


class _Swap(msgspec.Struct, frozen=True):
    """Paths are relative to the environment, so that a copy of it recovers itself and not the original."""

    displaced: list[tuple[str, str]]  # (file, backup)
    placed: list[tuple[str, str]]  # (staged, file)
    folders: list[str]  # made for the placed files, outermost first


class _Journal(msgspec.Struct, frozen=True):
    schema: int
    swaps: list[_Swap]


class Transaction:
    """Leaving the `with` block undoes whatever was not committed."""

    def __init__(self, home: Path) -> None:
        self._root = str(home.parent)
        self._folder = home / f"swap-{os.urandom(3).hex()}"
        self._swaps: list[_Swap] = []
        self._folders_made = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def new_folder(self) -> Path:
        """An empty folder on the environment's file system."""
        self._folders_made += 1
        folder = self._folder / str(self._folders_made)
        with file_errors(folder):
            folder.mkdir(parents=True)
        return folder

    def swap(self, outgoing: Iterable[str], incoming: Mapping[str, str], keep: Collection[str]) -> None:
        """Remove `outgoing` files and rename the staged `incoming` ones. The folders in `keep` stay if empty."""
        backups = self.new_folder()
        leaving = [path for path in dict.fromkeys([*outgoing, *incoming]) if _is_file(path)]
        displaced = [(path, os.path.join(backups, str(number))) for number, path in enumerate(leaving)]
        parents = {os.path.dirname(path) for path in incoming}
        new_folders = {str(p) for each in parents for p in (Path(each), *Path(each).parents) if not p.is_dir()}
        self._swaps.append(
            _Swap(
                [(self._relative(path), self._relative(backup)) for path, backup in displaced],
                [(self._relative(staged), self._relative(path)) for path, staged in incoming.items()],
                sorted(map(self._relative, new_folders)),
            )
        )
        journal = msgspec.to_builtins(_Journal(SCHEMA, self._swaps))
        write_atomically(self._folder / _JOURNAL, json.dumps(journal))
        with file_errors(self._root):
            for path, backup in displaced:
                rename(path, backup)
            _prune({os.path.dirname(path) for path in leaving}, {*keep, *parents, self._root})
            for folder in parents:
                os.makedirs(folder, exist_ok=True)
            for path, staged in incoming.items():
                rename(staged, path)

    def commit(self) -> None:
        with file_errors(self._folder):
            (self._folder / _JOURNAL).unlink(missing_ok=True)
        self.undo()

    def undo(self) -> None:
        self._swaps = []
        _undo(self._folder)

    def _relative(self, path: str) -> str:
        inside = path.removeprefix(self._root + os.sep)
        return inside if inside != path else os.path.relpath(path, self._root)


def leftovers(home: Path) -> list[Path]:
    """Transactions that are under way, or were cut short."""
    return sorted(home.glob("swap-*")) if os.path.isdir(home) else []


def half_done(home: Path) -> bool:
    return any((folder / _JOURNAL).exists() for folder in leftovers(home))


def recover(home: Path) -> bool:
    """Undo what killed runs left; says whether there was anything. The caller must hold the turn."""
    found = half_done(home)
    for folder in leftovers(home):
        _undo(folder)
    return found


def _undo(folder: Path) -> None:
    path = folder / _JOURNAL
    if path.exists():
        try:
            for swap in reversed(_read(path).swaps):
                _reverse(swap, str(folder.parent.parent))
            path.unlink()
        except OSError as error:
            raise SetupError(
                "recovery_failed",
                f"Could not undo an unfinished change: {error}.",
                f"Clear that obstacle and run again. Keep {folder}: it holds the previous files.",
            ) from error
    # Windows cannot delete a DLL that a program has loaded. A later run tries again.
    shutil.rmtree(folder, ignore_errors=True)


def _read(path: Path) -> _Journal:
    with suppress(ValueError, msgspec.ValidationError):
        journal = msgspec.convert(json.loads(path.read_bytes()), _Journal)
        paths = [p for swap in journal.swaps for pair in (*swap.displaced, *swap.placed, swap.folders) for p in pair]
        if journal.schema <= SCHEMA and not any(os.path.isabs(p) or ".." in p.split(os.sep) for p in paths):
            return journal
    raise SetupError(
        "recovery_failed",
        f"{path} is damaged, or was written by a newer imprint-setup.",
        f"Upgrade imprint-setup; or delete {path.parent} and run `imprint-setup --repair`.",
    )


def _reverse(swap: _Swap, root: str) -> None:
    for staged, path in ((os.path.join(root, a), os.path.join(root, b)) for a, b in swap.placed):
        if os.path.lexists(staged):
            continue
        for compiled in compiled_files([path]):
            os.unlink(compiled)
        if _is_file(path):
            rename(path, staged)
        else:  # someone removed it; a second recovery must not take the restored file for ours
            Path(staged).touch()
    for folder in reversed(swap.folders):
        for empty in (os.path.join(root, folder, "__pycache__"), os.path.join(root, folder)):
            with suppress(OSError):
                os.rmdir(empty)
    for path, backup in ((os.path.join(root, a), os.path.join(root, b)) for a, b in swap.displaced):
        if os.path.lexists(backup):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            rename(backup, path)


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


def _is_file(path: str) -> bool:
    return os.path.isfile(path) or os.path.islink(path)


def _prune(folders: Iterable[str], keep: Collection[str]) -> None:
    """An empty folder would still import, as a namespace package, and pip would still list an empty dist-info."""
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            while folder not in keep:
                os.rmdir(folder)
                folder = os.path.dirname(folder)
