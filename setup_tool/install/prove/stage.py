"""Brings a plan's files onto the environment's disk, where no program sees them yet."""

import os
import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..._plumbing.files import is_another_users, nearest_existing, writable
from ..._plumbing.threads import Stop
from ..._plumbing.words import amount, listed
from ...environment.dependencies import accepts, requirements
from ...environment.journal import Transaction
from ...errors import SetupError, file_errors
from ...lockfile import Pin
from ...messages import Event, Progress
from ...packages import RUNTIMES, canonical, is_part_of_runtime, left_out
from ...state.survey import Snapshot
from ...user_python.imprint_runtime.decision import IN_USE
from ...wheels.cache import claimed, sha256_of
from ...wheels.pack import pack_pip
from ...wheels.place import Layout, Links, put_in_overlay, stage_for_site
from ...wheels.unpack import EarlyInflation, Unpacked, refusing_malformed, unpack
from ..choose.plan import Plan, conflict
from .supply import Supply, require_consent

if TYPE_CHECKING:
    from ...wheels.fetch import Wanted

_SMALL_WHEEL = 30e6  # bytes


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
        python = snapshot.machine.python
        self._layout = Layout(python.scheme, python.headers, python.executable, python.platform)

    def stage(self, plan: Plan, also_find: Sequence[Pin], *, is_for_a_gpu: bool) -> Staged:
        """Unpacks a plan's pins. The wheels of `also_find` must be available too, but are not fetched."""
        pins = plan.to_unpack
        scratch, site = self._transaction.new_folder(), self._transaction.new_folder()
        staged = Staged(site, self._transaction.new_folder() if plan.new_overlay else None)
        with file_errors(scratch), claimed(self._supply.cache.folder):
            if staged.overlay:
                (staged.overlay / IN_USE).touch()  # without which it is no overlay, also to the smoke test
            missing = []
            for pin in pins:
                if wheel := self._on_this_machine(pin, plan):
                    self._place(pin, wheel, plan, staged)
                else:
                    missing.append(pin)
            if missing or also_find:
                self._fetch(missing, also_find, plan, staged, scratch, needs_consent=is_for_a_gpu)
            if self._needs_pip(plan):
                staged.files.update(stage_for_site(_own_pip(scratch), self._layout, site))
        return staged

    def _on_this_machine(self, pin: Pin, plan: Plan) -> Unpacked | None:
        sha256 = self._supply.in_cache(pin)
        is_suspect = self._snapshot.all_hashed or pin.name in plan.repairs
        in_cache = self._supply.unpacked_cache.get(sha256, by_hash=is_suspect) if sha256 else None
        return in_cache or self._supply.installed_copy(pin)

    def _fetch(
        self,
        pins: list[Pin],
        also_find: Sequence[Pin],
        plan: Plan,
        staged: Staged,
        scratch: Path,
        *,
        needs_consent: bool,
    ) -> None:
        cache, unpacked_cache = self._supply.cache.folder, self._supply.unpacked_cache
        to_keep = [pin for pin in pins if pin in plan.new_overlay] if writable(cache) else []

        def use(pin: Pin, wheel: Unpacked, filename: str) -> None:
            self._place(pin, unpacked_cache.keep(wheel, filename) if pin in to_keep else wheel, plan, staged)

        with self._supply.fetcher(self._supply.sources(plan.lock), self._progress) as fetcher, ExitStack() as stack:
            wanted = [each for each in fetcher.find(list(dict.fromkeys([*pins, *also_find]))) if each.pin in pins]
            space = space_needed(wanted, to_keep, cache, self._snapshot.environment.home, self._links == "any")
            require_space(space)
            host, sizes = self._snapshot.options.host, [each.to_download for each in wanted]
            if host and needs_consent and any(size != 0 for size in sizes):  # None is a size that the index keeps back
                require_consent(host, 0 if None in sizes else sum(filter(None, sizes)))
            if wanted:
                self._progress(Event("step", _describe_cost(wanted, plan, sum(space.values()))))
            in_cache = stack.enter_context(unpacked_cache.scratch()) if to_keep else scratch
            try:
                fetcher.unpack(wanted, lambda pin: (in_cache if pin in to_keep else scratch) / pin.name, use)
            finally:
                staged.downloaded += fetcher.downloaded

    def _place(self, pin: Pin, wheel: Unpacked, plan: Plan, staged: Staged) -> None:
        with self._placing:  # two wheels can ship one file
            staged.warnings.extend(self._unmet_requirements(pin, wheel, plan))
            if staged.overlay and pin in plan.new_overlay:
                put_in_overlay(wheel, self._layout, staged.overlay, self._links)
            elif staged.site:
                staged.files.update(stage_for_site(wheel, self._layout, staged.site))

    @cached_property
    def _links(self) -> Links:
        if is_another_users(
            self._snapshot.environment.root.stat()
        ):  # a link would hand the environment's owner a file in root's cache
            return "none"
        # A symbolic link breaks when the cache is cleaned. An environment in the temporary folder is gone by then.
        temporary = os.path.realpath(tempfile.gettempdir())
        is_temporary = self._snapshot.environment.root.resolve().is_relative_to(temporary)
        return "any" if self._snapshot.options.host and is_temporary else "hard"

    def _needs_pip(self, plan: Plan) -> bool:
        """A new environment gets pip with the first runtime in its site-packages."""
        names = {pin.name for pin in plan.install}
        is_new = self._snapshot.environment.unfinished and not self._snapshot.contents.inventory.inside("pip")
        return is_new and "pip" not in names and not names.isdisjoint(RUNTIMES)

    def _unmet_requirements(self, pin: Pin, wheel: Unpacked, plan: Plan) -> list[str]:
        """Only a wheel itself can say whether it accepts the versions that stay, or what is left out.

        The runtime often works with less than it asks for, so for it this is a warning, and the smoke test decides.
        """
        snapshot, warnings = self._snapshot, []
        if is_part_of_runtime(pin.name) and pin.name not in RUNTIMES:
            return []
        with refusing_malformed(str(pin)):
            metadata = wheel.read("METADATA")
        for needed in requirements(metadata, snapshot.machine.python.markers):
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


def _describe_cost(wanted: Sequence["Wanted"], plan: Plan, disk: float) -> str:
    """A line of progress with the sizes of the download and of the files."""
    what = plan.describe([each.pin for each in wanted])
    sizes = [each.to_download for each in wanted]
    if None in sizes:
        return f"Getting {what}: the index does not tell their size"
    if not any(sizes):
        return f"Unpacking {what}: {amount(disk)} of disk"
    return f"Getting {what}: {amount(sum(filter(None, sizes)))} to download, about {amount(disk)} of disk"


def space_needed(
    wanted: Sequence["Wanted"], to_keep: Sequence[Pin], cache: Path, home: Path, always_links: bool
) -> dict[Path, float]:
    """The bytes that each folder grows by.

    A wheel `to_keep` is unpacked in the cache, and on the same disk the environment only links to its files.
    """
    links = always_links or _disk_of(cache) == _disk_of(home)
    needs = {cache: 0.0, home: 0.0}
    for each in wanted:
        unpacked = _unpacked_size(each.size or 0)
        needs[cache] += each.to_download or 0
        if each.pin in to_keep:
            needs[cache] += unpacked
        if not (each.pin in to_keep and links):
            needs[home] += unpacked
    return needs


def require_space(needs: Mapping[Path, float]) -> None:
    folders_by_disk: dict[int, list[Path]] = {}
    for folder, size in needs.items():
        if size:
            folders_by_disk.setdefault(_disk_of(folder), []).append(folder)

    for folders in folders_by_disk.values():
        needed = sum(needs[folder] for folder in folders)
        free = shutil.disk_usage(nearest_existing(folders[0])).free
        if needed > free:
            raise SetupError(
                "disk_full",
                f"This needs about {amount(needed)} in {listed(folders)}, and {amount(free)} is free.",
                "Free some space, or put the cache (--cache-dir) or the environment (--venv) on another disk.",
            )


def _unpacked_size(wheel: int) -> float:
    """The GPU lock is 1.52 GB of wheels and 2.4 GB of files. Small wheels, such as numpy's, grow more."""
    if wheel < _SMALL_WHEEL:
        return wheel * 3
    return wheel * 1.7


def _disk_of(folder: Path) -> int:
    return os.stat(nearest_existing(folder)).st_dev
