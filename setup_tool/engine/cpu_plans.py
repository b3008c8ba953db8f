"""The plans for a runtime on the CPU. Every build runs there, so one that others installed can stay. Pure."""

from collections.abc import Sequence

from ..environment.inventory import Distribution, Inventory
from ..environment.plan import Plan
from ..environment.plan_in_place import follow_lock, keep_runtime
from ..packages import CPU_RUNTIME, RUNTIMES
from ..providers import ON_CPU
from .survey import Snapshot


def cpu_plans(snapshot: Snapshot) -> list[Plan]:
    """What others installed stays if it works. Only then comes the lock, and last the lock to the letter."""
    contents, lock = snapshot.contents, snapshot.locks[ON_CPU.lock]
    to_the_letter = follow_lock(contents, lock, (), exact=True)
    if snapshot.has_own_locks:
        return [to_the_letter]
    as_a_guest = follow_lock(contents, lock, (), exact=False)
    plans = [as_a_guest]
    if as_a_guest.install != to_the_letter.install:
        plans.append(to_the_letter)
    theirs = _keeping_their_runtime(snapshot)
    if theirs:
        plans.insert(0, theirs)
    return plans


def likely_base(plans: Sequence[Plan]) -> Plan:
    """The CPU runtime that an overlay will rest on. One without numpy will fail its test, and the next be taken."""
    return next((plan for plan in plans if "numpy" in plan.packages), plans[0])


def _keeping_their_runtime(snapshot: Snapshot) -> Plan | None:
    contents, options, lock = snapshot.contents, snapshot.options, snapshot.locks[ON_CPU.lock]
    inventory = contents.inventory
    if inventory.unlisted_version and not options.replace:
        return keep_runtime(contents, lock, None, exact=False)
    theirs = _their_builds(inventory)
    if not theirs:
        return None
    if options.replace and any(build.name != CPU_RUNTIME for build in theirs):
        return None
    is_sound = len(theirs) == 1 and contents.is_intact(theirs)
    may_repair = options.repair or any(build.ours for build in inventory.builds)
    if may_repair and not is_sound:
        return None
    whole_if_any = min(theirs, key=lambda build: build in contents.damaged)
    return keep_runtime(contents, lock, whole_if_any, exact=False)


def _their_builds(inventory: Inventory) -> list[Distribution]:
    """Others' builds that programs can import: the environment's own, else a base environment's."""
    if not inventory.builds:
        return list(filter(None, map(inventory.get, RUNTIMES)))
    if not inventory.is_importable:
        return []
    return [build for build in inventory.builds if not build.ours]
