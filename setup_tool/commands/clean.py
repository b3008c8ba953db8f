"""`clean`: frees the cache, the overlays that are not in use, and the NVIDIA wheels of ours that nothing uses."""

import os
import shutil
from contextlib import nullcontext

from .._plumbing.files import files_under
from ..documents import storage
from ..documents.runs import Cleaned
from ..documents.stored import ActiveRuntime
from ..engine import memo
from ..engine.survey import ACTIVE_FILE
from ..environment import overlays
from ..environment.access import locked
from ..environment.inventory import Distribution, Inventory
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..environment.neighbours import Neighbours
from ..environment.outgoing import files_to_remove
from ..errors import file_errors
from ..messages import Progress
from ..options import Options
from ..packages import GPU_RUNTIME, nvidia_library
from ..wheels.cache import Cache
from ..wheels.unpacked_cache import UnpackedCache


def clean(options: Options, environment: Environment, progress: Progress) -> Cleaned:
    acting = environment.exists and not options.dry_run and any(_unused(environment, Inventory(environment)))
    with locked(environment, progress) if acting else nullcontext():
        inventory = Inventory(environment)
        libraries, idle = _unused(environment, inventory)
        files = list(filter(os.path.isfile, files_to_remove(libraries, inventory, environment)))
        in_overlays = {each: files_under(each.folder) for each in idle}
        sizes = {each: _size_of_the_unlinked(paths) for each, paths in in_overlays.items()}
        freed = _size_of_the_unlinked(files)
        if acting:
            with Transaction(environment.home) as transaction:
                transaction.swap(files, {}, environment.python.scheme.values())
                transaction.commit()
            idle = [each for each in idle if overlays.remove_unless_in_use(each.folder)]
    cache = Cache(options.cache_dir)
    going = [path for each in idle for path in in_overlays[each]] if options.dry_run else []
    with file_errors(cache.folder):
        cached = cache.clear(dry_run=options.dry_run)
        cached += UnpackedCache(cache.folder).clear(dry_run=options.dry_run, going=going)
    if not options.dry_run:
        shutil.rmtree(cache.folder / memo.FOLDER, ignore_errors=True)
    return Cleaned(
        freed_bytes=freed + cached + sum(sizes[each] for each in idle),
        cache_bytes=cached,
        cache=str(cache.folder),
        removed=[str(package) for package in (*libraries, *(p for each in idle for p in each.packages))],
        dry_run=options.dry_run,
    )


def _unused(environment: Environment, inventory: Inventory) -> tuple[list[Distribution], list[overlays.Overlay]]:
    """A GPU build uses its libraries without requiring them: they are behind extras."""
    active = storage.read(environment.home / ACTIVE_FILE, ActiveRuntime).document
    every = overlays.read_overlays(environment)
    idle = [each for each in every if each.name not in (active.overlay, active.spare)]
    in_use = [package for each in every if each not in idle for package in each.packages]
    builds = [each for each in (*inventory.builds, *in_use) if each.name == GPU_RUNTIME]
    used = [library for build in builds for library in inventory.libraries_for(inventory.cuda_major(build))]
    ours = [each for each in inventory.all if nvidia_library(each.name) and each.ours and each not in used]
    return Neighbours(inventory, environment.python.markers).unneeded(ours), idle


def _size_of_the_unlinked(files: list[str]) -> int:
    """A file that the cache links to as well is freed, and counted, there."""
    return sum(status.st_size for status in map(os.lstat, files) if status.st_nlink == 1)
