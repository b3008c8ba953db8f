"""The files that go when packages are removed."""

import os
from collections.abc import Sequence
from functools import cache

from ..errors import SetupError
from ..packages import nvidia_library
from .inventory import Distribution, Inventory
from .journal import compiled_files
from .locate import Environment


def files_of(packages: Sequence[Distribution], inventory: Inventory, environment: Environment) -> list[str]:
    real = cache(os.path.realpath)
    roots = tuple(real(folder) + os.sep for folder in (environment.home.parent, *environment.python.own_sites))
    files = []
    for package in packages:
        listed = [line.path for line in package.record or ()]
        for path in listed:
            if not (real(os.path.dirname(path)) + os.sep).startswith(roots):
                raise SetupError(
                    "record_invalid",
                    f"The RECORD of {package} lists {path}, which is outside the environment.",
                    f"Remove that line from {os.path.join(package.info, 'RECORD')} and run again.",
                )
        files += [*listed, *compiled_files(listed), *tree(package.info)]
    # Libraries for two CUDA majors can share a file. It stays as long as one of them does.
    staying = [each for each in inventory.all if nvidia_library(each.name) and each not in packages]
    claimed = {line.path for each in staying for line in each.record or ()}
    return [path for path in files if path not in claimed]


def tree(path: str) -> list[str]:
    return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]
