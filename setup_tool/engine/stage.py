"""Brings a plan's files onto the environment's disk, where no program sees them yet."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from .._plumbing.files import is_another_users, nearest_existing, writable
from .._plumbing.threads import Stop
from .._plumbing.words import amount, count, listed
from ..environment.integrity import checked_lines
from ..environment.journal import Transaction
from ..environment.neighbours import accepts, requirements
from ..environment.plan import Plan, conflict
from ..environment.plan_overlay import belongs_in_overlay
from ..errors import SetupError, file_errors
from ..lockfile.lock import Pin
from ..messages import Event, Progress, silent
from ..packages import RUNTIMES, WHEEL_HASH_FILE, canonical, left_out
from ..wheels.cache import Cache, sha256_of, tags_of
from ..wheels.inflate import EarlyInflation
from ..wheels.pack import pack_pip
from ..wheels.place import Layout, put_in_overlay, stage_for_site
from ..wheels.sources import Sources, configured_sources
from ..wheels.unpack import Unpacked, unpack
from ..wheels.unpacked_cache import UnpackedCache
from .survey import Snapshot

if TYPE_CHECKING:
    from ..wheels.fetch import Fetcher, Wanted

_UNPACKED_PER_BYTE = 1.7  # the GPU lock is 1.52 GB of wheels and 2.4 GB of files


@dataclass(frozen=True)
class Staged:
    site: Path | None = None  # what is to go into site-packages
    files: dict[str, str] = field(default_factory=dict)  # the file in there for each final path
    overlay: Path | None = None
    warnings: Sequence[str] = ()


class Supply:
    """Where each pin's files can come from: a copy that is on this machine already, or else its wheel."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._cache = snapshot, Cache(snapshot.options.cache_dir)
        self.unpacked_cache = UnpackedCache(self._cache.folder)

    @cached_property
    def _tags(self) -> list[str]:
        return self._snapshot.machine.python.tags()

    def sources(self, plan: Plan) -> Sources:
        snapshot = self._snapshot
        return configured_sources(snapshot.options, str(snapshot.environment.root), plan.lock.options)

    def fetcher(self, sources: Sources, progress: Progress = silent) -> "Fetcher":
        from ..wheels.fetch import Fetcher  # the HTTP libraries take a sixth of a second to import

        return Fetcher(sources, self._cache, self._tags, str(self._snapshot.machine.python), progress)

    def in_cache(self, pin: Pin) -> str | None:
        """The hash of its wheel, if that is unpacked in the cache."""
        for sha256 in sorted(pin.hashes) if belongs_in_overlay(pin) else ():
            tags = tags_of(self.unpacked_cache.wheel_name(sha256), pin)
            if tags and not {str(tag) for tag in tags}.isdisjoint(self._tags):
                return sha256
        return None

    def installed_copy(self, pin: Pin) -> Unpacked | None:
        """So that a move between placements, or a repair from the spare, downloads nothing."""
        contents = self._snapshot.contents
        copies = [package for overlay in contents.overlays for package in overlay.packages]
        for package in [*copies, *contents.inventory.inside(pin.name)] if belongs_in_overlay(pin) else ():
            sha256 = package.wheel_hash
            if sha256 and sha256 in pin.hashes and package.ours and package not in contents.damaged:
                written_by_us = ("/INSTALLER", f"/{WHEEL_HASH_FILE}")
                lines = [line for line in checked_lines(package) if not line.name.startswith("..")]
                files = {
                    line.name: (line.hash, line.size or 0) for line in lines if not line.name.endswith(written_by_us)
                }
                return Unpacked(sha256, Path(package.site), files, "overlays" if package.in_overlay else "site")
        return None


class Stager:
    def __init__(self, snapshot: Snapshot, transaction: Transaction, progress: Progress) -> None:
        self._snapshot, self._transaction, self._progress = snapshot, transaction, progress
        self._supply, self._cache = Supply(snapshot), Cache(snapshot.options.cache_dir)
        python = snapshot.machine.python
        self._layout = Layout(python.scheme, python.headers, python.executable, python.platform)
        self.downloaded = 0

    def stage(self, plan: Plan, fallback: Sequence[Pin]) -> Staged:
        """`fallback` must be at hand too: a bundle without it is incomplete now, not only once the GPU has failed."""
        scratch = self._transaction.new_folder()
        site, overlay = self._transaction.new_folder(), self._transaction.new_folder() if plan.new_overlay else None
        with file_errors(scratch):
            wheels = self._gather(plan, fallback, scratch)
            warnings = self._unmet_requirements(plan, wheels)
            files: dict[str, str] = {}
            for pin in plan.install:
                files |= stage_for_site(wheels[pin], self._layout, site)
            if self._needs_pip(plan):
                files |= stage_for_site(_own_pip(scratch), self._layout, site)
            for pin in plan.new_overlay if overlay else ():
                assert overlay
                # A link would hand the environment's owner a file in root's cache.
                put_in_overlay(wheels[pin], self._layout, overlay, may_link=not is_another_users(scratch.stat()))
        return Staged(site, files, overlay, warnings)

    def _needs_pip(self, plan: Plan) -> bool:
        """A new environment gets pip with the first runtime in its site-packages."""
        names = {pin.name for pin in plan.install}
        is_new = self._snapshot.environment.unfinished and not self._snapshot.contents.inventory.inside("pip")
        return is_new and "pip" not in names and not names.isdisjoint(RUNTIMES)

    def _gather(self, plan: Plan, fallback: Sequence[Pin], scratch: Path) -> dict[Pin, Unpacked]:
        pins = [*plan.install, *plan.new_overlay]
        runtime = f" with {plan.lock.runtime}" if plan.lock.runtime in pins else ""
        self._progress(Event("step", f"Installing {count(len(pins), 'package')}{runtime}"))
        wheels = {}
        for pin in pins:
            sha256 = self._supply.in_cache(pin)
            is_suspect = self._snapshot.all_hashed or pin.name in plan.repairs
            found = self._supply.unpacked_cache.get(sha256, by_hash=is_suspect) if sha256 else None
            if found := found or self._supply.installed_copy(pin):
                wheels[pin] = found
        missing = [pin for pin in pins if pin not in wheels]
        if missing or fallback:
            wheels |= self._fetch(plan, missing, fallback, scratch)
        return wheels

    def _fetch(self, plan: Plan, pins: list[Pin], fallback: Sequence[Pin], scratch: Path) -> dict[Pin, Unpacked]:
        cache = self._supply.unpacked_cache
        to_keep = [pin for pin in pins if pin in plan.new_overlay] if writable(self._cache.folder) else []
        with self._supply.fetcher(self._supply.sources(plan), self._progress) as fetcher, ExitStack() as stack:
            wanted = [each for each in fetcher.find(list(dict.fromkeys([*pins, *fallback]))) if each.pin in pins]
            _require_space(wanted, to_keep, self._cache.folder, self._snapshot.environment.root)
            in_cache = cache.new_scratch() if to_keep else scratch
            if to_keep:
                stack.callback(shutil.rmtree, in_cache, ignore_errors=True)
            try:
                results = fetcher.unpacked(wanted, lambda pin: (in_cache if pin in to_keep else scratch) / pin.name)
            finally:
                self.downloaded += fetcher.downloaded
            return {
                each.pin: cache.keep(wheel, name) if each.pin in to_keep else wheel
                for each, (wheel, name) in zip(wanted, results, strict=True)
            }

    def _unmet_requirements(self, plan: Plan, wheels: dict[Pin, Unpacked]) -> list[str]:
        """Only a wheel itself can say whether it accepts the versions that stay, or what is left out.

        The runtime often works with less than it asks for, so for it this is a warning, and the smoke test decides.
        """
        snapshot, warnings = self._snapshot, []
        for pin, wheel in wheels.items():
            if belongs_in_overlay(pin) and pin.name not in RUNTIMES:
                continue
            for needed in requirements(wheel.read("METADATA"), snapshot.machine.python.markers):
                name = canonical(needed.name)
                hold = plan.held.get(name)
                if hold and not accepts(needed, hold.package.version):
                    unmet = f"{pin} asks for {name}{needed.specifier}, but {hold.why}"
                    if pin.name not in RUNTIMES:
                        reason = conflict(unmet)
                        raise SetupError("conflict", reason.message, reason.fix or "")
                    warnings.append(f"{unmet}. The smoke test passed with it.")
                if left_out(name, snapshot.settings.without) and pin.name not in RUNTIMES:
                    message = f"{pin.name} needs {name}, which --without leaves out."
                    raise SetupError("without_unsupported", message, "Use `--without none`.")
        return warnings


def _own_pip(scratch: Path) -> Unpacked:
    wheel, stop = pack_pip(scratch), Stop()
    return unpack(wheel, sha256_of(wheel, stop).hexdigest(), scratch / "pip", EarlyInflation(None, stop), stop)


def _require_space(wanted: Sequence["Wanted"], to_keep: Sequence[Pin], cache: Path, root: Path) -> None:
    disks = {folder: os.stat(nearest_existing(folder)).st_dev for folder in (cache, root)}
    needs = {cache: 0.0, root: 0.0}
    for each in wanted:
        unpacked = (each.size or 0) * _UNPACKED_PER_BYTE
        is_linked = each.pin in to_keep and disks[cache] == disks[root]
        needs[cache] += (each.to_download or 0) + (unpacked if each.pin in to_keep else 0)
        needs[root] += 0 if is_linked else unpacked
    for folder, disk in disks.items():
        sharing = [other for other in disks if disks[other] == disk and needs[other]]
        needed, free = sum(needs[other] for other in sharing), shutil.disk_usage(nearest_existing(folder)).free
        if needed > free:
            raise SetupError(
                "disk_full",
                f"This needs about {amount(needed)} in {listed(sharing)}, and {amount(free)} is free.",
                "Free some space, or put the cache (--cache-dir) or the environment (--venv) on another disk.",
            )
