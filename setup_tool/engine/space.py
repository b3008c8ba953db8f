"""How much disk a download takes, and whether that is free."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._plumbing.files import nearest_existing
from .._plumbing.words import amount, listed
from ..errors import SetupError
from ..lockfile.lock import Pin

if TYPE_CHECKING:
    from ..wheels.fetch import Wanted

_SMALL_WHEEL = 30e6  # bytes


def space_needed(
    wanted: Sequence["Wanted"], to_keep: Sequence[Pin], cache: Path, home: Path, always_links: bool
) -> dict[Path, float]:
    """The bytes that each folder grows by.

    A wheel `to_keep` is unpacked in the cache, and on the same disk the environment only links to its files.
    """
    links = always_links or _disk_of(cache) == _disk_of(home)
    needs = {cache: 0.0, home: 0.0}
    for each in wanted:
        unpacked = _unpacked_size(each.size or 0)
        needs[cache] += each.to_download or 0
        if each.pin in to_keep:
            needs[cache] += unpacked
        if not (each.pin in to_keep and links):
            needs[home] += unpacked
    return needs


def require_space(needs: Mapping[Path, float]) -> None:
    folders_by_disk: dict[int, list[Path]] = {}
    for folder, size in needs.items():
        if size:
            folders_by_disk.setdefault(_disk_of(folder), []).append(folder)

    for folders in folders_by_disk.values():
        needed = sum(needs[folder] for folder in folders)
        free = shutil.disk_usage(nearest_existing(folders[0])).free
        if needed > free:
            raise SetupError(
                "disk_full",
                f"This needs about {amount(needed)} in {listed(folders)}, and {amount(free)} is free.",
                "Free some space, or put the cache (--cache-dir) or the environment (--venv) on another disk.",
            )


def _unpacked_size(wheel: int) -> float:
    """The GPU lock is 1.52 GB of wheels and 2.4 GB of files. Small wheels, such as numpy's, grow more."""
    if wheel < _SMALL_WHEEL:
        return wheel * 3
    return wheel * 1.7


def _disk_of(folder: Path) -> int:
    return os.stat(nearest_existing(folder)).st_dev
