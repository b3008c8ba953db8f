"""`clean`: frees the cache, the overlays that are not in use, and the NVIDIA wheels of ours that nothing uses.

The cache stays while another run is using it, and every overlay while `runtime.json` is missing or damaged.
"""

import os
from contextlib import ExitStack

from .._plumbing import signals
from .._plumbing.files import size_of
from ..documents import storage
from ..documents.runs import Cleaned
from ..documents.stored import ActiveRuntime
from ..environment import overlays
from ..environment.access import locked
from ..environment.inventory import Distribution, Inventory, Neighbours
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..errors import file_errors
from ..install import memo
from ..install.apply.activate import files_to_remove
from ..messages import Progress
from ..options import Options
from ..packages import GPU_RUNTIME, nvidia_library
from ..state.survey import ACTIVE_FILE
from ..tune.record import delete_abandoned
from ..wheels.cache import Cache, UnpackedCache, alone


class Unused:
    """What an environment can do without."""

    def __init__(self, environment: Environment) -> None:
        in_use = overlays.read_overlays(environment)
        named = _named_overlays(environment, {overlay.name for overlay in in_use})
        self.overlays: list[overlays.Overlay] = []
        self.warnings = []
        if named is not None:
            self.overlays = overlays.removable(environment, kept=named)
            in_use = [overlay for overlay in in_use if overlay.name in named]
        elif in_use:
            doubt = f"{environment.home / ACTIVE_FILE} does not say which overlay programs get, so all of them stay."
            self.warnings.append(f"{doubt} Run `imprint-setup update` first.")

        inventory = Inventory(environment)
        used: list[Distribution] = []  # a GPU build uses its libraries without requiring them: they are behind extras
        for build in [*inventory.builds, *(overlay.build for overlay in in_use)]:
            if build and build.name == GPU_RUNTIME:
                used += inventory.libraries_for(build.cuda_major)
        ours = [package for package in inventory.removable if nvidia_library(package.name) and package not in used]
        self.libraries = Neighbours(inventory, environment.python.markers).unneeded(ours)  # in site-packages
        self.library_files = files_to_remove(self.libraries, inventory, environment)


def clean(options: Options, environment: Environment, progress: Progress) -> Cleaned:
    dry_run = options.dry_run
    with file_errors(environment.root), ExitStack() as stack:
        unused = Unused(environment)
        if (unused.libraries or unused.overlays) and not dry_run:
            stack.enter_context(locked(environment, progress))
            unused = Unused(environment)  # another run may have come first
            signals.past_undoing()
        sizes = {overlay: size_of(overlays.files_of(overlay)) for overlay in unused.overlays}
        freed, removed, warnings = size_of(unused.library_files), unused.libraries, unused.warnings
        if unused.library_files and not dry_run:
            with Transaction(environment.home) as transaction:
                transaction.swap(sorted(unused.library_files), {}, environment.python.scheme.values())
                transaction.commit()
        going: list[str] = []  # what a dry run leaves, and the cache shares
        for overlay, size in sizes.items():
            if dry_run:
                going += filter(os.path.isfile, overlays.files_of(overlay))
            elif why_it_stays := overlays.remove(overlay):
                warnings.append(why_it_stays)
                continue
            freed += size
            removed += overlay.packages

    cache = Cache(options.cache_dir)
    cached = delete_abandoned(cache.folder, dry_run=dry_run)
    with file_errors(cache.folder), alone(cache.folder, dry_run=dry_run) as is_alone:
        if is_alone:
            wheels = cache.stored_files()
            cached += size_of(wheels)
            if not dry_run:
                signals.past_undoing()
                cache.delete(wheels)
                memo.forget(cache.folder)
            cached += UnpackedCache(cache.folder).clear(dry_run=dry_run, going=going)
        else:
            warnings.append("Another run is using the cache, so it stays. Run `imprint-setup clean` later.")
    return Cleaned(
        freed_bytes=freed + cached,
        cache_bytes=cached,
        cache=str(cache.folder),
        removed=list(map(str, removed)),
        warnings=warnings,
        dry_run=dry_run,
    )


def _named_overlays(environment: Environment, present: set[str]) -> list[str] | None:
    """The overlays that `runtime.json` names. None if it is missing or damaged, or names one that is not there."""
    pointer = storage.read(environment.home / ACTIVE_FILE, ActiveRuntime)
    active, named = pointer.document, overlays.named_in(pointer.content)
    lacks_one = active.placement == "overlay" and active.backend != "cpu" and not (active.overlay or active.listed_as)
    if active.placement is None or active.backend is None or lacks_one or not present.issuperset(named):
        return None
    return named
