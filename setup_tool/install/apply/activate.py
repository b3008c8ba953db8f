"""Gives programs the chosen runtime, once its test has ended: swaps site-packages, and moves the pointer.

At every moment a program finds one whole runtime. So the steps have an order, which undoing follows backwards:

1. The hook is written, since only through it do programs follow the pointer.
2. The pointer names an overlay that covers site-packages, and has all that is changing there. For a runtime that is to
   be in place, that is a temporary one in the transaction's folder.
3. Site-packages changes.
4. The caller writes the records, with the verdict that programs will go by.
5. The pointer takes its final form. Under --no-autoload the hook goes only now.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..._plumbing.files import compiled_files, files_under, link_or_copy, prune, write_atomically
from ..._plumbing.system import uninterrupted
from ...documents import storage
from ...documents.stored import ActiveRuntime, SwapUnderWay
from ...environment import hook, overlays, processes
from ...environment.inventory import Distribution, Inventory
from ...environment.journal import Transaction
from ...environment.locate import Environment
from ...environment.overlays import Overlay
from ...errors import SetupError, file_errors
from ...messages import Event, Progress
from ...packages import RUNTIMES, is_part_of_runtime, nvidia_library, versions_of
from ...state.survey import Snapshot
from ..choose.refusals import read_only
from ..prove.outcome import Attempt, Outcome, Work, offer_beside

_BUILD_BINARY = re.compile(r"(lib)?onnxruntime_(providers_(cuda|tensorrt)|pybind11_state.*)\.(so|dll|pyd)")


@contextmanager
def activated(outcome: Outcome, transaction: Transaction, progress: Progress) -> Iterator[list[str]]:
    """Yields warnings; the block is step 4. If the block fails, programs get what they had before."""
    snapshot, environment = outcome.snapshot, outcome.snapshot.environment
    if not snapshot.is_writable:
        if Work.SWITCH in outcome.work:
            raise read_only(snapshot, "its overlay")
        yield []
        return
    if outcome.to_unpack:
        progress(Event("step", f"Installing {outcome.plan.describe(outcome.to_unpack)}"))
    try:
        with file_errors(environment.root):
            overlays.sign(environment)
            overlay = _overlay_of(outcome.chosen, environment)
            providers = outcome.pointer.providers[:1]
            for plugin in outcome.plugins:
                plugins_overlay = _overlay_of(plugin, environment)
                assert plugins_overlay
                providers.append(offer_beside(plugin, plugins_overlay))
            outcome = replace(outcome, pointer=outcome.pointer.model_copy(update={"providers": providers}))
            hook_arriving = {path: content for path, content in outcome.hook_files.items() if content is not None}
            write_files(hook_arriving, transaction)
            warnings = swap_site(outcome, overlay, transaction)
            place = _place(outcome, overlay, transaction)
            yield warnings
            _point(outcome, place, transaction)
            write_files(hook.outdated(outcome.hook_files), transaction)
            transaction.commit()
    except BaseException:
        uninterrupted(lambda: _undo(snapshot, transaction))
        raise


def superseded_overlays(outcome: Outcome) -> list[Overlay]:
    """The overlays that `runtime.json` no longer names. A run that ends on the CPU keeps them, for the way back."""
    snapshot = outcome.snapshot
    if outcome.chosen.candidate.provider.is_cpu or not snapshot.is_writable:
        return []
    pointer = storage.read(snapshot.active.path, ActiveRuntime)
    return overlays.removable(snapshot.environment, kept=overlays.named_in(pointer.content))


def write_files(files: Mapping[Path, bytes | None], transaction: Transaction) -> None:
    """Writes the files in order, each whole or not at all. None removes the file."""
    transaction.keep_for_undo(files)
    for path, content in files.items():
        if content is not None:
            write_atomically(path, content, durable=False)
        elif os.path.lexists(path):
            for file in [*compiled_files([str(path)]), str(path)]:
                os.unlink(file)
            prune([str(path.parent / "__pycache__"), str(path.parent)], keep=[str(hook.top_of(path).parent)])


def swap_site(outcome: Outcome, overlay: Overlay | None, transaction: Transaction) -> list[str]:
    """Steps 2 and 3. `overlay` is the one that programs are to get, if any. Returns warnings."""
    incoming: dict[str, str] = {}  # the staged file for each final path
    for part in outcome.chosen.parts:
        for path, staged in part.staged.files.items():
            incoming[path] = staged
            for compiled in compiled_files([staged]):  # by the test; in a read-only image, every start would compile it
                incoming[os.path.join(os.path.dirname(path), "__pycache__", os.path.basename(compiled))] = compiled
    if not (outcome.remove or incoming):
        return []
    inventory, environment = outcome.snapshot.contents.inventory, outcome.snapshot.environment
    leaving = files_to_remove(outcome.remove, inventory, environment, incoming)
    leaving -= set(map(str, hook.wanted_files(environment, autoload=True)))  # release 0.1.0's package lists some

    warnings = []
    for path in sorted(_binaries_of_a_replaced_build(inventory, incoming).difference(leaving, incoming)):
        aside = f"{path}.{os.urandom(2).hex()}.old"
        incoming[aside] = str(transaction.new_folder() / "link")
        link_or_copy(path, incoming[aside])
        leaving.add(path)
        warnings.append(f"{path} belongs to no package and was in the way. It is kept as {os.path.basename(aside)}.")

    overlay = overlay or _temporary_overlay(outcome, transaction)
    if overlay:  # until the records are written, the pointer itself has the verdict
        changing = set()
        for folder, name in map(os.path.split, [*leaving, *incoming]):
            if name == "RECORD":
                changing.add(os.path.relpath(folder, environment.home.parent))
        swap = SwapUnderWay(changing=sorted(changing), verdict=outcome.chosen.verdict).model_dump()
        place = _place(outcome, overlay, transaction) | {"listed_as": None, "covers": None, "swap": swap}
        with overlays.then_waiting_for_readers(outcome.snapshot.active.path):
            _point(outcome, place, transaction)

    holders = processes.holding(leaving)
    transaction.swap(sorted(leaving), incoming, environment.python.scheme.values())
    if holders:
        warnings.append(f"Restart {', '.join(holders)}: the old runtime is still loaded there.")
    return warnings


def files_to_remove(
    packages: Sequence[Distribution], inventory: Inventory, environment: Environment, incoming: Collection[str] = ()
) -> set[str]:
    """The files of these packages, with their metadata and bytecode, except those that a remaining package shares.

    Raises an error if one of them, or a file that `incoming` would replace, is outside the environment and was not
    installed by us.
    """
    realpath = cache(os.path.realpath)
    roots = tuple(os.path.join(root, "") for root in [str(environment.home.parent), *environment.python.own_sites])
    real_roots = tuple(os.path.join(realpath(root), "") for root in roots)

    def is_really_inside(path: str) -> bool:
        """Follows links in the path's folders, but not a link that is the file itself."""
        return os.path.join(realpath(os.path.dirname(path)), "").startswith(real_roots)

    files: dict[str, bool] = {}  # whether we installed each
    behind_link: tuple[str, ...] = ()
    if inventory.link_target and os.path.join(inventory.folder, "__init__.py") in incoming:
        files[inventory.folder] = False  # the link to the user's own build goes, and the build stays
        behind_link = (inventory.folder + os.sep,)
    for package in packages:
        recorded = [line.path for line in package.record or () if not line.path.startswith(behind_link)]
        for path in recorded:
            if not (path.startswith(roots) or is_really_inside(path)):
                message = f"The RECORD of {package} lists {path}, which is outside the environment."
                fix = f"Remove that line from {os.path.join(package.info, 'RECORD')} and run again."
                raise SetupError("record_invalid", message, fix)
        for path in [*files_under(package.info), *recorded, *compiled_files(recorded)]:
            files[path] = package.ours or files.get(path, False)

    # Builds of the runtime share files, and so do libraries for two CUDA majors. A file stays while one owner does.
    for package in inventory.all:
        if package not in packages and (nvidia_library(package.name) or package in inventory.builds):
            for line in package.record or ():
                files.pop(line.path, None)

    for path in [*files, *incoming]:
        if not (files.get(path) or path.startswith(behind_link) or is_really_inside(path)) and os.path.lexists(path):
            message = f"{path} would have to go, but a link puts it outside the environment, and we did not install it."
            fix = "Use `--placement overlay`, which leaves it alone, or uninstall its package yourself."
            raise SetupError("conflict", message, fix)
    return set(files)


def _binaries_of_a_replaced_build(inventory: Inventory, incoming: Collection[str]) -> set[str]:
    """Also those that no RECORD lists. The new build would load them, or be taken for a CUDA build."""
    capi = Path(inventory.folder, "capi")
    if os.path.join(inventory.folder, "__init__.py") not in incoming or inventory.link_target or capi.is_symlink():
        return set()
    return {str(path) for path in capi.glob("*") if _BUILD_BINARY.fullmatch(path.name) and path.is_file()}


def _temporary_overlay(outcome: Outcome, transaction: Transaction) -> Overlay | None:
    """Of the runtime's packages that arrive, and the build that stays if none does.

    None if the swap changes no runtime that programs get, or no hook or no whole build could serve them meanwhile.
    """
    snapshot, environment, contents = outcome.snapshot, outcome.snapshot.environment, outcome.snapshot.contents
    changing = versions_of(outcome.install) | versions_of(outcome.remove)
    has_hook = Path(environment.python.scheme["purelib"], hook.PTH).is_file()
    if not (has_hook and snapshot.decision.root and any(map(is_part_of_runtime, changing))):
        return None
    packages = []
    for part in outcome.chosen.parts:
        if part.staged.site:
            staged = overlays.read_overlay(environment, part.staged.site).packages
            packages += [package for package in staged if is_part_of_runtime(package.name)]
    if versions_of(packages).keys().isdisjoint(RUNTIMES):
        unusable = {*outcome.remove, *contents.damaged}
        staying = [build for build in contents.inventory.builds if build.record and build not in unusable]
        if not staying:
            return None
        packages.append(staying[0])
    return overlays.read_overlay(environment, overlays.assemble(packages, transaction.new_folder()))


def _overlay_of(attempt: Attempt, environment: Environment) -> Overlay | None:
    """A staged one gets its name now."""
    if attempt.staged.overlay:
        return overlays.adopt(environment, attempt.staged.overlay)
    return attempt.plan.overlay


def _place(outcome: Outcome, overlay: Overlay | None, transaction: Transaction) -> dict[str, object]:
    """The pointer's fields that say where the runtime is. One in site-packages gets its spare now, if it needs one."""
    if overlay:
        return {"overlay": overlay.name, "spare": None, "files": _main_files(overlay.build)}
    environment = outcome.snapshot.environment
    build, spare = Inventory(environment).gpu_build, outcome.spare
    if build and outcome.needs_spare and not spare:
        spare = overlays.adopt(environment, overlays.assemble([build], transaction.new_folder(), is_a_spare=True))
    listed_as = os.path.basename(build.info) if build else outcome.pointer.listed_as
    if spare is None:
        return {"listed_as": listed_as, "spare": None, "files": {}}
    return {"listed_as": listed_as, "spare": spare.name, "files": _main_files(build)}


def _main_files(build: Distribution | None) -> dict[str, int]:
    """Few enough to look at on every import, and enough to tell this build from any other."""
    files = {}
    for line in (build and build.record) or ():
        if line.name.startswith(("onnxruntime/__init__.py", "onnxruntime/capi/")) and line.size is not None:
            files[line.name] = line.size
    return files


def _point(outcome: Outcome, place: dict[str, object], transaction: Transaction) -> None:
    pointer = outcome.pointer.model_dump(exclude_unset=True) | place
    active = storage.read(outcome.snapshot.active.path, ActiveRuntime)
    if active.content | pointer != active.content:
        transaction.keep_for_undo([active.path])
        active.write(ActiveRuntime.model_validate(pointer))


def _undo(snapshot: Snapshot, transaction: Transaction) -> None:
    transaction.undo()  # first, since the pointer may name a new overlay
    with suppress(OSError, SetupError):
        from_before = [overlay.name for overlay in snapshot.contents.overlays]
        for overlay in overlays.removable(snapshot.environment, kept=from_before):
            overlays.remove(overlay)
