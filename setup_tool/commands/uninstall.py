"""`uninstall`: removes the overlay, the hook, our records and the GPU packages of ours. A working CPU runtime stays."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..documents.runs import Change, Uninstalled
from ..engine.activate import swap_site, write_files
from ..engine.choose import Choice, choose
from ..engine.execute import Ending, execute, predict
from ..engine.settings import SHIPPED, resolve
from ..engine.survey import Snapshot, survey
from ..engine.trial import Prover
from ..engine.work import Work, changes_of, work_for
from ..environment import hook, overlays
from ..environment.access import LOCK_FILE, locked
from ..environment.inventory import Distribution
from ..environment.journal import Transaction
from ..environment.locate import Environment
from ..host.driver import Probe
from ..lockfile.read import lock_path
from ..messages import Progress
from ..options import Options
from ..packages import GPU_RUNTIME, HELPER, WEBGPU_PLUGIN, nvidia_library
from ..version import __version__


def uninstall(options: Options, environment: Environment, progress: Progress) -> Uninstalled:
    environment.require()
    options = replace(options, profile="cpu")
    if not lock_path(resolve(options, environment).locks, "cpu").exists():
        options = replace(options, locks=Path(SHIPPED))
    snapshot = _survey(options, environment)
    if not _has_been_here(snapshot):
        builds = snapshot.contents.inventory.builds
        return _reply(snapshot, [], [], builds[0].version if builds else None, [])
    if options.dry_run:
        choice = choose(snapshot)
        return _foreseen(snapshot, _work(snapshot, choice, predict(choice)))

    with locked(environment, progress), Transaction(environment.home) as transaction:
        snapshot = _survey(options, environment)
        choice = choose(snapshot)
        prover = Prover(snapshot, choice, transaction, progress)
        ending = execute(choice, prover, keeps_gpu_build=False)
        work = _work(snapshot, choice, ending)
        reply = _foreseen(snapshot, work)
        warnings = swap_site(snapshot, work.remove, [prover.staged(ending.chosen.step)], transaction, progress)
        write_files({snapshot.active.path: None, **_hook_files(environment)})
        transaction.commit()
        if in_use := overlays.remove_all_but(environment, None):
            warnings.append(f"A running program still uses {in_use[0]}. Run `imprint-setup uninstall` again later.")
        for path in environment.home.iterdir():
            if path.is_file() and path.name != LOCK_FILE:
                path.unlink()
    if not in_use:
        with suppress(OSError):
            shutil.rmtree(environment.home)
    return reply.model_copy(update={"warnings": warnings + reply.warnings})


def _survey(options: Options, environment: Environment) -> Snapshot:
    """As a guest, whatever the locks: a runtime that someone else installed is the one to leave."""
    return replace(survey(options, environment, Probe()), has_own_locks=False)


def _has_been_here(snapshot: Snapshot) -> bool:
    environment = snapshot.environment
    return bool(environment.home.exists() or _hook_files(environment) or _our_gpu_packages(snapshot, []))


def _hook_files(environment: Environment) -> dict[Path, bytes | None]:
    return hook.outdated(hook.wanted_files(environment, helper=False, autoload=False))


def _work(snapshot: Snapshot, choice: Choice, ending: Ending) -> Work:
    work = work_for(snapshot, choice, ending)
    stays_on_gpu_build = work.plan.build == GPU_RUNTIME and GPU_RUNTIME in work.plan.held
    unneeded = [] if stays_on_gpu_build else _our_gpu_packages(snapshot, [each.name for each in work.remove])
    return replace(work, remove=list(dict.fromkeys([*work.remove, *unneeded])), hook_files={})


def _our_gpu_packages(snapshot: Snapshot, going: list[str]) -> list[Distribution]:
    ours = [each for each in snapshot.contents.inventory.all if each.ours]
    for_the_gpu = [each for each in ours if nvidia_library(each.name) or each.name == WEBGPU_PLUGIN]
    return snapshot.contents.neighbours.unneeded(for_the_gpu, going)


def _foreseen(snapshot: Snapshot, work: Work) -> Uninstalled:
    environment, data_dir = snapshot.environment, snapshot.settings.data_dir
    changes = [change for change in changes_of(snapshot, work) if change.name != HELPER]
    files = {path.parent if path.parent.name == hook.PACKAGE else path for path in _hook_files(environment)}
    if files:
        changes.append(Change(HELPER, __version__, None))
    warnings = list(work.plan.notes)
    if data_dir != environment.home:
        warnings.append(f"The data folder {data_dir} stays: an application or other environments may use it.")
    return _reply(snapshot, changes, [*sorted(files), environment.home], work.plan.version, warnings)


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
