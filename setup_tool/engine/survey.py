"""Reads everything that the choice rests on, once, into a snapshot. It changes nothing."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from .. import shipped
from .._plumbing.files import writable
from ..documents import storage
from ..documents.storage import StoredFile
from ..documents.stored import ActiveRuntime, CheckedFiles, CheckedPackage, SavedModels
from ..environment import hook, project, swap_folder
from ..environment.fit import misfits
from ..environment.integrity import verify
from ..environment.inventory import Distribution, Inventory
from ..environment.locate import Environment
from ..environment.neighbours import Neighbours
from ..environment.overlays import read_overlays
from ..environment.plan import Contents
from ..errors import SetupError
from ..host import machine
from ..host.adapters import detect_graphics
from ..host.driver import Probe
from ..lockfile.lock import REQUIRED_LOCKS, Lock, digest
from ..lockfile.read import locks_in, read_lock
from ..options import Options
from ..packages import GPU_RUNTIME
from ..providers import MAIN, ON_CPU, PROVIDERS, allowed_fallbacks, needs_graphics
from ..smoke.report import SYSTEM_LIBRARIES
from ..smoke.run import unloadable
from ..target.imprint_runtime import loading, records
from ..target.imprint_runtime.decision import Decision, Layout, decide, first_with_runtime
from ..target.imprint_runtime.folders import special_build_in
from .gates import Machine
from .models import MODELS_FILE
from .settings import Settings, resolve
from .verdicts import Verdicts, read_verdicts

ACTIVE_FILE = "runtime.json"
CHECKED_FILE = "files.json"


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    options: Options
    settings: Settings
    machine: Machine
    locks: Mapping[str, Lock]  # as this interpreter sees them
    has_own_locks: bool  # which are followed exactly; a copy of the shipped ones is not
    contents: Contents
    active: StoredFile[ActiveRuntime]
    decision: Decision  # what a program gets now, unless its variables or start-up code interfere
    verdicts: Verdicts
    models: StoredFile[SavedModels]
    loads_now: frozenset[str] = frozenset()  # system libraries that a verdict blamed
    preloaded: Sequence[str] = ()  # NVIDIA's libraries in LD_PRELOAD
    checked_file: StoredFile[CheckedFiles]
    checked: Mapping[str, CheckedPackage]
    all_hashed: bool = False  # whatever the files' times
    outdated_hook: Mapping[Path, bytes | None]
    project_needs_cpu_build: bool = False
    is_writable: bool = True
    has_unfinished_swap: bool = False
    time: datetime

    @property
    def environment(self) -> Environment:
        return self.contents.environment

    @property
    def is_overlay_missing(self) -> bool:
        overlay = self.active.document.overlay
        if self.has_unfinished_swap:  # programs may be on its bridge
            return False
        return bool(overlay) and all(each.name != overlay for each in self.contents.overlays)

    @property
    def is_hook_missing(self) -> bool:
        """Files of an earlier release's hook still work, although they are fewer."""
        if not self.settings.autoload:
            return True
        missing = [path.name for path, content in self.outdated_hook.items() if content and not path.is_file()]
        is_of_another_release = any(path.name == hook.AUTOLOAD and path.is_file() for path in self.outdated_hook)
        return hook.PTH in missing if is_of_another_release else bool(missing)


def survey(options: Options, environment: Environment, probe: Probe) -> Snapshot:
    settings = resolve(options, environment)
    if settings.profile != "cpu":  # which must not wake a GPU
        probe.start()
    locks = _read_locks(settings, environment)
    active = storage.read(environment.home / ACTIVE_FILE, ActiveRuntime)
    verdicts = read_verdicts(settings.data_dir)
    decision = decide(layout_of(environment, settings.data_dir))
    is_writable = writable(environment.home)
    if environment.exists:
        is_writable = is_writable and writable(Path(environment.python.scheme["purelib"]))
    unchecked = Snapshot(
        options=options,
        settings=settings,
        locks=locks,
        has_own_locks=not _are_the_shipped_pins(settings.locks),
        contents=_read_contents(environment, active.document, decision),
        active=active,
        decision=decision,
        verdicts=verdicts,
        models=storage.read(settings.data_dir / MODELS_FILE, SavedModels),
        loads_now=_loads_now(verdicts, environment) if settings.profile != "cpu" else frozenset(),
        preloaded=loading.preloaded(),
        checked_file=_read_checked(environment, settings),
        checked={},
        outdated_hook=_outdated_hook(environment, settings),
        project_needs_cpu_build=project.project_needs_cpu_build(environment),
        is_writable=is_writable,
        has_unfinished_swap=swap_folder.half_done(environment.home),
        time=datetime.now(UTC),
        machine=_ask_machine(settings, environment, probe),  # last, to give the driver its time
    )
    return with_files_checked(unchecked, all_hashed=options.repair)


def with_files_checked(snapshot: Snapshot, *, all_hashed: bool) -> Snapshot:
    packages = packages_to_check(snapshot)
    hashed = {each for each in packages if all_hashed or _is_worth_hashing(each, snapshot)}
    known = {} if all_hashed else snapshot.checked_file.document.packages
    integrity = verify(packages, hashed, known, snapshot.environment.root)
    unfit = misfits(packages, snapshot.machine.python, snapshot.environment.home)
    contents = replace(snapshot.contents, damaged=unfit | integrity.damaged)
    return replace(snapshot, contents=contents, checked=integrity.checked, all_hashed=all_hashed)


def packages_to_check(snapshot: Snapshot) -> list[Distribution]:
    inventory = snapshot.contents.inventory
    names = sorted({pin.name for lock in snapshot.locks.values() for pin in lock.pins})
    locked = [package for name in names for package in inventory.inside(name)]
    in_overlays = [package for overlay in snapshot.contents.overlays for package in overlay.packages]
    return list(dict.fromkeys([*inventory.builds, *inventory.nvidia, *locked, *in_overlays]))


def layout_of(environment: Environment, data_dir: Path) -> Layout:
    """The environment as the start-up hook of a program finds it."""
    sites = environment.python.sites_of_programs if environment.exists else []
    return Layout(
        home=str(environment.home),
        record=records.active(str(environment.home)),
        state=records.gpu_state(str(data_dir)),
        python=environment.python.version,
        sites=sites,
        found=first_with_runtime(sites),
    )


def _read_contents(environment: Environment, active: ActiveRuntime, decision: Decision) -> Contents:
    inventory, overlays = Inventory(environment), read_overlays(environment)
    active_overlay = next((each for each in overlays if each.name == active.overlay), None)
    gpu_build = inventory.gpu_build
    in_use = next((each for each in inventory.builds if each.info == decision.build), None)
    # The user has installed a build since the overlay was made. It is theirs, although it overwrote the CPU build.
    has_replaced_overlay = bool(in_use and active_overlay and not decision.is_overlay_damaged)
    if has_replaced_overlay:
        active_overlay = None
    if in_use and in_use.name == GPU_RUNTIME and not in_use.ours:
        is_recorded = active.listed_as == os.path.basename(in_use.info)
        gpu_build = in_use if has_replaced_overlay or is_recorded else gpu_build
    sites = environment.python.own_sites_first if environment.exists else []
    return Contents(
        environment=environment,
        inventory=inventory,
        neighbours=Neighbours(inventory, environment.python.markers),
        damaged={},
        overlays=overlays,
        active_overlay=active_overlay,
        manager=project.manager_of(environment, inventory),
        gpu_build=gpu_build,
        special_builds=list(filter(None, map(special_build_in, sites))),
    )


def _is_worth_hashing(package: Distribution, snapshot: Snapshot) -> bool:
    """Someone else's gigabytes of NVIDIA libraries matter only where there is a GPU to use them."""
    inventory, driver = snapshot.contents.inventory, snapshot.machine.driver
    if package.ours:
        return True
    if package in inventory.nvidia or package in inventory.builds:
        return snapshot.machine.insists or bool(driver and driver.state == "answering")
    return snapshot.has_own_locks


def _ask_machine(settings: Settings, environment: Environment, probe: Probe) -> Machine:
    if settings.profile == "cpu":
        return Machine(environment.python)
    graphics = detect_graphics() if needs_graphics(settings.fallback) else None
    return Machine(environment.python, probe.driver(), graphics, machine.has_other_gpu(), settings.profile == "gpu")


def _read_locks(settings: Settings, environment: Environment) -> dict[str, Lock]:
    """A lock that this run cannot use serves only for advice, so a fault in it stops nothing."""
    needed = [ON_CPU] if settings.profile == "cpu" else [ON_CPU, MAIN, *allowed_fallbacks(settings.fallback)]
    locks = {}
    for name in locks_in(settings.locks):
        try:
            locks[name] = read_lock(settings.locks, name).select(environment.python.markers)
        except SetupError:
            if PROVIDERS[name] in needed:
                raise
    return locks


def _are_the_shipped_pins(folder: Path) -> bool:
    def pins_in(place: Path) -> list[str]:
        return [digest(read_lock(place, name).pins, {}) for name in REQUIRED_LOCKS]

    with suppress(SetupError):
        return folder == shipped.LOCKS or pins_in(folder) == pins_in(shipped.LOCKS)
    return False


def _loads_now(verdicts: Verdicts, environment: Environment) -> frozenset[str]:
    blamed = {verdict.blamed for verdict in verdicts.history if verdict.blamed and verdict.blamed in SYSTEM_LIBRARIES}
    return frozenset(blamed.difference(unloadable(environment.python, sorted(blamed))) if blamed else ())


def _read_checked(environment: Environment, settings: Settings) -> StoredFile[CheckedFiles]:
    """For a read-only environment they are kept in the data folder, which other environments may share."""

    def read(path: Path) -> StoredFile[CheckedFiles]:
        try:
            file = storage.read(path, CheckedFiles, megabytes=64)
        except SetupError as error:
            return StoredFile(path, CheckedFiles(), {}, error.message, megabytes=64, durable=False)
        if file.unreadable and path.stat().st_size == 0:  # as a power cut leaves it, and not worth setting aside
            file = replace(file, unreadable=None)
        return replace(file, durable=False)

    at_home = read(environment.home / CHECKED_FILE)
    if writable(environment.home):
        return at_home
    name = hashlib.sha256(os.fsencode(environment.root)).hexdigest()[:12]
    elsewhere = read(settings.data_dir / f"files-{name}.json")
    return elsewhere if elsewhere.content else replace(at_home, path=elsewhere.path)


def _outdated_hook(environment: Environment, settings: Settings) -> dict[Path, bytes | None]:
    files = hook.wanted_files(environment, helper=True, autoload=settings.autoload)
    return hook.outdated(files) if environment.exists else files
