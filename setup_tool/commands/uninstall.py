"""`uninstall`: removes the overlay, the hook, our records and the GPU packages of ours. A working CPU runtime stays."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .._plumbing import signals
from .._plumbing.files import draft_of, files_under, is_link
from .._plumbing.words import listed
from ..documents import storage
from ..documents.runs import Change, Uninstalled
from ..documents.stored import (
    ActiveRuntime,
    CheckedFiles,
    GpuState,
    KnownDigests,
    Remembered,
    SavedModels,
    SavedProfile,
    Stored,
    TunedModels,
)
from ..environment import hook, overlays, recovery
from ..environment.access import HOLDER_FILE, LOCK_FILE, holder_of, locked
from ..environment.inventory import Distribution
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..errors import SetupError, file_errors
from ..host.driver import Probe
from ..install.apply.activate import swap_site, write_files
from ..install.apply.records import DATA_LOCK
from ..install.choose.runtimes import choose
from ..install.prove.attempts import execute, predict
from ..install.prove.outcome import Outcome
from ..install.prove.prover import Prover
from ..install.prove.supply import Supply
from ..install.summary import changes_of
from ..lockfile import lock_path
from ..messages import Progress
from ..options import SHIPPED, Options
from ..packages import GPU_RUNTIME, HELPER, nvidia_library
from ..providers import PLUGIN_DISTRIBUTIONS
from ..state import bundle_copy, verdicts
from ..state.checked_files import CHECKED_FILE
from ..state.settings import PROFILE_FILE, REMEMBERED_FILE, resolve
from ..state.survey import ACTIVE_FILE, Snapshot, survey
from ..state.tuned import MODELS_FILE
from ..user_python.imprint_runtime.decision import is_same_folder
from ..user_python.imprint_runtime.records import TUNED_FILE
from ..user_python.imprint_runtime.tuned.identity import DIGESTS_FILE
from ..version import __version__

_NO_WHEEL = ("wheel_missing", "download_failed", "index_unreachable")  # the codes of errors
_OF_DATA_FOLDER: dict[str, type[Stored]] = {
    verdicts.FILE: GpuState,
    MODELS_FILE: SavedModels,
    PROFILE_FILE: SavedProfile,
    TUNED_FILE: TunedModels,
    DIGESTS_FILE: KnownDigests,
}
_OF_ENVIRONMENT: dict[str, type[Stored]] = {
    ACTIVE_FILE: ActiveRuntime,
    CHECKED_FILE: CheckedFiles,
    REMEMBERED_FILE: Remembered,  # last, since it says which the data folder is
}
_RECORDS = _OF_DATA_FOLDER | _OF_ENVIRONMENT


@dataclass(frozen=True)
class _Removal:
    outcome: Outcome
    left: str | None  # the version of the runtime that stays
    notes: list[str]


def uninstall(options: Options, environment: Environment, progress: Progress) -> Uninstalled:
    environment.require()
    with file_errors(environment.home):
        options = replace(options, profile="cpu")
        if not lock_path(resolve(options, environment).locks, "cpu").exists():
            options = replace(options, locks=Path(SHIPPED))
        snapshot = _survey(options, environment)
        if not _has_been_here(snapshot):
            builds = snapshot.contents.inventory.builds
            return _reply(snapshot, [], [], builds[0].version if builds else None, [])
        if options.dry_run:
            return _describe(snapshot, _predict(snapshot))
        return _carry_out(options, environment, progress)


def _carry_out(options: Options, environment: Environment, progress: Progress) -> Uninstalled:
    home = environment.home
    with locked(environment, progress):
        with Transaction(home) as transaction:
            snapshot = _survey(options, environment)
            removal = _prepare(snapshot, transaction, progress)
            reply = _describe(snapshot, removal)
            overlays.sign(environment)
            warnings = swap_site(removal.outcome, None, transaction, progress)
            pointer = {path: None for path in own_records(snapshot) if path == snapshot.active.path}
            write_files({**pointer, **hook.files_to_uninstall(environment)}, transaction)
            signals.past_undoing()
            transaction.commit()
        obstacles = list(filter(None, map(overlays.remove, overlays.removable(environment))))
        obstacles += [f"A running program still uses {folder}." for folder in recovery.leftovers(home)]
        bundle_copy.remove_copies(home)
        for path in [*drafts(home), *own_records(snapshot)]:
            path.unlink()
    if obstacles:
        warnings.append(f"{obstacles[0]} Run `imprint-setup uninstall` again later.")
    else:
        _remove_home(home)
    return reply.model_copy(update={"warnings": warnings + reply.warnings})


def _prepare(snapshot: Snapshot, transaction: Transaction, progress: Progress) -> _Removal:
    """Stages and tests the CPU runtime, if site-packages needs one."""
    candidates = choose(snapshot)
    prover = Prover(snapshot, candidates, transaction, progress)
    try:
        return _leaving_a_runtime(execute(snapshot, candidates, prover.attempt))
    except SetupError as error:
        if error.code not in _NO_WHEEL:
            raise
        return _without_a_wheel(predict(snapshot, candidates), error)


def _predict(snapshot: Snapshot) -> _Removal:
    outcome = predict(snapshot, choose(snapshot))
    try:
        Supply(snapshot).size_to_download(outcome.to_unpack, outcome.plan.lock)
    except SetupError as error:
        if error.code == "wheel_missing":  # an index that is slow to answer now may answer the real run
            return _without_a_wheel(outcome, error)
    return _leaving_a_runtime(outcome)


def _leaving_a_runtime(outcome: Outcome) -> _Removal:
    """The outcome of the profile `cpu`, less our GPU packages."""
    snapshot, plan = outcome.snapshot, outcome.plan
    remove = list(outcome.remove)
    must_keep_gpu_build = plan.build == GPU_RUNTIME and GPU_RUNTIME in plan.held
    if not must_keep_gpu_build:
        remove += _our_gpu_packages(snapshot, [package.name for package in remove])
    notes = [note.sentence(dry_run=snapshot.options.dry_run) for note in plan.notes]
    return _Removal(replace(outcome, remove=list(dict.fromkeys(remove)), hook_files={}), plan.version, notes)


def _without_a_wheel(predicted: Outcome, error: SetupError) -> _Removal:
    """The removal when the CPU build cannot be had: what is ours goes, and nothing comes.

    But our GPU build does not go with nothing to take its place.
    """
    snapshot = predicted.snapshot
    inventory = snapshot.contents.inventory
    our_gpu_build = [build for build in inventory.builds if build.ours and build.name == GPU_RUNTIME]
    if our_gpu_build and inventory.is_importable:
        fix = (
            "The CPU build is to take the GPU build's place. Run this with a network or --wheelhouse; "
            f"or, to be left with no ONNX Runtime, uninstall {GPU_RUNTIME} first."
        )
        raise SetupError(error.code, error.message, fix) from None
    remove = [*our_gpu_build, *inventory.inside(HELPER), *_our_gpu_packages(snapshot, [GPU_RUNTIME])]
    outcome = replace(predicted, install=[], remove=remove, hook_files={})
    if inventory.builds and inventory.is_importable:
        return _Removal(outcome, inventory.builds[0].version, [f"ONNX Runtime was left as it is. {error.message}"])
    note = f"The CPU build cannot be installed. {error.message} If you need it, install onnxruntime as any package."
    return _Removal(outcome, None, [note])


def _remove_home(home: Path) -> None:
    """A link is the user's, and stays. So does a folder with anything in it."""
    for path in own_lock_files(home):
        with suppress(OSError):  # on Windows, another run is waiting for it
            path.unlink()
    for folder in (home / overlays.FOLDER, home):
        if not is_link(folder):
            with suppress(OSError):
                folder.rmdir()


def _survey(options: Options, environment: Environment) -> Snapshot:
    """Surveys as a guest, whatever the locks: a runtime that someone else installed is the one to leave."""
    return replace(survey(options, environment, Probe()), has_own_locks=False)


def _has_been_here(snapshot: Snapshot) -> bool:
    environment = snapshot.environment
    return bool(_ours_at_home(snapshot) or hook.files_to_uninstall(environment) or _our_gpu_packages(snapshot, []))


def _ours_at_home(snapshot: Snapshot) -> list[Path]:
    """`.imprint` itself, if it holds nothing else."""
    environment, home = snapshot.environment, snapshot.environment.home
    if home.is_dir() and not is_link(home) and not others_files(snapshot):
        return [home]
    folders = [overlay.folder for overlay in overlays.removable(environment)]
    folders += [*bundle_copy.copies_in(home), *recovery.leftovers(home)]
    return [*own_records(snapshot), *own_lock_files(home), *folders]


def _our_gpu_packages(snapshot: Snapshot, leaving: list[str]) -> list[Distribution]:
    """NVIDIA's libraries and the plugins that we installed, unless a package that stays requires them."""
    ours = []
    for package in snapshot.contents.inventory.all:
        is_for_the_gpu = nvidia_library(package.name) or package.name in PLUGIN_DISTRIBUTIONS
        if is_for_the_gpu and package.ours and package.record:
            ours.append(package)
    return snapshot.contents.neighbours.unneeded(ours, leaving)


def _describe(snapshot: Snapshot, removal: _Removal) -> Uninstalled:
    environment, data_dir = snapshot.environment, snapshot.settings.data_dir
    changes = [change for change in changes_of(removal.outcome) if change.name != HELPER]
    for overlay in overlays.removable(environment):  # also those that no program gets
        named = {change.name for change in changes}
        changes += [Change(each.name, each.version, None) for each in overlay.packages if each.name not in named]
    files = {hook.top_of(path) for path in hook.files_to_uninstall(environment)}
    if files:
        changes.append(Change(HELPER, __version__, None))
    warnings = list(removal.notes)
    if data_dir != environment.home:
        warnings.append(f"The data folder {data_dir} stays: an application or other environments may use it.")
    others = [path for path in others_files(snapshot) if not data_dir.is_relative_to(path)]
    if others:
        names = listed(Path(path).relative_to(environment.home) for path in others)
        warnings.append(f"What imprint-setup cannot show to be its own stays in {environment.home}: {names}.")
    return _reply(snapshot, changes, [*sorted(files), *_ours_at_home(snapshot)], removal.left, warnings)


def _reply(
    snapshot: Snapshot, changes: list[Change], removed: list[Path], version: str | None, warnings: list[str]
) -> Uninstalled:
    return Uninstalled(
        environment=str(snapshot.environment.root),
        changes=changes,
        removed=[str(path) for path in removed],
        onnxruntime=version,
        warnings=warnings,
        dry_run=snapshot.options.dry_run,
    )


def own_records(snapshot: Snapshot) -> list[Path]:
    """The records that hold nothing but what we wrote. An application keeps its own keys in some of them."""
    home, data_dir = snapshot.environment.home, snapshot.settings.data_dir
    is_a_named_data_folder = data_dir != home and is_same_folder(str(data_dir), str(home))  # through a link
    kinds = _OF_ENVIRONMENT if is_a_named_data_folder else _RECORDS
    return [home / name for name, kind in kinds.items() if _is_wholly_ours(home / name, kind)]


def own_lock_files(home: Path) -> list[Path]:
    """A file lock is empty."""
    locks = [home / DATA_LOCK, home / LOCK_FILE]
    return [path for path in locks if os.path.isfile(path) and not path.is_symlink() and path.stat().st_size == 0]


def drafts(home: Path) -> list[Path]:
    """The half-written records of a run that was killed."""
    return [Path(draft) for name in _RECORDS if os.path.isfile(draft := draft_of(home / name))]


def others_files(snapshot: Snapshot) -> list[str]:
    """All that would be left in `.imprint` without ours."""
    environment, home = snapshot.environment, snapshot.environment.home
    ours = set(map(str, [*own_records(snapshot), *own_lock_files(home), *drafts(home)]))
    if (holder_of(home) or "").isdecimal():
        ours.add(str(home / HOLDER_FILE))
    for overlay in overlays.removable(environment):
        ours.update(overlays.files_of(overlay))
    for files in bundle_copy.copies_in(home).values():
        ours.update(files)
    swaps = recovery.leftovers(home)
    entries = [entry for entry in sorted(home.glob("*")) if entry not in swaps]
    return [path for entry in entries for path in _files_or_folder(entry) if path not in ours]


def _files_or_folder(entry: Path) -> list[str]:
    """Only `overlays` and the like are searched. The user's own folder may be vast."""
    if entry.name == overlays.FOLDER or entry.name.startswith("locks-"):
        return files_under(entry)
    return [str(entry)]


def _is_wholly_ours(path: Path, kind: type[Stored]) -> bool:
    with suppress(SetupError):
        content = storage.read(path, kind, megabytes=64).content
        return not path.is_symlink() and "schema" in content and set(content) <= {"schema", *kind.model_fields}
    return False
