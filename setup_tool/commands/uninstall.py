"""`uninstall`: removes the overlay, the hook, our records and the GPU packages of ours. A working CPU runtime stays.

Only what we can show that we wrote is deleted. The rest of `.imprint` is named, and another data folder stays.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._plumbing import signals
from .._plumbing.files import draft_of, files_under, is_link, prune
from .._plumbing.words import listed
from ..documents import storage, stored
from ..documents.runs import Change, Uninstalled
from ..environment import hook, journal, overlays
from ..environment.access import LOCK_FILE, locked
from ..environment.inventory import Distribution
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..errors import SetupError, file_errors
from ..install.apply.activate import swap_site, write_files
from ..install.apply.records import DATA_LOCK, delete_recording
from ..install.choose.runtimes import choose
from ..install.prove.attempts import Prover, execute, predict
from ..install.prove.outcome import Outcome
from ..install.prove.stage import Supply
from ..install.shared_settings import remove_shared
from ..install.summary import changes_of
from ..lockfile import lock_path
from ..messages import Progress
from ..options import SHIPPED, Options
from ..packages import GPU_RUNTIME, HELPER, nvidia_library, versions_of
from ..providers import PLUGIN_DISTRIBUTIONS
from ..state import bundle_copy, verdicts
from ..state.settings import PROFILE_FILE, REMEMBERED_FILE, resolve
from ..state.survey import ACTIVE_FILE, CHECKED_FILE, Snapshot, survey
from ..state.tuned import MODELS_FILE, copies_in, tidy_copies
from ..user_python.imprint_runtime.decision import is_same_folder
from ..user_python.imprint_runtime.records import SHARED_FOLDER, TUNED_FILE
from ..user_python.imprint_runtime.tuned import outcomes
from ..user_python.imprint_runtime.tuned.identity import DIGESTS_FILE
from ..user_python.imprint_runtime.tuned.store import COPIES_FOLDER
from ..version import __version__

_OF_DATA_FOLDER: dict[str, type[stored.Stored]] = {
    verdicts.FILE: stored.GpuState,
    MODELS_FILE: stored.SavedModels,
    PROFILE_FILE: stored.SavedProfile,
    TUNED_FILE: stored.TunedModels,
    DIGESTS_FILE: stored.KnownDigests,
    outcomes.TRIES_FILE: stored.Tries,
    outcomes.FILE: stored.SessionOutcomes,
}
_OF_ENVIRONMENT: dict[str, type[stored.Stored]] = {
    ACTIVE_FILE: stored.ActiveRuntime,
    CHECKED_FILE: stored.CheckedFiles,
    REMEMBERED_FILE: stored.Remembered,  # last, since it says which the data folder is
}


def uninstall(options: Options, environment: Environment, progress: Progress) -> Uninstalled:
    environment.require()
    home = environment.home
    with file_errors(home):
        options = replace(options, profile="cpu")
        if not lock_path(resolve(options, environment).locks, "cpu").exists():
            options = replace(options, locks=Path(SHIPPED))
        snapshot = _survey(options, environment)
        builds = snapshot.contents.inventory.builds
        reply = _reply(snapshot, builds[0].version if builds else None)
        if not (reply.removed or _our_gpu_packages(snapshot, [])):
            return reply
        if options.dry_run:
            return _plan(snapshot, None, progress)[1]

        with locked(environment, progress):
            with Transaction(home) as transaction:
                snapshot = _survey(options, environment)  # again, since another run may have come first
                outcome, reply = _plan(snapshot, transaction, progress)
                overlays.sign(environment)
                warnings = swap_site(outcome, None, transaction)
                if snapshot.active.path in _own_records(snapshot):
                    write_files({snapshot.active.path: None}, transaction)
                write_files(hook.files_to_uninstall(environment), transaction)
                signals.past_undoing()
                transaction.commit()
            obstacles = list(filter(None, map(overlays.remove, overlays.removable(environment))))
            obstacles += [f"A running program still uses {folder}." for folder in journal.leftovers(home)]
            bundle_copy.remove_copies(home)
            delete_recording(snapshot.settings, home)
            remove_shared(home / SHARED_FOLDER)
            for path in _own_records(snapshot):
                path.unlink()
            if not (home / TUNED_FILE).exists():
                tidy_copies(home, [])
        if obstacles:
            warnings.append(f"{obstacles[0]} Run `imprint-setup uninstall` again later.")
        else:
            for path in _own_lock_files(home):
                with suppress(OSError):  # on Windows, another run is waiting for it
                    path.unlink()
            prune([str(home / overlays.FOLDER), str(home)], keep=[str(home.parent)])
    return reply.model_copy(update={"warnings": warnings + reply.warnings})


def _survey(options: Options, environment: Environment) -> Snapshot:
    """Surveys as a guest, whatever the locks: a runtime that someone else installed is the one to leave."""
    return replace(survey(options, environment), has_own_locks=False)


def _plan(snapshot: Snapshot, transaction: Transaction | None, progress: Progress) -> tuple[Outcome, Uninstalled]:
    """The outcome of the profile `cpu`, less our GPU packages. With a transaction, its runtime is staged and tested."""
    candidates = choose(snapshot)
    outcome = predict(snapshot, candidates)
    try:
        if transaction:
            outcome = execute(snapshot, candidates, Prover(snapshot, candidates, transaction, progress).attempt)
        else:
            Supply(snapshot).size_to_download(outcome.to_unpack, outcome.plan.lock)
    except SetupError as error:
        # An index that is slow to answer a dry run may answer the real one.
        if error.code == "wheel_missing" or (transaction and error.code in ("download_failed", "index_unreachable")):
            return _without_a_wheel(outcome, error)
        if transaction:
            raise
    plan, remove = outcome.plan, list(outcome.remove)
    must_keep_gpu_build = plan.build == GPU_RUNTIME and GPU_RUNTIME in plan.held
    if not must_keep_gpu_build:
        remove += _our_gpu_packages(snapshot, versions_of(remove))
    outcome = replace(outcome, remove=list(dict.fromkeys(remove)), hook_files={})
    notes = [note.sentence(dry_run=snapshot.options.dry_run) for note in plan.notes]
    return outcome, _reply(snapshot, plan.version, changes_of(outcome), notes)


def _without_a_wheel(predicted: Outcome, error: SetupError) -> tuple[Outcome, Uninstalled]:
    """What is ours goes, and nothing comes. But our GPU build does not go with nothing to take its place."""
    snapshot, inventory = predicted.snapshot, predicted.snapshot.contents.inventory
    our_gpu_build = [build for build in inventory.builds if build.ours and build.name == GPU_RUNTIME]
    if our_gpu_build and inventory.is_importable:
        fix = (
            "The CPU build is to take the GPU build's place. Run this with a network or --wheelhouse; "
            f"or, to be left with no ONNX Runtime, uninstall {GPU_RUNTIME} first."
        )
        raise SetupError(error.code, error.message, fix) from None
    remove = [*our_gpu_build, *inventory.inside(HELPER), *_our_gpu_packages(snapshot, [GPU_RUNTIME])]
    outcome = replace(predicted, install=[], remove=remove, hook_files={})
    left = inventory.builds[0].version if inventory.builds and inventory.is_importable else None
    note = f"The CPU build cannot be installed. {error.message} If you need it, install onnxruntime as any package."
    return outcome, _reply(snapshot, left, changes_of(outcome), [note])


def _our_gpu_packages(snapshot: Snapshot, leaving: Collection[str]) -> list[Distribution]:
    """NVIDIA's libraries and the plugins that we installed, unless a package that stays requires them."""
    ours = snapshot.contents.inventory.removable
    for_the_gpu = [each for each in ours if nvidia_library(each.name) or each.name in PLUGIN_DISTRIBUTIONS]
    return snapshot.contents.neighbours.unneeded(for_the_gpu, leaving)


def _reply(
    snapshot: Snapshot, version_left: str | None, in_site: Sequence[Change] = (), notes: Sequence[str] = ()
) -> Uninstalled:
    environment, home, data_dir = snapshot.environment, snapshot.environment.home, snapshot.settings.data_dir
    changes = {change.name: change for change in in_site if change.name != HELPER}
    ours = bundle_copy.copies_in(home)  # what goes from `.imprint`, each with its files
    for path in [*_own_records(snapshot), *_own_lock_files(home), *journal.leftovers(home)]:
        ours[path] = [str(path)]
    if copies_in(home) and (home / TUNED_FILE in ours or not (home / TUNED_FILE).exists()):
        ours[home / COPIES_FOLDER] = [str(home / COPIES_FOLDER)]
    if (home / SHARED_FOLDER).is_dir():
        ours[home / SHARED_FOLDER] = [str(home / SHARED_FOLDER)]
    for overlay in overlays.removable(environment):  # also those that no program gets
        ours[overlay.folder] = overlays.files_of(overlay)
        for package in overlay.packages:
            changes.setdefault(package.name, Change(package.name, package.version, None))
    removed = sorted(set(map(hook.top_of, hook.files_to_uninstall(environment))))
    if removed:
        changes[HELPER] = Change(HELPER, __version__, None)

    staying = set()
    for entry in home.glob("*"):
        is_searched = entry.name == overlays.FOLDER or entry.name.startswith("locks-")  # the user's own may be vast
        staying.update(files_under(entry) if is_searched else [str(entry)])
    staying.difference_update(*ours.values())
    if home.is_dir() and not is_link(home) and not staying:
        removed.append(home)
    else:
        removed.extend(ours)
    warnings = list(notes)
    if data_dir != home and data_dir.is_dir():
        warnings.append(f"The data folder {data_dir} stays: an application or other environments may use it.")
    unknown = [os.path.relpath(path, home) for path in sorted(staying) if not data_dir.is_relative_to(path)]
    if unknown:
        warnings.append(f"What imprint-setup cannot show to be its own stays in {home}: {listed(unknown)}.")
    return Uninstalled(
        environment=str(environment.root),
        changes=list(changes.values()),
        removed=list(map(str, removed)),
        onnxruntime=version_left,
        warnings=warnings,
        dry_run=snapshot.options.dry_run,
    )


def _own_records(snapshot: Snapshot) -> list[Path]:
    """The records that hold nothing but what we wrote, and the drafts of a run that was killed.

    An application keeps its own keys in some of them.
    """
    home, data_dir = snapshot.environment.home, snapshot.settings.data_dir
    is_a_named_data_folder = data_dir != home and is_same_folder(str(data_dir), str(home))  # through a link
    kinds = _OF_ENVIRONMENT if is_a_named_data_folder else _OF_DATA_FOLDER | _OF_ENVIRONMENT
    ours = []
    for name, kind in kinds.items():
        path = home / name
        if os.path.isfile(draft_of(path)):
            ours.append(Path(draft_of(path)))
        with suppress(SetupError):
            keys = set(storage.read(path, kind, megabytes=64).content)
            if "schema" in keys and keys <= {"schema", *kind.model_fields} and not path.is_symlink():
                ours.append(path)
    return ours


def _own_lock_files(home: Path) -> list[Path]:
    """A file lock is empty."""
    locks = [home / DATA_LOCK, home / LOCK_FILE]
    return [path for path in locks if os.path.isfile(path) and not path.is_symlink() and path.stat().st_size == 0]
