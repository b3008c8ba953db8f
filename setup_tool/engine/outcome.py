"""The outcome of a run: what was chosen and why, and what the environment needs for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path

from ..documents.stored import ActiveRuntime
from ..environment.inventory import Distribution
from ..environment.overlays import Overlay
from ..environment.plan import Plan
from ..lockfile.lock import Pin
from ..messages import Reason
from .attempt import Attempt
from .survey import Snapshot


class Work(Flag):
    """What stands between an environment and an outcome."""

    PACKAGES = auto()  # in site-packages, or for a new overlay
    HOOK = auto()
    SWITCH = auto()  # programs are to get another overlay, or none
    PLUGINS = auto()  # programs are to be offered other plugins beside the runtime
    TEST = auto()
    UPKEEP = auto()  # the spare, or another field of `runtime.json`


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Of a real run, or of one that is only predicted."""

    snapshot: Snapshot
    attempts: Sequence[Attempt]  # in the order in which they ended
    chosen: Attempt  # a GPU build that failed can be chosen too, to run on the CPU
    plugins: Sequence[Attempt]  # those that `runtime.json` is to list beside it
    reason: Reason

    install: Sequence[Pin]  # into site-packages, with the base's
    remove: Sequence[Distribution]
    hook_files: Mapping[Path, bytes | None]
    pointer: ActiveRuntime  # without what is known only once the files are in place
    needs_spare: bool
    spare: Overlay | None  # one that is there already

    warnings: Sequence[str] = ()  # from carrying it out
    was_idle: bool = False

    @property
    def plan(self) -> Plan:
        return self.chosen.plan

    @property
    def to_unpack(self) -> list[Pin]:
        pins = [*self.install, *self.plan.new_overlay]
        for plugin in self.plugins:
            pins += plugin.plan.new_overlay
        return pins

    @property
    def is_on_gpu(self) -> bool:
        return self.chosen.is_on_gpu

    @property
    def work(self) -> Work:
        active, work = self.snapshot.active.document, Work(0)
        if self.to_unpack or self.remove:
            work |= Work.PACKAGES
        if self.hook_files:
            work |= Work.HOOK
        if self.pointer.overlay != active.overlay:
            work |= Work.SWITCH
        if any(map(_awaits_its_test, [*self.chosen.parts, *self.plugins])):
            work |= Work.TEST
        if not self.snapshot.is_writable:  # programs can do without the rest, so it is not owed
            return work
        if self.pointer.providers[1:] != active.providers[1:]:
            work |= Work.PLUGINS
        if _differs(self.pointer, active) or (self.needs_spare and self.spare is None):
            work |= Work.UPKEEP
        return work


def _awaits_its_test(attempt: Attempt) -> bool:
    if attempt.skipped:
        return False
    test = attempt.candidate.test
    return test == "cpu" or (test == "gpu" and attempt.verdict is None)


def _differs(pointer: ActiveRuntime, active: ActiveRuntime) -> bool:
    return any(getattr(pointer, name) != getattr(active, name) for name in pointer.model_fields_set)
