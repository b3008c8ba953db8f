"""Brings a plan's files onto the environment's disk, where no program sees them yet: from a copy, or from a wheel."""

import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..._plumbing import reads
from ..._plumbing.files import is_another_users, link_or_copy, nearest_existing, writable, write_atomically
from ..._plumbing.words import amount, listed
from ...environment.integrity import checked_lines
from ...environment.inventory import accepts, requirements
from ...environment.journal import Transaction
from ...errors import SetupError, file_errors
from ...lockfile import Lock, Pin, graph_lock
from ...messages import Event, Progress, Reason, silent
from ...options import Host
from ...packages import RUNTIMES, WHEEL_HASH_FILE, canonical, is_part_of_runtime, left_out
from ...state.survey import Snapshot
from ...user_python.imprint_runtime.decision import IN_USE
from ...wheels.cache import Cache, UnpackedCache, claimed
from ...wheels.unpack import Transfer, Unpacked, link_across_disks, own_pip, place
from ..choose.candidate import Candidate
from ..choose.plan import Plan, conflict
from ..choose.refusals import read_only

if TYPE_CHECKING:
    from ...wheels.fetch import Fetcher, Wanted


class Supply:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.cache = snapshot, Cache(snapshot.options.cache_dir)
        self.unpacked_cache = UnpackedCache(self.cache.folder)

    @cached_property
    def _tags(self) -> list[str]:
        return self._snapshot.python.tags()

    def fetcher(self, lock: Lock, progress: Progress = silent, *, waits: bool = True) -> "Fetcher":
        from ...wheels.configuration import configured_sources  # the HTTP libraries take a sixth of a second to import
        from ...wheels.fetch import Fetcher

        root = str(self._snapshot.environment.root)
        sources = configured_sources(self._snapshot.options, root, lock.options, application=lock.application)
        if not waits:
            sources = replace(sources, retries=0, timeout=5)
        return Fetcher(sources, self.cache, self._tags, str(self._snapshot.python), progress)

    def size_to_download(self, pins: Sequence[Pin], lock: Lock) -> int | None:
        """For a dry run, so it waits for no source. None if one does not tell; an error if none has a wheel."""
        lacking = self.lacking(pins)
        if not lacking:
            return 0
        with self.fetcher(lock, waits=False) as fetcher:
            return fetcher.to_download(fetcher.find(lacking))

    def graph_lock(self) -> Lock:
        return graph_lock(self._snapshot.settings.locks).select(self._snapshot.python.markers)

    def size_of_graph_tools(self) -> int | None:
        lock = self.graph_lock()
        return self.size_to_download(lock.pins_but_runtime, lock)

    def lacking(self, pins: Sequence[Pin]) -> list[Pin]:
        """Those whose files are not on this machine yet."""
        return [pin for pin in pins if not (self._in_cache(pin) or self._installed_copy(pin))]

    def at_hand(self, pin: Pin, *, by_hash: bool) -> Unpacked | None:
        """The pin's files, if they are on this machine and whole."""
        sha256 = self._in_cache(pin)
        return (sha256 and self.unpacked_cache.get(sha256, by_hash=by_hash)) or self._installed_copy(pin)

    def _in_cache(self, pin: Pin) -> str | None:
        return self.unpacked_cache.find(pin, self._tags) if is_part_of_runtime(pin.name) else None

    def _installed_copy(self, pin: Pin) -> Unpacked | None:
        """Our own whole copy, so that a move between placements or a repair from the spare downloads nothing."""
        if not is_part_of_runtime(pin.name):
            return None
        contents = self._snapshot.contents
        for package in (*contents.in_overlays, *contents.inventory.inside(pin.name)):
            sha256 = package.wheel_hash
            if sha256 and sha256 in pin.hashes and package.ours and package not in contents.damaged:
                files = {}
                for line in checked_lines(package):  # without the files that we added, and the scripts that we made
                    if line.is_in_site and not line.name.endswith(("/INSTALLER", f"/{WHEEL_HASH_FILE}")):
                        files[line.name] = line.hash, line.size or 0
                return Unpacked(sha256, Path(package.site), files, "overlays" if package.in_overlay else "site")
        return None


def require_consent(host: Host, size: int) -> None:
    """Raises `download_declined` unless the user agrees to a download of this many bytes."""
    if not host.refusal.is_file():  # which another start of the application may have written meanwhile
        if host.consent(size):
            return
        with suppress(SetupError):  # then the question comes again
            write_atomically(host.refusal, b"The GPU download was declined. Delete this file to be asked again.\n")
    raise _declined(host).as_error()


def without_declined(snapshot: Snapshot, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Skips the GPU runtimes that need a download, if that was declined before. This opens no connection."""
    host = snapshot.options.host
    with reads.recording(snapshot.reads):
        if host is None or not reads.is_file(host.refusal):
            return list(candidates)
    supply = Supply(snapshot)
    allowed = []
    for candidate in candidates:
        if candidate.role != "cpu" and not candidate.skipped and supply.lacking(candidate.plan.to_unpack):
            candidate = replace(candidate, skipped=_declined(host))
        allowed.append(candidate)
    return allowed


def _declined(host: Host) -> Reason:
    fix = f"To be asked again, delete {host.refusal} and start the application again."
    return Reason("download_declined", "The download for the GPU was declined.", fix)


@dataclass
class Staged:
    site: Path | None = None  # what is to go into site-packages
    overlay: Path | None = None
    files: dict[str, str] = field(default_factory=dict)  # the file in `site` for each final path
    warnings: list[str] = field(default_factory=list)
    downloaded: int = 0  # bytes


class Stager:
    def __init__(self, snapshot: Snapshot, transaction: Transaction, progress: Progress) -> None:
        self._snapshot, self._transaction, self._progress = snapshot, transaction, progress
        self._supply, self._placing = Supply(snapshot), threading.Lock()

    def stage(self, candidate: Candidate, on_cpu: Plan) -> Staged:
        """A bundle without the wheels of `on_cpu` is incomplete now, and not only once the GPU has failed."""
        plan = candidate.plan
        if plan.changes_packages and not self._snapshot.is_writable:
            raise read_only(self._snapshot, listed(plan.to_unpack or plan.remove))
        if not plan.to_unpack:
            return Staged()
        also_find = on_cpu.install if candidate.is_gpu_runtime and self._snapshot.settings.is_bundle else ()
        site = self._transaction.new_folder()
        staged = Staged(site)
        with file_errors(site), claimed(self._supply.cache.folder):
            if plan.new_overlay:
                staged.overlay = self._transaction.new_folder()
                (staged.overlay / IN_USE).touch()  # without which it is no overlay, also to the smoke test
            missing = []
            for pin in plan.to_unpack:
                wheel = self._supply.at_hand(pin, by_hash=self._snapshot.all_hashed or pin.name in plan.repairs)
                if wheel:
                    self._place(pin, wheel, plan, staged)
                else:
                    missing.append(pin)
            if missing or also_find:
                self._fetch(missing, also_find, candidate, staged)
            if self._needs_pip(plan):
                pip = own_pip()
                if pip.files:  # a distributor's has no RECORD to tell them
                    staged.files |= place(pip, self._snapshot.python, site)
        return staged

    def _fetch(self, pins: list[Pin], also_find: Sequence[Pin], candidate: Candidate, staged: Staged) -> None:
        """An overlay's wheels are unpacked in the cache, for it and later ones to link to."""
        supply, host, scratch = self._supply, self._snapshot.options.host, self._transaction.new_folder()
        plan = candidate.plan
        to_keep = set(pins) & set(plan.new_overlay) if writable(supply.cache.folder) else set()

        def use(pin: Pin, wheel: Unpacked, filename: str) -> None:
            if pin in to_keep:
                wheel = supply.unpacked_cache.keep(wheel, filename)
            self._place(pin, wheel, plan, staged)

        with supply.fetcher(plan.lock, self._progress) as fetcher:
            wanted = [each for each in fetcher.find(list(dict.fromkeys([*pins, *also_find]))) if each.pin in pins]
            if not wanted:
                return
            space, download = self._require_space(wanted, to_keep), fetcher.to_download(wanted)
            if host and candidate.role != "cpu" and download != 0:
                require_consent(host, download + self._size_for_the_tuner() if download else 0)
            names = plan.describe([each.pin for each in wanted])
            self._progress(Event("step", f"Getting {names}: {_cost(download, space)}"))
            with supply.unpacked_cache.scratch() if to_keep else nullcontext(scratch) as in_cache:
                fetcher.unpack(wanted, lambda pin: (in_cache if pin in to_keep else scratch) / pin.name, use)
            staged.downloaded = fetcher.downloaded

    def _size_for_the_tuner(self) -> int:
        """Of what it reads graphs with, which the same question covers."""
        with suppress(SetupError):
            if self._snapshot.settings.tune == "auto":
                return self._supply.size_of_graph_tools() or 0
        return 0

    def _require_space(self, wanted: Sequence["Wanted"], to_keep: set[Pin]) -> float:
        """Returns the bytes needed in the cache and the environment. A file that is linked takes none in the latter."""
        cache, home = self._supply.cache.folder, self._snapshot.environment.home
        is_one_disk = nearest_existing(cache).stat().st_dev == nearest_existing(home).stat().st_dev
        space = {cache: 0.0, home: 0.0}
        for each in wanted:
            space[cache] += each.to_download or 0
            if each.pin in to_keep:
                space[cache] += _unpacked_size(each.size or 0)
            if not (each.pin in to_keep and (is_one_disk or self._link is link_across_disks)):
                space[home] += _unpacked_size(each.size or 0)

        growing = [folder for folder in space if space[folder]]
        for folder in growing:
            on_its_disk = growing if is_one_disk else [folder]
            needed, free = sum(space[each] for each in on_its_disk), shutil.disk_usage(nearest_existing(folder)).free
            if needed > free:
                message = f"This needs about {amount(needed)} in {listed(on_its_disk)}, and {amount(free)} is free."
                fix = "Free some space, or put the cache (--cache-dir) or the environment (--venv) on another disk."
                raise SetupError("disk_full", message, fix)
        return sum(space.values())

    def _place(self, pin: Pin, wheel: Unpacked, plan: Plan, staged: Staged) -> None:
        with self._placing:  # two wheels can ship one file
            staged.warnings += self._unmet_requirements(pin, wheel, plan)
            if staged.overlay and pin in plan.new_overlay:
                place(wheel, self._snapshot.python, staged.overlay, self._link)
            elif staged.site:
                staged.files |= place(wheel, self._snapshot.python, staged.site)

    @cached_property
    def _link(self) -> Transfer:
        """How an overlay gets a file from the cache."""
        root = self._snapshot.environment.root
        if is_another_users(root.stat()):  # a link would hand the environment's owner a file in root's cache
            return shutil.copy
        # A symbolic link breaks when the cache is cleaned. An environment in the temporary folder is gone by then.
        if self._snapshot.options.host and root.resolve().is_relative_to(os.path.realpath(tempfile.gettempdir())):
            return link_across_disks
        return link_or_copy

    def _needs_pip(self, plan: Plan) -> bool:
        """A new environment gets pip with the first runtime in its site-packages."""
        names = {pin.name for pin in plan.install}
        is_new = self._snapshot.environment.unfinished and not self._snapshot.contents.inventory.inside("pip")
        return is_new and "pip" not in names and not names.isdisjoint(RUNTIMES)

    def _unmet_requirements(self, pin: Pin, wheel: Unpacked, plan: Plan) -> list[str]:
        """Only a wheel itself can say whether it accepts the versions that stay, or what is left out.

        The runtime often works with less than it asks for, so for it this is a warning, and the smoke test decides.
        """
        if is_part_of_runtime(pin.name) and pin.name not in RUNTIMES:
            return []
        warnings = []
        for needed in requirements(wheel.read("METADATA"), self._snapshot.python.markers):
            name = canonical(needed.name)
            hold = plan.held.get(name)
            if hold and not accepts(needed, hold.package.version):
                unmet = f"{pin} asks for {name}{needed.specifier}, but {hold.why}"
                if pin.name not in RUNTIMES:
                    raise conflict(unmet).as_error()
                warnings.append(f"{unmet}. The smoke test passed with it.")
            if left_out(name, self._snapshot.settings.without) and pin.name not in RUNTIMES:
                message = f"{pin.name} needs {name}, which --without leaves out."
                raise SetupError("without_unsupported", message, "Use `--without none`.")
        return warnings


def _cost(download: int | None, disk: float) -> str:
    if download is None:
        return "the index does not tell their size"
    if download == 0:
        return f"about {amount(disk)} of disk"
    return f"{amount(download)} to download, about {amount(disk)} of disk"


def _unpacked_size(wheel: int) -> float:
    """The GPU lock is 1.52 GB of wheels and 2.4 GB of files. Small wheels, such as numpy's, grow more."""
    return wheel * (3 if wheel < 30e6 else 1.7)
