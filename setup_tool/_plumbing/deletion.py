"""Deletes the files that a record lists, and nothing else that lies among them."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from .files import draft_of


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


def delete_listed(folder: Path, files: list[str]) -> None:
    """In order, each with its draft. Then the folders that this leaves empty, up to `folder` itself.

    It stops at the first failure. So a record that comes last outlives what it lists, and a later run can go on.
    """
    for path in files:
        for each in (draft_of(path), path):
            if is_file_or_link(each):
                with suppress(FileNotFoundError):
                    os.unlink(each)
    prune({str(folder), *map(os.path.dirname, files)}, keep=[str(folder.parent)])


def prune(folders: Iterable[str], keep: Collection[str]) -> None:
    """Removes those that are empty, and then their parents, short of the ones to `keep`."""
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            while folder not in keep and not os.path.islink(folder):
                with suppress(FileNotFoundError):
                    os.rmdir(folder)
                folder = os.path.dirname(folder)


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
