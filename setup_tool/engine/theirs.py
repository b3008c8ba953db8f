"""Which NVIDIA libraries to add for a GPU build that someone else installed. Pure."""

from ..environment.plan import wanted_pins
from ..lockfile.lock import Pin
from ..options import allowed_fallbacks
from ..packages import CUDA_LIBRARIES, nvidia_library, share_files
from ..runtimes.candidate import Candidate
from .survey import Snapshot


def libraries_to_supply(snapshot: Snapshot, installed: Candidate) -> list[Pin]:
    """None on a first run that can test: the build may work with the system's CUDA, and if not, the lock follows."""
    contents = snapshot.contents
    build = contents.gpu_build
    if build is None or build.ours or installed.plan.has_overlay or installed.gate:
        return []
    lacking = set(_needed(snapshot, installed)) - set(installed.plan.libraries)
    for name in ("gpu", *allowed_fallbacks(snapshot.settings.fallback)):
        lock = snapshot.locks.get(name)
        if lock and lock.cuda_major == contents.inventory.cuda_major(build):
            pins = [pin for pin in wanted_pins(lock, snapshot.settings.without) if nvidia_library(pin.name) in lacking]
            return [pin for pin in pins if not _would_overwrite_a_package(snapshot, pin)]
    return []


def _needed(snapshot: Snapshot, installed: Candidate) -> list[str]:
    """All of them if nothing will show that it works without. Else those that programs have had until now."""
    is_untested = snapshot.verdicts.for_packages(installed.plan.packages, installed.key) is None
    if is_untested and not snapshot.options.smoke and snapshot.settings.placement != "overlay":
        return list(CUDA_LIBRARIES)
    return snapshot.active.document.libraries


def _would_overwrite_a_package(snapshot: Snapshot, pin: Pin) -> bool:
    inventory = snapshot.contents.inventory
    return bool(inventory.inside(pin.name)) or any(share_files(each.name, pin.name) for each in inventory.nvidia)
