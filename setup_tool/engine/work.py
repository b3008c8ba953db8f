"""What an ending leaves to be done to the environment, and what the user should hear of it. Pure."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..documents.runs import Change
from ..documents.stored import ActiveRuntime, Verdict
from ..environment.inventory import Distribution
from ..environment.overlays import Overlay
from ..environment.plan import Plan
from ..host.advisories import advisories_for
from ..lockfile.lock import Pin
from ..messages import Note
from ..options import Placement
from ..packages import GPU_RUNTIME, HELPER
from ..version import __version__
from .choose import Choice
from .execute import Ending
from .survey import Snapshot


@dataclass(frozen=True)
class Work:
    plan: Plan  # the chosen runtime's
    install: Sequence[Pin]  # into site-packages, with the base's
    remove: Sequence[Distribution]
    hook_files: dict[Path, bytes | None]
    pointer: ActiveRuntime  # without what is known only once the files are in place
    needs_spare: bool
    spare: Overlay | None  # one that is there already
    moves_pointer: bool
    verdict: Verdict | None  # on the chosen runtime

    @property
    def changes_files(self) -> bool:
        is_spare_missing = self.needs_spare and not self.spare
        return bool(self.install or self.remove or self.plan.new_overlay or self.hook_files or is_spare_missing)


def work_for(snapshot: Snapshot, choice: Choice, ending: Ending) -> Work:
    plans = [part.candidate.plan for part in ending.chosen.parts]
    plan, contents, active = plans[-1], snapshot.contents, snapshot.active.document
    install = [pin for each in plans for pin in each.install]
    remove = list(dict.fromkeys(package for each in plans for package in each.remove))
    is_our_gpu_build = _is_our_gpu_build_in_site(snapshot, plan)
    needs_spare = is_our_gpu_build and snapshot.settings.autoload and snapshot.is_writable
    pointer = _pointer(snapshot, ending, "in-place" if is_our_gpu_build else choice.placement)
    spare = None
    if needs_spare and plan.lock.runtime not in install:
        spare = next((each for each in contents.overlays if each.name == active.spare), None)
    if spare and not (spare.build and contents.is_intact(spare.packages) and spare.build.version == plan.version):
        spare = None
    differs = any(getattr(pointer, name) != getattr(active, name) for name in pointer.model_fields_set)
    if snapshot.is_writable:
        remove += contents.inventory.inside(HELPER)  # release 0.1.0 installed the hook as a package
    return Work(
        plan=plan,
        install=install,
        remove=remove,
        hook_files=dict(snapshot.outdated_hook) if snapshot.is_writable else {},
        pointer=pointer,
        needs_spare=needs_spare,
        spare=spare,
        moves_pointer=differs if snapshot.is_writable else pointer.overlay != active.overlay,
        verdict=ending.chosen.verdict,
    )


def changes_of(snapshot: Snapshot, work: Work) -> list[Change]:
    old = {package.name: package.version for package in work.remove}
    new = {pin.name: pin.version for pin in work.install}
    before, plan = snapshot.contents.active_overlay, work.plan
    if plan.new_overlay or plan.overlay is not before:
        was = {package.name: package.version for package in (before.packages if before else ())}
        will_be = {each.name: each.version for each in (plan.overlay.packages if plan.overlay else plan.new_overlay)}
        same = {name for name in was if was[name] == will_be.get(name) and name not in plan.repairs}
        old = {name: version for name, version in was.items() if name not in same} | old
        new = {name: version for name, version in will_be.items() if name not in same} | new
    if work.hook_files or HELPER in old:
        new[HELPER] = __version__
        if snapshot.active.content:
            old.setdefault(HELPER, __version__)
    return [Change(name, old.get(name), new.get(name)) for name in sorted({*old, *new})]


def warnings_of(snapshot: Snapshot, ending: Ending, work: Work) -> list[str]:
    parts, proof = ending.chosen.parts, ending.proof
    notes = [
        note for part in parts for note in (*map(Note, part.candidate.plan.lock.skipped), *part.candidate.plan.notes)
    ]
    new = {pin.name: pin for pin in work.install}
    for package in work.remove:
        if not package.ours and package.name != HELPER:
            theirs = f"{package}, which {package.installed_by} installed"
            successor = new.get(package.name)
            notes.append(Note(f"{theirs}, with {successor}.", "replace") if successor else Note(f"{theirs}.", "remove"))
    warnings = [note.sentence(dry_run=snapshot.options.dry_run) for note in notes]
    if proof:
        defects = _known_defects(ending.chosen.candidate.provider.distribution, work.plan, proof.warnings)
        warnings += [*proof.warnings, *ending.chosen.candidate.warnings, *defects]
    return list(dict.fromkeys(warnings))


def pip_shows(ending: Ending) -> str | None:
    plan, base = ending.chosen.candidate.plan, ending.chosen.base
    shown = base.candidate.plan if base else plan
    return f"{shown.build} {shown.version}" if (shown.build, shown.version) != (plan.build, plan.version) else None


def _known_defects(name: str, plan: Plan, found_by_the_test: Sequence[str]) -> list[str]:
    version, said = plan.packages.get(name), " ".join(found_by_the_test)
    advisories = advisories_for(name, version) if version else []
    unsaid = [each for each in advisories if not any(operator in said for operator in each.operators)]
    return [f"In {name} {version}, {each.summary}." for each in unsaid]


def _is_our_gpu_build_in_site(snapshot: Snapshot, plan: Plan) -> bool:
    if plan.has_overlay or plan.build != GPU_RUNTIME:
        return False
    build = snapshot.contents.inventory.gpu_build
    return plan.lock.runtime in plan.install or bool(build and build.ours)


def _pointer(snapshot: Snapshot, ending: Ending, placement: Placement) -> ActiveRuntime:
    candidate, active = ending.chosen.candidate, snapshot.active.document
    plan, backend, packages = candidate.plan, candidate.backend, candidate.plan.packages
    digest = candidate.key.runtime or plan.digest
    if candidate.device == "cpu" and candidate.is_installed:  # other machines go on using it on their GPUs
        backend, digest, packages = active.backend or "cuda", active.digest or digest, active.packages or packages
    build = snapshot.contents.gpu_build
    listed_as = os.path.basename(build.info) if build and not plan.has_overlay and build not in plan.remove else None
    return ActiveRuntime(
        placement="overlay" if plan.has_overlay else placement,
        backend=backend,
        digest=digest,
        overlay=plan.overlay.name if plan.overlay else None,
        listed_as=listed_as,
        libraries=list(plan.libraries),
        packages=packages,
        python=snapshot.machine.python.version,
        swap=None,
        covers=_covered_builds(snapshot, ending) if plan.has_overlay else None,
    )


def _covered_builds(snapshot: Snapshot, ending: Ending) -> list[str]:
    """The builds that the overlay was preferred to. One that the user installs later is preferred to the overlay."""
    covered = set(snapshot.contents.special_builds)
    for part in ending.chosen.parts:
        covered -= {os.path.basename(package.info) for package in part.candidate.plan.remove}
    before = snapshot.active.document.covers
    if snapshot.contents.active_overlay and before is not None:
        covered &= set(before)
    return sorted(covered)
