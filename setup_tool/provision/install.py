"""Carries out one plan: downloads and unpacks beside the environment, then swaps."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..environment import helper, outgoing, processes
from ..environment.holds import conflict
from ..environment.journal import Transaction
from ..environment.neighbours import accepts, requirements
from ..environment.plan import Plan
from ..errors import SetupError, file_errors
from ..lockfile.lock import Lock
from ..messages import Event, Progress, amount, count
from ..packages import HELPER, RUNTIME, canonical, left_out, nvidia_library
from ..parallel import Stop
from ..storage import nearest_existing
from ..version import __version__
from ..wheels.cache import Cache, sha256_of
from ..wheels.fetch import Fetcher, Wanted
from ..wheels.pack import pack, pack_pip
from ..wheels.sources import Sources, configured_sources
from ..wheels.unpack import Layout, Unpacked, unpack
from .survey import Survey

_UNPACKED_PER_BYTE = 1.7  # the GPU lock is 1.52 GB of wheels and 2.4 GB of files


class Installer:
    def __init__(self, survey: Survey, transaction: Transaction, progress: Progress) -> None:
        self._survey, self._transaction, self._progress = survey, transaction, progress
        python = survey.python
        self._layout = Layout(python.scheme, python.headers, python.executable, python.platform)
        self.downloaded = 0

    def install(self, plan: Plan, hook: bool) -> list[str]:
        """Returns warnings. The old runtime keeps working until the swap at the end."""
        survey, inventory = self._survey, self._survey.inventory
        remove, staging = list(plan.remove), self._transaction.new_folder()
        with file_errors(staging):
            staged = self._stage(plan, staging) if plan.install else []
            self._check_requirements(plan, staged)
            if not helper.is_current(inventory, hook):
                remove += inventory.inside(HELPER)
                staged.append(self._unpack_own(pack(staging, HELPER, __version__, helper.files(hook)), staging))
            if (
                survey.environment.unfinished
                and not inventory.inside("pip")
                and all(p.name != "pip" for p in plan.install)
            ):
                staged.append(self._unpack_own(pack_pip(staging), staging))

        leaving = outgoing.files_of(remove, inventory, survey.environment)
        if plan.lock.runtime in plan.install:  # with whatever an uninstalled build left in the folder
            leaving += outgoing.tree(inventory.folder)
        holders = processes.holding(leaving)
        for each in remove:
            self._progress(Event("detail", f"Removing {each}"))
        incoming = {path: file for each in staged for path, file in each.files.items()}
        self._transaction.swap(leaving, incoming, survey.python.scheme.values())
        survey.read_inventory(unpacked=[each.name for each in staged])
        return [f"Restart {', '.join(holders)}: the old runtime is still loaded there."] if holders else []

    def _stage(self, plan: Plan, staging: Path) -> list[Unpacked]:
        survey = self._survey
        with open_fetcher(survey, sources_for(survey, plan.lock), self._progress) as fetcher:
            # A bundle without its fallback is incomplete now, and not only once the GPU has failed.
            fallback = survey.plan("cpu").install if survey.settings.is_bundle and plan.lock.build == "gpu" else []
            found = fetcher.find(list(dict.fromkeys([*plan.install, *fallback])))
            wanted = [each for each in found if each.pin in plan.install]
            _require_space(wanted, Cache(survey.options.cache_dir).folder, staging)
            runtime = f" with {plan.lock.runtime}" if plan.lock.runtime in plan.install else ""
            self._progress(Event("step", f"Installing {count(len(wanted), 'package')}{runtime}"))
            try:
                return fetcher.get(
                    wanted, lambda path, sha256, check: unpack(path, sha256, self._layout, staging, check)
                )
            finally:
                self.downloaded += fetcher.downloaded

    def _unpack_own(self, wheel: Path, staging: Path) -> Unpacked:
        return unpack(wheel, sha256_of(wheel, Stop()).hexdigest(), self._layout, staging, lambda: None)

    def _check_requirements(self, plan: Plan, staged: Sequence[Unpacked]) -> None:
        """Only a wheel itself can say whether it accepts the versions that are held, or what is left out."""
        without, markers = self._survey.settings.without, self._survey.python.markers
        for wheel in staged if plan.held or without else ():
            extras = ("", "cuda", "cudnn") if wheel.name in RUNTIME.values() else ("",)
            for needed in (each for extra in extras for each in requirements(wheel.metadata, markers, extra)):
                name = canonical(needed.name)
                hold = plan.held.get(name)
                if hold and not accepts(needed, hold.package.version):
                    reason = conflict(f"{wheel.name} needs {name}{needed.specifier}, but {hold.why}")
                    raise SetupError("conflict", reason.message, reason.fix or "")
                if left_out(name, without) and not (wheel.name in RUNTIME.values() or nvidia_library(wheel.name)):
                    message = f"{wheel.name} needs {name}, which --without leaves out."
                    raise SetupError("without_unsupported", message, "Use `--without none`.")


def sources_for(survey: Survey, lock: Lock) -> Sources:
    prefix = str(survey.environment.root)
    return configured_sources(survey.options, prefix, lock.options)


def open_fetcher(survey: Survey, sources: Sources, progress: Progress) -> Fetcher:
    return Fetcher(sources, Cache(survey.options.cache_dir), survey.python.tags(), str(survey.python), progress)


def _require_space(wanted: Sequence[Wanted], cache: Path, staging: Path) -> None:
    needs = {
        cache: sum(each.to_download or 0 for each in wanted),
        staging.parents[2]: sum(each.size or 0 for each in wanted) * _UNPACKED_PER_BYTE,
    }
    disks = {folder: os.stat(nearest_existing(folder)).st_dev for folder, size in needs.items() if size}
    for folder, disk in disks.items():
        sharing = [other for other in disks if disks[other] == disk]
        needed, free = (sum(needs[other] for other in sharing), shutil.disk_usage(nearest_existing(folder)).free)
        if needed > free:
            raise SetupError(
                "disk_full",
                f"This needs about {amount(needed)} in {' and '.join(map(str, sharing))}, and {amount(free)} is free.",
                "Free some space, or put the cache (--cache-dir) or the environment (--venv) on another disk.",
            )
