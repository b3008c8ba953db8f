"""Lists the files to delete when packages are removed or replaced. We touch only what we can account for."""

import os
import re
from collections.abc import Collection, Sequence
from functools import cache

from ..._plumbing.files import compiled_files, files_under
from ...environment.inventory import Distribution, Inventory
from ...environment.locate import Environment
from ...errors import SetupError
from ...packages import nvidia_library
from ...user_python.imprint_runtime.folders import entries

_BUILD_BINARY = re.compile(r"(lib)?onnxruntime_(providers_(cuda|tensorrt)|pybind11_state.*)\.(so|dll|pyd)")


class _Boundary:
    """Tells whether a path is in the environment's own folders."""

    def __init__(self, environment: Environment) -> None:
        self._realpath = cache(os.path.realpath)
        folders = [str(environment.home.parent), *environment.python.own_sites]
        self._as_written = tuple(folder + os.sep for folder in folders)
        self._as_resolved = tuple(self._realpath(folder) + os.sep for folder in folders)

    def contains_as_written(self, path: str) -> bool:
        return path.startswith(self._as_written)

    def contains_resolved(self, path: str) -> bool:
        """Follows links in the path's folders, but not a link that is the file itself."""
        folder: str = self._realpath(os.path.dirname(path))
        return (folder + os.sep).startswith(self._as_resolved)


def files_to_remove(
    packages: Sequence[Distribution],
    inventory: Inventory,
    environment: Environment,
    incoming: Collection[str] = (),
    *,
    replaces_runtime: bool = False,
) -> list[str]:
    """The files of these packages, with their metadata and bytecode, except those that a remaining package shares.

    Raises an error if one of them, or a file that `incoming` would replace, is outside the environment and was not
    installed by us.
    """
    boundary = _Boundary(environment)
    # Where the runtime's folder is a link to the user's own build, the link goes and the build stays.
    runtime_link = None
    if replaces_runtime and os.path.islink(inventory.folder):
        runtime_link = inventory.folder

    files: list[str] = []
    installed_by_us: set[str] = set()
    for package in packages:
        recorded = _recorded_files(package, runtime_link, boundary)
        package_files = [*files_under(package.info), *recorded, *compiled_files(recorded)]
        files += package_files
        if package.ours:
            installed_by_us.update(package_files)
    if runtime_link:
        files.append(runtime_link)

    still_needed = _files_still_needed(inventory, removed=packages)
    files = [path for path in dict.fromkeys(files) if path not in still_needed]

    for path in [*files, *incoming]:
        if path in installed_by_us or _is_behind(runtime_link, path):
            continue
        if not boundary.contains_resolved(path) and os.path.lexists(path):
            raise SetupError(
                "conflict",
                f"{path} would have to go, but a link puts it outside the environment, and we did not install it.",
                "Use `--placement overlay`, which leaves it alone, or uninstall its package yourself.",
            )
    return files


def _recorded_files(package: Distribution, runtime_link: str | None, boundary: _Boundary) -> list[str]:
    """The paths in a package's RECORD, except those behind the link. One outside the environment is an error."""
    paths = []
    for line in package.record or ():
        if _is_behind(runtime_link, line.path):
            continue
        if not (boundary.contains_resolved(line.path) or boundary.contains_as_written(line.path)):
            raise SetupError(
                "record_invalid",
                f"The RECORD of {package} lists {line.path}, which is outside the environment.",
                f"Remove that line from {os.path.join(package.info, 'RECORD')} and run again.",
            )
        paths.append(line.path)
    return paths


def _is_behind(link: str | None, path: str) -> bool:
    return link is not None and path.startswith(link + os.sep)


def _files_still_needed(inventory: Inventory, removed: Sequence[Distribution]) -> set[str]:
    """Builds of the runtime share files, and so do libraries for two CUDA majors. A file stays while one owner does."""
    needed = set()
    for package in inventory.all:
        may_share_files = nvidia_library(package.name) or package in inventory.builds
        if may_share_files and package not in removed:
            for line in package.record or ():
                needed.add(line.path)
    return needed


def stale_binaries(inventory: Inventory, accounted_for: Collection[str]) -> list[str]:
    """An earlier build's binaries that no RECORD lists. The new build would load them, or be taken for a CUDA build."""
    if os.path.islink(inventory.folder):
        return []
    capi = os.path.join(inventory.folder, "capi")
    stale = []
    for name in entries(capi):
        path = os.path.join(capi, name)
        if not _BUILD_BINARY.fullmatch(name) or path in accounted_for:
            continue
        if os.path.isfile(path) and not os.path.islink(capi):
            stale.append(path)
    return stale
