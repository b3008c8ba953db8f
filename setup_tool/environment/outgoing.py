"""The files that go when packages are removed or replaced. We touch only what we can account for."""

import os
import re
from collections.abc import Collection, Sequence
from functools import cache

from .._plumbing.files import compiled_files, files_under
from ..errors import SetupError
from ..packages import nvidia_library
from ..target.imprint_runtime.folders import entries
from .inventory import Distribution, Inventory
from .locate import Environment

_IN_THE_WAY = re.compile(r"(lib)?onnxruntime_(providers_(cuda|tensorrt)|pybind11_state.*)\.(so|dll|pyd)")


def files_to_remove(
    packages: Sequence[Distribution],
    inventory: Inventory,
    environment: Environment,
    incoming: Collection[str] = (),
    *,
    replaces_runtime: bool = False,
) -> list[str]:
    """Raises an error if any of them, or a file that `incoming` would replace, is someone else's and outside."""
    real = cache(os.path.realpath)
    folders = [str(environment.home.parent), *environment.python.own_sites]
    as_written = tuple(folder + os.sep for folder in folders)
    as_resolved = tuple(real(folder) + os.sep for folder in folders)
    # Where the runtime's folder is a link to the user's own build, the link goes and the build stays.
    link = inventory.folder if replaces_runtime and os.path.islink(inventory.folder) else None
    behind_link = (link + os.sep,) if link else ()

    def is_outside(path: str) -> bool:
        return not (real(os.path.dirname(path)) + os.sep).startswith(as_resolved)

    files: list[str] = []
    ours = set()
    for package in packages:
        listed = [line.path for line in package.record or () if not line.path.startswith(behind_link)]
        for path in listed:
            if is_outside(path) and not path.startswith(as_written):
                raise SetupError(
                    "record_invalid",
                    f"The RECORD of {package} lists {path}, which is outside the environment.",
                    f"Remove that line from {os.path.join(package.info, 'RECORD')} and run again.",
                )
        its_own = [*files_under(package.info), *listed, *compiled_files(listed)]
        files += its_own
        if package.ours:
            ours.update(its_own)
    if link:
        files.append(link)

    # Builds of the runtime share files, and so do libraries for two CUDA majors. A file stays while one of them does.
    sharing = [each for each in inventory.all if nvidia_library(each.name) or each in inventory.builds]
    claimed = {line.path for each in sharing if each not in packages for line in each.record or ()}
    files = [path for path in dict.fromkeys(files) if path not in claimed]
    for path in [*files, *incoming]:
        if path not in ours and not path.startswith(behind_link) and is_outside(path) and os.path.lexists(path):
            raise SetupError(
                "conflict",
                f"{path} would have to go, but a link puts it outside the environment, and we did not install it.",
                "Use `--placement overlay`, which leaves it alone, or uninstall its package yourself.",
            )
    return files


def stale_binaries(inventory: Inventory, accounted_for: Collection[str]) -> list[str]:
    """Of an earlier build that no RECORD lists. The new build would load them, or be taken for a CUDA build."""
    if os.path.islink(inventory.folder):
        return []
    capi = os.path.join(inventory.folder, "capi")
    paths = [os.path.join(capi, name) for name in entries(capi) if _IN_THE_WAY.fullmatch(name)]
    return [path for path in paths if path not in accounted_for and os.path.isfile(path) and not os.path.islink(capi)]
