"""Brings a plan's files onto the environment's disk, where no program sees them yet."""

import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from .._plumbing.children import ask
from .._plumbing.files import is_another_users, writable
from .._plumbing.threads import Stop
from .._plumbing.words import amount
from ..environment.journal import Transaction
from ..environment.neighbours import accepts, requirements
from ..environment.plan import Plan, conflict
from ..errors import SetupError, file_errors
from ..lockfile.lock import Pin
from ..messages import Event, Progress
from ..packages import RUNTIMES, canonical, is_part_of_runtime, left_out
from ..target.imprint_runtime.decision import IN_USE
from ..wheels.cache import sha256_of
from ..wheels.claims import claimed
from ..wheels.inflate import EarlyInflation
from ..wheels.pack import pack_pip
from ..wheels.place import Layout, Links, put_in_overlay, stage_for_site
from ..wheels.unpack import Unpacked, refusing_malformed, unpack
from .consent import require_consent
from .head_start import HeadStart
from .space import require_space, space_needed
from .supply import Supply
from .survey import Snapshot

if TYPE_CHECKING:
    from ..wheels.fetch import Wanted

_LARGE_WHEEL = 100e6  # bytes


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

    def stage(self, plan: Plan, also_find: Sequence[Pin], head_start: HeadStart, *, is_for_a_gpu: bool) -> Staged:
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
                self._fetch(missing, also_find, plan, staged, scratch, head_start, needs_consent=is_for_a_gpu)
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
        head_start: HeadStart,
        *,
        needs_consent: bool,
    ) -> None:
        cache, unpacked_cache = self._supply.cache.folder, self._supply.unpacked_cache
        to_keep = [pin for pin in pins if pin in plan.new_overlay] if writable(cache) else []

        def use(pin: Pin, wheel: Unpacked, filename: str) -> None:
            self._place(pin, unpacked_cache.keep(wheel, filename) if pin in to_keep else wheel, plan, staged)
            if pin.name == "numpy" and has_large_wheels and not self._is_anothers:
                self._compile_numpy(staged)

        def progress(event: Event) -> None:
            self._progress(event)
            head_start.follow(event)

        self._supply.prepare_to_fetch()
        with self._supply.fetcher(self._supply.sources(plan.lock), progress) as fetcher, ExitStack() as stack:
            wanted = [each for each in fetcher.find(list(dict.fromkeys([*pins, *also_find]))) if each.pin in pins]
            has_large_wheels = any((each.size or 0) > _LARGE_WHEEL for each in wanted)
            space = space_needed(wanted, to_keep, cache, self._snapshot.environment.home, self._links == "any")
            require_space(space)
            host, sizes = self._snapshot.options.host, [each.to_download for each in wanted]
            if host and needs_consent and any(size != 0 for size in sizes):  # None is a size that the index keeps back
                require_consent(host, 0 if None in sizes else sum(filter(None, sizes)))
            if wanted:
                progress(Event("step", _describe_cost(wanted, plan, sum(space.values()))))
            if all(size == 0 for size in sizes):
                head_start.start()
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

    def _compile_numpy(self, staged: Staged) -> None:
        """Compiles numpy while the large wheels still arrive. That takes 0.3 s off a cold install on a GPU."""
        ask(self._snapshot.machine.python.executable, "warm_up", {"site": str(staged.site)}, timeout=60).wait()

    @property
    def _is_anothers(self) -> bool:
        return is_another_users(self._snapshot.environment.root.stat())

    @cached_property
    def _links(self) -> Links:
        if self._is_anothers:  # a link would hand the environment's owner a file in root's cache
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
