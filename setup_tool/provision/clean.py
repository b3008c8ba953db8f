"""`clean`: frees the cache, and the NVIDIA wheels that we installed and nothing uses."""

import os
from contextlib import nullcontext

from ..environment import outgoing
from ..environment.inventory import Distribution, Inventory
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..environment.neighbours import Neighbours
from ..environment.turn import take_turn
from ..errors import file_errors
from ..messages import Document, Progress
from ..options import Options
from ..packages import GPU_RUNTIME, nvidia_library
from ..wheels.cache import Cache


class Cleaned(Document, frozen=True):
    freed_bytes: int
    cache_bytes: int
    cache: str
    removed: list[str]
    dry_run: bool


def clean(options: Options, environment: Environment, progress: Progress) -> Cleaned:
    acting = environment.exists and not options.dry_run and bool(_unused(environment, Inventory(environment)))
    with take_turn(environment, progress) if acting else nullcontext():
        inventory = Inventory(environment)
        unused = _unused(environment, inventory)
        files = set(filter(os.path.isfile, outgoing.files_of(unused, inventory, environment)))
        freed = sum(map(os.path.getsize, files))
        if acting:
            with Transaction(environment.home) as transaction:
                transaction.swap(files, {}, environment.python.scheme.values())
                transaction.commit()
    cache = Cache(options.cache_dir)
    with file_errors(cache.folder):
        cached = cache.clear(dry_run=options.dry_run)
    return Cleaned(freed + cached, cached, str(cache.folder), [str(each) for each in unused], options.dry_run)


def _unused(environment: Environment, inventory: Inventory) -> list[Distribution]:
    """The GPU build uses its libraries without requiring them: they are behind extras."""
    builds = inventory.inside(GPU_RUNTIME)
    used = [each for build in builds for each in inventory.libraries_for(inventory.cuda_major(build))]
    ours = [each for each in inventory.all if nvidia_library(each.name) and each.ours and each not in used]
    return Neighbours(inventory, environment.python.markers).unneeded(ours)
