"""What became of each candidate, which was chosen and why, and what the environment needs for that. Pure."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from pathlib import Path

from ..._plumbing.words import sentences
from ...documents.stored import ActiveRuntime, OfferedPlugin, OfferedProvider, Verdict
from ...environment.inventory import Distribution
from ...environment.overlays import Overlay
from ...lockfile import Pin
from ...messages import Reason
from ...packages import GPU_RUNTIME, HELPER
from ...providers import MAIN, ON_CPU
from ...smoke.causes import Cause
from ...state.survey import Snapshot
from ...user_python.imprint_runtime.folders import is_binary
from ..choose.candidate import Candidate
from ..choose.plan import Plan
from ..choose.runtimes import placement_for
from .stage import Staged

_NOT_ABOUT_THE_RUNTIME = ("download_declined", "download_failed", "index_unreachable", "disk_full", "not_writable")
_CAN_BE_MENDED = ("conflict", "vulkan_missing", "no_adapter")


@dataclass(frozen=True)
class Attempt:
    candidate: Candidate
    base: "Attempt | None" = None  # what it rests on: an overlay on the runtime in site-packages, a plugin on either
    skipped: Reason | None = None
    failure: Cause | None = None
    verdict: Verdict | None = None  # None after a temporary failure
    ran_on_cpu: bool = True
    staged: Staged = field(default_factory=Staged)
    tested_gpu: bool = False  # in this run
    fails_with: list[str] | None = None  # as in gpu_state.json, if its test has changed that

    @property
    def plan(self) -> Plan:
        return self.candidate.plan

    @property
    def parts(self) -> list["Attempt"]:
        """What it rests on, and last itself."""
        if self.base:
            return [*self.base.parts, self]
        return [self]

    @property
    def works(self) -> bool:
        """As far as is known: it need not be proven."""
        return not (self.skipped or self.failure)

    @property
    def is_on_gpu(self) -> bool:
        return self.candidate.is_gpu_runtime and self.works

    @property
    def has_failed_for_good(self) -> bool:
        return self.failure is not None and self.failure.lasting

    @property
    def has_failed_for_now(self) -> bool:
        return self.failure is not None and not self.failure.lasting

    @property
    def blamed(self) -> str | None:
        """The system library that did not load, in this run's test or in its verdict's."""
        if self.failure:
            return self.failure.blamed
        return self.verdict.blamed if self.verdict else None

    @property
    def why_not(self) -> Reason | None:
        failure = self.failure
        if failure is None:
            return self.skipped
        if failure.lasting:
            return Reason("smoke_failed", failure.message, failure.fix)
        return Reason("smoke_inconclusive", failure.message, f"{failure.fix} The next run tests again.")

    @property
    def proof(self) -> Verdict | None:
        """The verdict, if it is known to work on a GPU."""
        if self.verdict and self.verdict.result == "ok" and self.works:
            return self.verdict
        return None


class Work(Flag):
    """What stands between an environment and an outcome."""

    PACKAGES = auto()  # in site-packages, or for a new overlay
    HOOK = auto()  # its files, or the plugins that it offers beside the runtime
    SWITCH = auto()  # programs are to get another overlay, or none
    TEST = auto()
    UPKEEP = auto()  # the spare, or another field of `runtime.json`


@dataclass(frozen=True)
class Outcome:
    """Of a real run, or of one that is only predicted."""

    snapshot: Snapshot
    attempts: Sequence[Attempt]  # in the order in which they ended
    chosen: Attempt  # a GPU build that failed can be chosen too, to run on the CPU
    plugins: Sequence[Attempt]  # those that `runtime.json` is to list beside it
    install: Sequence[Pin]  # into site-packages, with the base's
    remove: Sequence[Distribution]
    hook_files: Mapping[Path, bytes | None]
    pointer: ActiveRuntime  # without what is known only once the files are in place
    warnings: Sequence[str] = ()  # from carrying it out

    @property
    def plan(self) -> Plan:
        return self.chosen.plan

    @property
    def attempts_beside(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.candidate.role == "beside"]

    @property
    def main(self) -> Attempt | None:
        """The GPU lock's. None under the profile `cpu`, and where someone else's GPU build came first and works."""
        return next((attempt for attempt in self.attempts if attempt.candidate.role == "main"), None)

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
    def needs_spare(self) -> bool:
        """Only the hook can lead programs to the spare."""
        return self.snapshot.settings.autoload and _is_our_build_in_site(self.snapshot, self.plan)

    @property
    def spare(self) -> Overlay | None:
        """The recorded one, if it is needed, and is a whole copy of the build that stays."""
        contents, recorded = self.snapshot.contents, self.snapshot.active.document.spare
        if self.needs_spare and self.plan.lock.runtime not in self.plan.install:
            for overlay in contents.overlays:
                is_a_copy = overlay.build and overlay.build.version == self.plan.version
                if overlay.name == recorded and is_a_copy and contents.is_intact(overlay.packages):
                    return overlay
        return None

    @property
    def work(self) -> Work:
        active, work = self.snapshot.active.document, Work(0)
        if self.to_unpack or self.remove:
            work |= Work.PACKAGES
        if self.hook_files:
            work |= Work.HOOK
        if self.pointer.overlay != active.overlay:
            work |= Work.SWITCH
        for attempt in (*self.chosen.parts, *self.plugins):
            test = attempt.candidate.test
            if not attempt.skipped and (test == "cpu" or (test == "gpu" and attempt.verdict is None)):
                work |= Work.TEST
        if not self.snapshot.is_writable:  # programs can do without the rest, so it is not owed
            return work
        if self.pointer.providers[1:] != active.providers[1:]:
            work |= Work.HOOK
        differs = any(getattr(self.pointer, name) != getattr(active, name) for name in self.pointer.model_fields_set)
        if differs or (self.needs_spare and self.spare is None):
            work |= Work.UPKEEP
        return work

    @property
    def reason(self) -> Reason:
        """On the CPU, it is why the GPU lock's runtime was passed over, with the way to a fallback."""
        if self.chosen.candidate.is_gpu_runtime:
            return self.chosen.why_not or self.why_it_is_used(self.chosen)
        why_not, hint = self.main and self.main.why_not, self.chosen.candidate.hint
        if not why_not:
            return Reason("profile_cpu", "The profile is cpu.")
        if why_not.code in _NOT_ABOUT_THE_RUNTIME or any(attempt.blamed for attempt in self.attempts):
            return why_not  # no fallback cures those
        for attempt in reversed(self.attempts):  # a fallback can fit the machine, and yet be skipped
            skipped = attempt.skipped if attempt.candidate.role == "fallback" else None
            if skipped and skipped.code == "download_declined":
                return skipped
            if skipped and skipped.code in _CAN_BE_MENDED and skipped.code != why_not.code:
                hint = f"Or, to get {attempt.candidate.backend}: {skipped.fix}"
        return replace(why_not, fix=sentences(why_not.fix, hint) or None)

    def why_it_is_used(self, attempt: Attempt) -> Reason:
        """The reason of an attempt on a GPU that has not failed."""
        candidate, title = attempt.candidate, attempt.candidate.provider.title
        why_not_a_lock = self._why_not_replaced(candidate) if candidate.role == "installed" else None
        if attempt.verdict and why_not_a_lock:
            kept = f"Kept {attempt.plan.build} {attempt.plan.version}, which works here, instead of ours."
            return Reason("kept_previous", f"{kept} {why_not_a_lock.message}", why_not_a_lock.fix)
        if attempt.verdict:
            return Reason("gpu_ok", f"{title} passed the smoke test on {attempt.verdict.key.gpu or 'this GPU'}.")
        if candidate.test == "gpu":
            return Reason("smoke_pending", f"The smoke test decides whether {title} works here.")
        message = f"The runtime is installed, and {title} was not tested (--no-smoke)."
        fix = "Run `imprint-setup update` on the machine with the GPU."
        return why_not_a_lock or Reason("smoke_skipped", message, fix)

    def _why_not_replaced(self, installed: Candidate) -> Reason | None:
        """Why the lock that would replace it was passed over, if one was."""
        if installed.provider.plugin:  # the GPU lock was passed over when this was first chosen, too
            for other in self.attempts:
                if other.candidate.provider == installed.provider and other.why_not:
                    return other.why_not
        return self.main.why_not if self.main else None


def outcome_of(snapshot: Snapshot, attempts: Sequence[Attempt], chosen: Attempt) -> Outcome:
    install: list[Pin] = []
    remove: list[Distribution] = []
    for part in chosen.parts:
        install += part.plan.install
        remove += part.plan.remove
    plugins, hook_files = _plugins_to_list(attempts, chosen), {}
    if snapshot.is_writable:
        hook_files = dict(snapshot.outdated_hook)
        remove += snapshot.contents.inventory.inside(HELPER)  # release 0.1.0 installed the hook as a package
    pointer = _pointer(snapshot, chosen, plugins, remove)
    return Outcome(snapshot, attempts, chosen, plugins, install, list(dict.fromkeys(remove)), hook_files, pointer)


def _plugins_to_list(attempts: Sequence[Attempt], runtime: Attempt) -> list[Attempt]:
    """One version of each, the last that may stay. Programs are offered it only while its verdict is `ok`.

    One that is installed stays, as other machines may share the environment. One that failed for now is tested again.
    """
    if runtime.candidate.role == "cpu":
        return []
    listed = {}
    for attempt in attempts:
        if attempt.candidate.role == "beside" and (attempt.works or attempt.plan.overlay or attempt.has_failed_for_now):
            listed[attempt.candidate.backend] = attempt
    return list(listed.values())


def _is_our_build_in_site(snapshot: Snapshot, plan: Plan) -> bool:
    """Whether the plan leaves a GPU build of ours in site-packages."""
    if plan.has_overlay or plan.build != GPU_RUNTIME:
        return False
    build = snapshot.contents.inventory.gpu_build
    return plan.lock.runtime in plan.install or (build is not None and build.ours)


def _pointer(
    snapshot: Snapshot, chosen: Attempt, plugins: Sequence[Attempt], remove: Sequence[Distribution]
) -> ActiveRuntime:
    """What `runtime.json` is to say."""
    candidate, plan, contents, active = chosen.candidate, chosen.plan, snapshot.contents, snapshot.active.document
    provider, backend = candidate.provider, candidate.backend
    digest, packages = candidate.key.runtime or plan.digest, plan.packages
    if candidate.role == "shared":  # other machines go on using it on their GPUs, by the verdict that they have
        backend = active.backend or MAIN.backend_for(None)
        digest, packages = active.digest or digest, active.packages or packages
        if backend != ON_CPU.backend:
            provider = MAIN

    own = None  # a plugin that is the runtime's own provider lies with the runtime
    if provider.plugin:
        own = OfferedPlugin(distribution=provider.plugin.distribution, module=provider.plugin.module)
    providers = [OfferedProvider(name=provider.name, title=provider.title, backend=backend, digest=digest, plugin=own)]
    for plugin in plugins:
        if plugin.plan.overlay:  # a new one has no name yet
            providers.append(offer_beside(plugin, plugin.plan.overlay))

    placement = placement_for(snapshot)  # without a GPU runtime of ours: where one would go
    listed_as = cpu_build = covers = None
    if plan.has_overlay:
        assert chosen.base
        placement, cpu_build, covers = "overlay", chosen.base.plan.version, _covered_builds(snapshot, remove)
    elif contents.gpu_build and contents.gpu_build not in plan.remove:
        listed_as = os.path.basename(contents.gpu_build.info)
    if _is_our_build_in_site(snapshot, plan):
        placement = "in-place"

    return ActiveRuntime(
        placement=placement,
        backend=backend,
        digest=digest,
        providers=providers,
        overlay=plan.overlay.name if plan.overlay else None,
        listed_as=listed_as,
        libraries=list(plan.libraries),
        packages=packages,
        python=snapshot.python.version,
        swap=None,
        cpu_build=cpu_build,
        covers=covers,
    )


def _covered_builds(snapshot: Snapshot, remove: Sequence[Distribution]) -> list[str]:
    """The builds that the overlay was preferred to. One that the user installs later is preferred to the overlay."""
    covered = set(snapshot.contents.special_builds)
    for package in remove:
        covered.discard(os.path.basename(package.info))
    before = snapshot.active.document.covers
    if snapshot.contents.active_overlay and before is not None:
        covered &= set(before)
    return sorted(covered)


def offer_beside(attempt: Attempt, overlay: Overlay) -> OfferedProvider:
    candidate, plugin = attempt.candidate, attempt.candidate.provider.plugin
    assert plugin
    sizes = {}  # which the hook compares, since loading a library that is cut short can kill a program
    for package in overlay.packages:
        for line in package.record or ():
            if line.is_in_site and is_binary(line.name) and line.size is not None:
                sizes[line.name] = line.size
    return OfferedProvider(
        name=candidate.provider.name,
        title=candidate.provider.title,
        backend=candidate.backend,
        digest=attempt.plan.digest,
        packages=attempt.plan.packages,
        plugin=OfferedPlugin(distribution=plugin.distribution, module=plugin.module, folder=overlay.name, files=sizes),
    )
