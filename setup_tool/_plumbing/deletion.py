"""Deletes the files that a record lists, and nothing else that lies among them."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from .files import draft_of, is_link

# The first file in a temporary folder of ours and the last to go, so that a later run knows whose the folder is.
MARKER = "made-by-imprint-setup"


def listed_files(folder: Path, names: Iterable[str]) -> list[str]:
    """The paths of these names, without those that `..` or a link would put outside the folder."""
    real_folder = os.path.realpath(folder)
    is_inside: dict[str, bool] = {}
    paths = []
    for name in names:
        if "\0" in name:
            continue
        path = os.path.normpath(os.path.join(folder, name))
        parent = os.path.dirname(path)
        if parent not in is_inside:
            is_inside[parent] = Path(os.path.realpath(parent)).is_relative_to(real_folder)
        if is_inside[parent]:
            paths.append(path)
    return paths


def delete_listed(folder: Path, files: Sequence[str], records: Sequence[str] = ()) -> None:
    """Deletes the files, then the folders that this leaves empty, up to `folder` itself.

    Raises the first error, after going on past it. The `records` that list the files go only once all of those have, so
    that a later run can finish the work.
    """
    errors = _delete(files) or _delete(records)
    prune({str(folder), *map(os.path.dirname, [*files, *records])}, keep=[str(folder.parent)])
    if errors:
        raise errors[0]


def _delete(files: Sequence[str]) -> list[OSError]:
    errors = []
    for path in files:
        for each in filter(is_file_or_link, (draft_of(path), path)):
            try:
                Path(each).unlink(missing_ok=True)
            except OSError as error:
                errors.append(error)
    return errors


def prune(folders: Iterable[str], keep: Collection[str]) -> None:
    """Removes those that are empty, and then their parents, short of the ones to `keep`."""
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            while folder not in keep and not is_link(folder):
                with suppress(FileNotFoundError):
                    os.rmdir(folder)
                folder = os.path.dirname(folder)


def remove_emptied(folder: Path) -> None:
    """A temporary folder, with its marker. If anything else is left in it, the marker stays and this raises OSError."""
    if os.listdir(folder) == [MARKER]:
        (folder / MARKER).unlink()
    folder.rmdir()


def is_file_or_link(path: str) -> bool:
    return os.path.isfile(path) or os.path.islink(path)


def size_of(files: Iterable[str]) -> int:
    """The bytes that deleting them frees. A file that has another hard link frees none."""
    size = 0
    for path in files:
        with suppress(OSError):
            status = os.lstat(path)
            if status.st_nlink == 1:
                size += status.st_size
    return size
