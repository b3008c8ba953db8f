"""Owner or guest: whether the GPU build goes into site-packages or into an overlay. Pure."""

from ..options import Placement
from ..packages import CPU_RUNTIME, HELPER
from .survey import Snapshot

_ALWAYS_THERE = ("pip", "setuptools", HELPER)


def placement_for(snapshot: Snapshot) -> Placement:
    """The first rule that fits wins."""
    settings = snapshot.settings
    if settings.placement != "auto":
        return settings.placement
    if not settings.autoload or _is_ours_and_undisturbed(snapshot):
        return "in-place"
    if snapshot.contents.manager:
        return "overlay"
    if snapshot.has_own_locks:
        return "in-place"
    if snapshot.active.document.placement == "overlay" or _holds_others_packages(snapshot):
        return "overlay"
    if settings.defaults.project and settings.defaults.project.folder == snapshot.environment.root.parent:
        # Whichever tool its user takes up may remove what the project does not name.
        return "overlay"
    return "in-place"


def _is_ours_and_undisturbed(snapshot: Snapshot) -> bool:
    """We installed the runtime in place, and no other installer has overwritten it or has a reason to."""
    inventory, neighbours = snapshot.contents.inventory, snapshot.contents.neighbours
    if snapshot.active.document.placement == "overlay" or not inventory.is_importable:
        return False
    if [build.ours for build in inventory.builds] != [True] or snapshot.contents.has_a_projects_tool:
        return False
    return all(demand.by.ours for demand in neighbours.demands(CPU_RUNTIME))


def _holds_others_packages(snapshot: Snapshot) -> bool:
    inventory = snapshot.contents.inventory
    theirs = [each for each in inventory.all if each.inside and not each.ours and each.name not in _ALWAYS_THERE]
    return bool(theirs or inventory.unlisted_version)
