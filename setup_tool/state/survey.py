"""Reads everything that a run goes by, once, into a snapshot, and records what it read. It changes nothing."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from .. import shipped
from .._plumbing import reads
from .._plumbing.files import writable
from .._plumbing.reads import Reads
from ..documents import storage
from ..documents.runs import ModelSetting
from ..documents.storage import StoredFile
from ..documents.stored import ActiveRuntime, CheckedFiles, CheckedPackage
from ..environment import hook, journal
from ..environment.contents import Contents, read_contents
from ..environment.integrity import misfits, verify
from ..environment.interpreter import Interpreter
from ..environment.inventory import Distribution
from ..environment.locate import Environment
from ..errors import SetupError
from ..host.driver import Driver, Graphics, Probe, detect, detect_graphics
from ..host.hardware import tables
from ..lockfile import REQUIRED_LOCKS, Lock, digest, locks_in, read_lock
from ..options import Options
from ..packages import versions_of
from ..providers import PROVIDERS
from ..smoke.causes import SYSTEM_LIBRARIES, unloadable
from ..user_python.imprint_runtime import cuda, records
from ..user_python.imprint_runtime.decision import Decision, Layout, decide, first_with_runtime
from .settings import Settings, require_projects_locks, resolve
from .tuned import as_checked_settings
from .tuned_here import TunedHere
from .verdicts import Verdicts, read_verdicts

ACTIVE_FILE = "runtime.json"
CHECKED_FILE = "files.json"  # the files whose content is known to be right, so that they are not hashed again


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    options: Options
    settings: Settings
    driver: Driver | None  # None where it was not asked, as under the profile `cpu`
    graphics: Graphics | None  # likewise
    locks: Mapping[str, Lock]  # as this interpreter sees them
    has_own_locks: bool  # which are followed exactly; a copy of the shipped ones is not
    contents: Contents
    active: StoredFile[ActiveRuntime]
    decision: Decision  # what a program gets now, unless its variables or start-up code interfere
    verdicts: Verdicts
    tuned_here: TunedHere
    models: Sequence[ModelSetting]
    loads_now: frozenset[str]  # of the system libraries that a verdict blamed
    preloaded: Sequence[str]  # NVIDIA's libraries in LD_PRELOAD
    checked_file: StoredFile[CheckedFiles]
    checked: Mapping[str, CheckedPackage] = field(default_factory=dict)  # what to put in that file
    all_hashed: bool = False  # whatever the files' times
    outdated_hook: Mapping[Path, bytes | None]
    is_hook_missing: bool
    is_writable: bool
    has_unfinished_swap: bool
    time: datetime
    reads: Reads  # the files and folders that all this comes from

    @property
    def environment(self) -> Environment:
        return self.contents.environment

    @property
    def python(self) -> Interpreter:
        return self.environment.python

    @property
    def has_nvidia_gpu(self) -> bool:
        return self.driver is not None and self.driver.state == "answering"

    @property
    def is_overlay_missing(self) -> bool:
        named = self.active.document.overlay
        if not named or self.has_unfinished_swap:  # programs may be on its temporary overlay
            return False
        return all(overlay.name != named for overlay in self.contents.overlays)


def survey(options: Options, environment: Environment, probe: Probe = detect) -> Snapshot:
    return with_files_checked(survey_unchecked(options, environment, {}, probe), all_hashed=options.repair)


def surveyed_again(before: Snapshot) -> Snapshot:
    return survey(before.options, before.environment)


def survey_unchecked(options: Options, environment: Environment, read: Reads, probe: Probe = detect) -> Snapshot:
    """No package counts as damaged yet. `read` is filled as it goes, and so also shows how far a failed survey came."""
    with reads.recording(read):
        with reads.about("environment"):  # what the interpreter's description of itself rests on
            reads.note(environment.python.executable, environment.root / "pyvenv.cfg")
            if environment.exists:
                for site in environment.python.own_sites_first:
                    reads.note(*Path(site).glob("*.pth"))
        reads.note(environment.home, *shipped.DATA.glob("*.toml"))
        tables()  # now, so that `choose` finds them read
        settings = resolve(options, environment)
        with reads.about("environment"):
            reads.note(*environment.reads)
        with reads.about("locks"):
            require_projects_locks(settings)
            locks = _read_locks(settings, environment)
            has_own_locks = not _are_the_shipped_pins(settings.locks)
        active = storage.read(environment.home / ACTIVE_FILE, ActiveRuntime)
        verdicts = read_verdicts(settings.data_dir)
        decision = decide(layout_of(environment, settings.data_dir))
        with reads.about("environment"):
            cuda_majors = [lock.cuda_major for lock in locks.values()]
            contents = read_contents(environment, active.document, decision, cuda_majors)
            for package in packages_to_check(contents, locks):
                reads.note(package.info, os.path.join(package.info, "RECORD"))
                reads.note(*(line.path for line in package.record or () if not line.name.endswith(".pyc")))
            outdated_hook = hook.wanted_files(environment, autoload=settings.autoload)
            if environment.exists:  # otherwise those paths are the base Python's
                outdated_hook = hook.outdated(outdated_hook)
        tuned = TunedHere(settings, environment, decision, may_write=bool(options.command) and not options.dry_run)
        return Snapshot(
            options=options,
            settings=settings,
            locks=locks,
            has_own_locks=has_own_locks,
            contents=contents,
            active=active,
            decision=decision,
            verdicts=verdicts,
            tuned_here=tuned,
            models=[
                *as_checked_settings(settings.tuned.document.checked, decision, contents.inventory),
                *tuned.as_settings(tuned.entries),
            ],
            loads_now=_loads_now(verdicts, environment, settings),
            preloaded=cuda.preloaded(),
            checked_file=_checked_file(environment, settings.data_dir),
            outdated_hook=outdated_hook,
            is_hook_missing=not settings.autoload or hook.is_missing(outdated_hook),
            is_writable=_is_writable(environment),
            has_unfinished_swap=journal.half_done(environment.home),
            time=datetime.now(UTC),
            graphics=detect_graphics() if settings.needs_graphics else None,
            driver=probe() if settings.profile != "cpu" else None,  # which must not wake a GPU
            reads=read,
        )


def with_files_checked(snapshot: Snapshot, *, all_hashed: bool) -> Snapshot:
    """Compares the packages' files with their RECORD. Without `all_hashed`, most only by their size and time."""
    packages = packages_to_check(snapshot.contents, snapshot.locks)
    if all_hashed:
        integrity = verify(packages, packages, {}, snapshot.environment.root)
    else:
        hashed = {package for package in packages if _is_worth_hashing(package, snapshot)}
        integrity = verify(packages, hashed, snapshot.checked_file.document.packages, snapshot.environment.root)
    unfit = misfits(packages, snapshot.python, snapshot.environment.home)
    contents = replace(snapshot.contents, damaged=unfit | integrity.damaged)
    return replace(snapshot, contents=contents, checked=integrity.checked, all_hashed=all_hashed)


def packages_to_check(contents: Contents, locks: Mapping[str, Lock]) -> list[Distribution]:
    """The runtime's, those that a lock pins, and those in overlays."""
    pinned: dict[str, str] = {}
    for lock in locks.values():
        pinned |= versions_of(lock.pins)
    packages = [*contents.inventory.builds, *contents.inventory.nvidia]
    for name in sorted(pinned):
        packages += contents.inventory.inside(name)
    return list(dict.fromkeys([*packages, *contents.in_overlays]))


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
        data_folder=str(data_dir),
    )


def _is_worth_hashing(package: Distribution, snapshot: Snapshot) -> bool:
    """Someone else's gigabytes of NVIDIA libraries matter only where there is a GPU to use them."""
    inventory = snapshot.contents.inventory
    if package.ours:
        return True
    if package in inventory.nvidia or package in inventory.builds:
        return snapshot.settings.profile == "gpu" or snapshot.has_nvidia_gpu
    return snapshot.has_own_locks


def _is_writable(environment: Environment) -> bool:
    if environment.exists and not writable(Path(environment.python.scheme["purelib"])):
        return False
    return writable(environment.home)


def _read_locks(settings: Settings, environment: Environment) -> dict[str, Lock]:
    """A lock that this run cannot use serves only for advice, so a fault in it stops nothing."""
    locks = {}
    for name in locks_in(settings.locks):
        if name not in PROVIDERS:
            continue
        try:
            locks[name] = read_lock(settings.locks, name).select(environment.python.markers)
        except SetupError:
            if PROVIDERS[name] in settings.providers:
                raise
    return locks


def _are_the_shipped_pins(folder: Path) -> bool:
    def pins_in(place: Path) -> list[str]:
        return [digest(read_lock(place, name).pins, {}) for name in REQUIRED_LOCKS]

    with suppress(SetupError):
        return folder == shipped.LOCKS or pins_in(folder) == pins_in(shipped.LOCKS)
    return False


def _loads_now(verdicts: Verdicts, environment: Environment, settings: Settings) -> frozenset[str]:
    blamed = verdicts.blamed.intersection(SYSTEM_LIBRARIES)
    if not blamed or settings.profile == "cpu":
        return frozenset()
    return blamed.difference(unloadable(environment.python, sorted(blamed)))


def _checked_file(environment: Environment, data_dir: Path) -> StoredFile[CheckedFiles]:
    """A read-only environment's is in the data folder, which others may share."""
    at_home = _read_checked(environment.home / CHECKED_FILE)
    if writable(environment.home):
        return at_home
    name = hashlib.sha256(os.fsencode(environment.root)).hexdigest()[:12]
    elsewhere = _read_checked(data_dir / f"files-{name}.json")
    if elsewhere.content:
        return elsewhere
    return replace(at_home, path=elsewhere.path)


def _read_checked(path: Path) -> StoredFile[CheckedFiles]:
    try:
        file = storage.read(path, CheckedFiles, megabytes=64)
    except SetupError as error:
        return StoredFile(path, CheckedFiles(), {}, error.message, megabytes=64, durable=False)
    if file.unreadable and path.stat().st_size == 0:  # as a power cut leaves it, and not worth setting aside
        file = replace(file, unreadable=None)
    return replace(file, durable=False)
