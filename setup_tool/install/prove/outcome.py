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
from ...options import Placement
from ...packages import GPU_RUNTIME, HELPER
from ...providers import MAIN, ON_CPU, Provider
from ...smoke.causes import Cause
from ...state.survey import Snapshot
from ...user_python.imprint_runtime.folders import is_binary
from ..choose.candidate import Candidate
from ..choose.plan import Plan
from ..choose.runtimes import placement_for
from .stage import Staged

_NOT_ABOUT_THE_RUNTIME = ("download_declined", "download_failed", "index_unreachable", "disk_full", "not_writable")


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
    def is_on_gpu(self) -> bool:
        """A GPU runtime that nothing has ruled out, proven or not."""
        return self.candidate.is_gpu_runtime and self.why_not is None

    @property
    def has_failed_for_good(self) -> bool:
        return self.failure is not None and self.failure.lasting

    @property
    def why_not(self) -> Reason | None:
        """None if it works, as far as is known."""
        failure = self.failure
        if failure is None:
            return self.skipped
        if failure.lasting:
            return Reason("smoke_failed", failure.message, failure.fix)
        return Reason("smoke_inconclusive", failure.message, f"{failure.fix} The next run tests again.")

    @property
    def proof(self) -> Verdict | None:
        """The verdict, if it is known to work on a GPU."""
        if self.verdict and self.verdict.result == "ok" and not self.why_not:
            return self.verdict
        return None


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


def outcome_of(snapshot: Snapshot, attempts: Sequence[Attempt], chosen: Attempt) -> Outcome:
    install: list[Pin] = []
    remove: list[Distribution] = []
    for part in chosen.parts:
        install += part.plan.install
        remove += part.plan.remove

    plugins = plugins_to_list(attempts, chosen)

    hook_files = {}
    needs_spare = False
    if snapshot.is_writable:
        hook_files = dict(snapshot.outdated_hook)
        remove += snapshot.contents.inventory.inside(HELPER)  # release 0.1.0 installed the hook as a package
        # Only the hook can lead programs to the spare.
        needs_spare = _is_our_gpu_build_in_site(snapshot, chosen.plan) and snapshot.settings.autoload

    return Outcome(
        snapshot=snapshot,
        attempts=attempts,
        chosen=chosen,
        plugins=plugins,
        reason=reason_for(chosen, attempts),
        install=install,
        remove=list(dict.fromkeys(remove)),
        hook_files=hook_files,
        pointer=_pointer(snapshot, chosen, plugins, remove),
        needs_spare=needs_spare,
        spare=_usable_spare(snapshot, chosen.plan) if needs_spare else None,
    )


def _is_our_gpu_build_in_site(snapshot: Snapshot, plan: Plan) -> bool:
    if plan.has_overlay or plan.build != GPU_RUNTIME:
        return False
    if plan.lock.runtime in plan.install:
        return True
    build = snapshot.contents.inventory.gpu_build
    return build is not None and build.ours


def _usable_spare(snapshot: Snapshot, plan: Plan) -> Overlay | None:
    """The recorded one, if it is a whole copy of the build that stays."""
    if plan.lock.runtime in plan.install:
        return None
    for overlay in snapshot.contents.overlays:
        if overlay.name != snapshot.active.document.spare or overlay.build is None:
            continue
        if overlay.build.version == plan.version and snapshot.contents.is_intact(overlay.packages):
            return overlay
    return None


def _pointer(
    snapshot: Snapshot, chosen: Attempt, plugins: Sequence[Attempt], remove: Sequence[Distribution]
) -> ActiveRuntime:
    """What `runtime.json` is to say."""
    candidate, plan, active = chosen.candidate, chosen.plan, snapshot.active.document
    provider, backend = candidate.provider, candidate.backend
    digest, packages = candidate.key.runtime or plan.digest, plan.packages
    if candidate.role == "shared":  # other machines go on using it on their GPUs, by the verdict that they have
        backend = active.backend or MAIN.backend_for(None)
        digest, packages = active.digest or digest, active.packages or packages
        if backend != ON_CPU.backend:
            provider = MAIN
    providers = [own_offer(provider, backend, digest)]
    for plugin in plugins:
        if plugin.plan.overlay:  # a new one has no name yet
            providers.append(offer_beside(plugin, plugin.plan.overlay))
    return ActiveRuntime(
        placement=_placement(snapshot, plan),
        backend=backend,
        digest=digest,
        providers=providers,
        overlay=plan.overlay.name if plan.overlay else None,
        listed_as=_listed_as(snapshot, plan),
        libraries=list(plan.libraries),
        packages=packages,
        python=snapshot.machine.python.version,
        swap=None,
        cpu_build=chosen.base.plan.version if plan.has_overlay and chosen.base else None,
        covers=_covered_builds(snapshot, remove) if plan.has_overlay else None,
    )


def _placement(snapshot: Snapshot, plan: Plan) -> Placement:
    """Where the GPU runtime is; or without one of ours, where it would go."""
    if plan.has_overlay:
        return "overlay"
    if _is_our_gpu_build_in_site(snapshot, plan):
        return "in-place"
    return placement_for(snapshot)


def _listed_as(snapshot: Snapshot, plan: Plan) -> str | None:
    """The dist-info folder of a GPU build that is in site-packages already, and that programs are to get."""
    build = snapshot.contents.gpu_build
    if build is None or plan.has_overlay or build in plan.remove:
        return None
    return os.path.basename(build.info)


def _covered_builds(snapshot: Snapshot, remove: Sequence[Distribution]) -> list[str]:
    """The builds that the overlay was preferred to. One that the user installs later is preferred to the overlay."""
    covered = set(snapshot.contents.special_builds)
    for package in remove:
        covered.discard(os.path.basename(package.info))
    before = snapshot.active.document.covers
    if snapshot.contents.active_overlay and before is not None:
        covered &= set(before)
    return sorted(covered)


def own_offer(provider: Provider, backend: str, digest: str) -> OfferedProvider:
    """The runtime's own provider. If that is a plugin, it lies with the runtime."""
    plugin = None
    if provider.plugin:
        plugin = OfferedPlugin(distribution=provider.plugin.distribution, module=provider.plugin.module)
    return OfferedProvider(name=provider.name, title=provider.title, backend=backend, digest=digest, plugin=plugin)


def offer_beside(attempt: Attempt, overlay: Overlay) -> OfferedProvider:
    candidate, plugin = attempt.candidate, attempt.candidate.provider.plugin
    assert plugin
    files = _binaries_in(overlay)
    return OfferedProvider(
        name=candidate.provider.name,
        title=candidate.provider.title,
        backend=candidate.backend,
        digest=attempt.plan.digest,
        packages=attempt.plan.packages,
        plugin=OfferedPlugin(distribution=plugin.distribution, module=plugin.module, folder=overlay.name, files=files),
    )


def plugins_to_list(attempts: Sequence[Attempt], runtime: Attempt) -> list[Attempt]:
    """One version of each plugin beside the runtime. Programs are offered it only while its verdict is `ok`."""
    if runtime.candidate.role == "cpu":
        return []
    versions: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        if attempt.candidate.role == "beside":
            versions.setdefault(attempt.candidate.backend, []).append(attempt)
    return list(filter(None, map(_version_to_list, versions.values())))


def _version_to_list(attempts: Sequence[Attempt]) -> Attempt | None:
    for attempt in attempts:
        if attempt.why_not is None:
            return attempt
    for attempt in reversed(attempts):  # what is installed stays: other machines may share the environment
        if attempt.plan.overlay:
            return attempt
    for attempt in attempts:
        if attempt.failure and not attempt.failure.lasting:  # the next run tests it again
            return attempt
    return None


def _binaries_in(overlay: Overlay) -> dict[str, int]:
    """The size of each library. The hook compares them, since loading one that is cut short can kill a program."""
    sizes = {}
    for package in overlay.packages:
        for line in package.record or ():
            if line.is_in_site and is_binary(line.name) and line.size is not None:
                sizes[line.name] = line.size
    return sizes


def reason_for(chosen: Attempt, attempts: Sequence[Attempt]) -> Reason:
    if chosen.candidate.is_gpu_runtime:
        return chosen.why_not or why_it_is_used(chosen, attempts)
    why_not = _why_not_the_gpu_lock(attempts) or Reason("profile_cpu", "The profile is cpu.")
    if any(map(_lacks_a_system_library, attempts)):  # no fallback is the cure for that
        return why_not
    if why_not.code in _NOT_ABOUT_THE_RUNTIME:
        return why_not
    fix = sentences(why_not.fix, _how_to_unblock_a_fallback(attempts, why_not) or chosen.candidate.hint)
    return replace(why_not, fix=fix or None)


def why_it_is_used(attempt: Attempt, attempts: Sequence[Attempt]) -> Reason:
    """The reason of an attempt on a GPU that has not failed."""
    candidate, title = attempt.candidate, attempt.candidate.provider.title
    why_not_a_lock = _why_not_replaced(attempt, attempts)
    if attempt.verdict and why_not_a_lock:
        kept = f"Kept {attempt.plan.build} {attempt.plan.version}, which works here, instead of ours."
        return Reason("kept_previous", f"{kept} {why_not_a_lock.message}", why_not_a_lock.fix)
    if attempt.verdict:
        return Reason("gpu_ok", f"{title} passed the smoke test on {attempt.verdict.key.gpu or 'this GPU'}.")
    if candidate.test == "gpu":
        return Reason("smoke_pending", f"The smoke test decides whether {title} works here.")
    message = f"The runtime is installed, and {title} was not tested (--no-smoke)."
    return why_not_a_lock or Reason("smoke_skipped", message, "Run `imprint-setup update` on the machine with the GPU.")


def main_attempt(attempts: Sequence[Attempt]) -> Attempt | None:
    """The GPU lock's. None under the profile `cpu`, and where someone else's GPU build came first and works."""
    return next((attempt for attempt in attempts if attempt.candidate.role == "main"), None)


def _how_to_unblock_a_fallback(attempts: Sequence[Attempt], why_not: Reason) -> str | None:
    """Advice for a fallback that fits the machine, but conflicts with another package's requirement."""
    if why_not.code == "conflict":
        return None
    for attempt in attempts:
        if attempt.candidate.role == "fallback" and attempt.skipped and attempt.skipped.code == "conflict":
            return f"Or, to get {attempt.candidate.backend}: {attempt.skipped.fix}"
    return None


def _lacks_a_system_library(attempt: Attempt) -> bool:
    if attempt.failure:
        return attempt.failure.blamed is not None
    return attempt.verdict is not None and attempt.verdict.blamed is not None


def _why_not_the_gpu_lock(attempts: Sequence[Attempt]) -> Reason | None:
    main = main_attempt(attempts)
    if main is None:
        return None
    return main.why_not


def _why_not_replaced(attempt: Attempt, attempts: Sequence[Attempt]) -> Reason | None:
    """Why the lock that would replace an installed runtime was passed over, if one was."""
    candidate = attempt.candidate
    if not candidate.is_installed:
        return None
    if candidate.provider.plugin:  # the GPU lock was passed over when this was first chosen, too
        for other in attempts:
            if other.candidate.provider == candidate.provider and other.why_not:
                return other.why_not
    return _why_not_the_gpu_lock(attempts)
