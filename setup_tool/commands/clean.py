"""`clean`: frees the cache, the overlays that are not in use, and the NVIDIA wheels of ours that nothing uses."""

import os
from contextlib import nullcontext
from dataclasses import dataclass, field

from .._plumbing import signals
from .._plumbing.files import size_of
from ..documents import storage
from ..documents.runs import Cleaned
from ..documents.stored import ActiveRuntime
from ..environment import overlays
from ..environment.access import locked
from ..environment.dependencies import Neighbours
from ..environment.inventory import Distribution, Inventory
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..environment.overlays import Overlay
from ..errors import file_errors
from ..install import memo
from ..install.apply.removal import files_to_remove
from ..messages import Progress
from ..options import Options
from ..packages import GPU_RUNTIME, nvidia_library
from ..state.survey import ACTIVE_FILE
from ..tune.record.calls import delete_abandoned
from ..user_python.imprint_runtime.decision import plugin_folders
from ..wheels import cache as claims
from ..wheels.cache import Cache
from ..wheels.unpacked_cache import UnpackedCache


@dataclass
class _Unused:
    libraries: list[Distribution] = field(default_factory=list)  # in site-packages
    library_files: list[str] = field(default_factory=list)
    overlays: list[Overlay] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def clean(options: Options, environment: Environment, progress: Progress) -> Cleaned:
    with file_errors(environment.root):
        unused = _find_unused(environment)
        acting = bool(unused.libraries or unused.overlays) and not options.dry_run
        with locked(environment, progress) if acting else nullcontext():
            if acting:  # another run may have come first
                unused = _find_unused(environment)
            sizes = {overlay: size_of(overlays.files_of(overlay)) for overlay in unused.overlays}
            freed = size_of(unused.library_files)
            removed = [*unused.libraries]
            gone = _remove(unused, environment) if acting else unused.overlays
    going: list[str] = []
    for overlay in gone:
        freed += sizes[overlay]
        removed += overlay.packages
        if options.dry_run:
            going += filter(os.path.isfile, overlays.files_of(overlay))

    cache = Cache(options.cache_dir)
    cached = delete_abandoned(cache.folder, dry_run=options.dry_run)
    with file_errors(cache.folder), claims.alone(cache.folder, dry_run=options.dry_run) as is_alone:
        if is_alone:
            cached += _clear(cache, going, dry_run=options.dry_run)
        else:
            unused.warnings.append("Another run is using the cache, so it stays. Run `imprint-setup clean` later.")
    return Cleaned(
        freed_bytes=freed + cached,
        cache_bytes=cached,
        cache=str(cache.folder),
        removed=[str(package) for package in removed],
        warnings=unused.warnings,
        dry_run=options.dry_run,
    )


def _find_unused(environment: Environment) -> _Unused:
    unused = _Unused()
    in_use = overlays.read_overlays(environment)
    named = _named_overlays(environment, in_use)
    if named is not None:
        unused.overlays = overlays.removable(environment, kept=named)
        in_use = [overlay for overlay in in_use if overlay.name in named]
    elif in_use:
        unused.warnings.append(
            f"{environment.home / ACTIVE_FILE} does not say which overlay programs get, so all of them stay. "
            "Run `imprint-setup update` first."
        )
    inventory = Inventory(environment)
    unused.libraries = _unused_libraries(environment, inventory, in_use)
    unused.library_files = files_to_remove(unused.libraries, inventory, environment)
    return unused


def _named_overlays(environment: Environment, present: list[Overlay]) -> list[str] | None:
    """The overlays that `runtime.json` names. None if it is missing or damaged, or names one that is not there."""
    pointer = storage.read(environment.home / ACTIVE_FILE, ActiveRuntime)
    active = pointer.document
    if active.placement is None or active.backend is None:
        return None
    if (active.overlay, active.spare) != (pointer.content.get("overlay"), pointer.content.get("spare")):
        return None
    if active.placement == "overlay" and active.backend != "cpu" and not (active.overlay or active.listed_as):
        return None
    named = [name for name in (active.overlay, active.spare, *plugin_folders(pointer.content)) if name]
    return named if set(named) <= {overlay.name for overlay in present} else None


def _unused_libraries(environment: Environment, inventory: Inventory, in_use: list[Overlay]) -> list[Distribution]:
    """A GPU build uses its libraries without requiring them: they are behind extras."""
    used = []
    for build in [*inventory.builds, *filter(None, (overlay.build for overlay in in_use))]:
        if build.name == GPU_RUNTIME:
            used += inventory.libraries_for(build.cuda_major)
    ours = [each for each in inventory.all if nvidia_library(each.name) and each.ours and each.record]
    return Neighbours(inventory, environment.python.markers).unneeded([each for each in ours if each not in used])


def _remove(unused: _Unused, environment: Environment) -> list[Overlay]:
    """Returns the overlays that are gone."""
    signals.past_undoing()
    if unused.library_files:
        with Transaction(environment.home) as transaction:
            transaction.swap(unused.library_files, {}, environment.python.scheme.values())
            transaction.commit()
    gone = []
    for overlay in unused.overlays:
        why_it_stays = overlays.remove(overlay)
        if why_it_stays:
            unused.warnings.append(why_it_stays)
        else:
            gone.append(overlay)
    return gone


def _clear(cache: Cache, going: list[str], *, dry_run: bool) -> int:
    """Returns the bytes freed."""
    files = cache.stored_files()
    size = size_of(files)
    if not dry_run:
        signals.past_undoing()
        cache.delete(files)
        memo.forget(cache.folder)
    return size + UnpackedCache(cache.folder).clear(dry_run=dry_run, going=going)
