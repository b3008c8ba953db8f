"""Gives programs the chosen runtime, once its test has ended: swaps site-packages, and moves the pointer.

At every moment a program finds one whole runtime. So the steps have an order, which undoing follows backwards:

1. The hook is written, since only through it do programs follow the pointer.
2. The pointer names an overlay or a bridge, which covers site-packages and has all that is changing there.
3. Site-packages changes.
4. The caller writes the records, with the verdict that programs will go by.
5. The pointer takes its final form, and files of the hook that are no longer wanted are removed.

It is made of hard links in the transaction's folder. While site-packages is half changed, programs import the bridge.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..._plumbing.files import compiled_files, link_or_copy, make_folder, prune, share_like, write_atomically
from ..._plumbing.system import uninterrupted
from ...documents import storage
from ...documents.stored import ActiveRuntime, SwapUnderWay
from ...environment import hook, overlays, processes
from ...environment.inventory import Distribution, Inventory
from ...environment.journal import Transaction
from ...environment.locate import Environment
from ...environment.overlays import Overlay, then_waiting_for_readers
from ...errors import SetupError, file_errors
from ...lockfile import Pin
from ...messages import Event, Progress
from ...packages import RUNTIMES, is_part_of_runtime
from ...state.survey import Snapshot
from ...user_python.imprint_runtime.decision import IN_USE, plugin_folders
from ..choose.refusals import read_only
from ..prove.outcome import Attempt, Outcome, Work, offer_beside
from .removal import files_to_remove, stale_binaries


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
    new_hook_files = {path: content for path, content in outcome.hook_files.items() if content is not None}
    unwanted_hook_files = {path: None for path in outcome.hook_files if path not in new_hook_files}
    try:
        with file_errors(environment.root):
            overlays.sign(environment)
            overlay = _overlay_of(outcome.chosen, environment)
            outcome = _with_plugins_in_place(outcome)
            write_files(new_hook_files, transaction)
            warnings = swap_site(outcome, overlay, transaction, progress)
            place = _in_overlay(overlay) if overlay else _in_site(outcome, transaction)
            yield warnings
            _point(outcome, place, transaction)
            write_files(unwanted_hook_files, transaction)
            transaction.commit()
    except BaseException:
        uninterrupted(lambda: _undo(snapshot, transaction))
        raise


def superseded_overlays(outcome: Outcome) -> list[Overlay]:
    """The overlays that `runtime.json` no longer names. A run that ends on the CPU keeps them, for the way back."""
    snapshot = outcome.snapshot
    if outcome.chosen.candidate.provider.is_cpu or not snapshot.is_writable:
        return []
    active = storage.read(snapshot.active.path, ActiveRuntime)
    named = [active.document.overlay or active.document.spare, *plugin_folders(active.content)]
    return overlays.removable(snapshot.environment, kept=named)


def swap_site(outcome: Outcome, overlay: Overlay | None, transaction: Transaction, progress: Progress) -> list[str]:
    """Steps 2 and 3. `overlay` is the one that programs are to get, if any. Returns warnings."""
    incoming: dict[str, str] = {}  # the staged file for each final path
    for part in outcome.chosen.parts:
        incoming |= part.staged.files
    if not (outcome.remove or incoming):
        return []
    inventory, environment = outcome.snapshot.contents.inventory, outcome.snapshot.environment
    replaces_runtime = os.path.join(inventory.folder, "__init__.py") in incoming
    leaving = files_to_remove(outcome.remove, inventory, environment, incoming, replaces_runtime=replaces_runtime)
    hook_files = set(map(str, hook.wanted_files(environment, autoload=True)))
    leaving = [path for path in leaving if path not in hook_files]  # release 0.1.0's package lists some of them

    warnings = []
    if replaces_runtime:
        for path in stale_binaries(inventory, {*leaving, *incoming}):
            aside = f"{path}.{os.urandom(2).hex()}.old"
            incoming[aside] = str(transaction.new_folder() / "link")
            link_or_copy(path, incoming[aside])
            leaving.append(path)
            name = os.path.basename(aside)
            warnings.append(f"{path} belongs to no package and was in the way. It is kept as {name}.")

    if overlay is None and _needs_bridge(outcome):
        overlay = build_bridge(outcome, transaction)
    if overlay:
        _cover_site(outcome, overlay, [*leaving, *incoming], transaction)

    holders = processes.holding(leaving)
    for package in outcome.remove:
        progress(Event("detail", f"Removing {package}"))
    transaction.swap(leaving, incoming | _bytecode_of(incoming), environment.python.scheme.values())
    if holders:
        warnings.append(f"Restart {', '.join(holders)}: the old runtime is still loaded there.")
    return warnings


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


def _overlay_of(attempt: Attempt, environment: Environment) -> Overlay | None:
    """A staged one gets its name now."""
    if attempt.staged.overlay:
        return overlays.adopt(environment, attempt.staged.overlay)
    return attempt.plan.overlay


def _with_plugins_in_place(outcome: Outcome) -> Outcome:
    """Names the plugins' new overlays, and lists them in the outcome's pointer."""
    providers = outcome.pointer.providers[:1]
    for plugin in outcome.plugins:
        overlay = _overlay_of(plugin, outcome.snapshot.environment)
        assert overlay
        providers.append(offer_beside(plugin, overlay))
    return replace(outcome, pointer=outcome.pointer.model_copy(update={"providers": providers}))


def _needs_bridge(outcome: Outcome) -> bool:
    """Whether the swap changes a runtime that programs get, and the hook can lead them elsewhere meanwhile."""
    snapshot = outcome.snapshot
    if snapshot.decision.root is None or not hook.starts(snapshot.environment):
        return False
    changing: list[Pin | Distribution] = [*outcome.install, *outcome.remove]
    return any(is_part_of_runtime(package.name) for package in changing)


def _cover_site(outcome: Outcome, overlay: Overlay, changing_files: Sequence[str], transaction: Transaction) -> None:
    """Step 2: until the records are written, the pointer itself has the verdict."""
    root = outcome.snapshot.environment.home.parent
    changing = set()
    for folder, name in map(os.path.split, changing_files):
        if name == "RECORD":
            changing.add(os.path.relpath(folder, root))
    swap = SwapUnderWay(changing=sorted(changing), verdict=outcome.chosen.verdict).model_dump()
    with then_waiting_for_readers(outcome.snapshot.active.path):
        _point(outcome, _in_overlay(overlay) | {"listed_as": None, "covers": None, "swap": swap}, transaction)


def _in_overlay(overlay: Overlay) -> dict[str, object]:
    """The pointer's fields for a runtime in this overlay."""
    return {"overlay": overlay.name, "spare": None, "files": _main_files(overlay.build)}


def _in_site(outcome: Outcome, transaction: Transaction) -> dict[str, object]:
    """The pointer's fields for the runtime in site-packages. Makes its spare, if it needs one."""
    environment = outcome.snapshot.environment
    build, spare = Inventory(environment).gpu_build, outcome.spare
    if build and outcome.needs_spare and not spare:
        folder = transaction.new_folder()
        overlays.stage_spare(build, folder)
        spare = overlays.adopt(environment, folder)
    listed_as = os.path.basename(build.info) if build else outcome.pointer.listed_as
    if spare is None:
        return {"listed_as": listed_as, "spare": None, "files": {}}
    return {"listed_as": listed_as, "spare": spare.name, "files": _main_files(build)}


def _point(outcome: Outcome, place: dict[str, object], transaction: Transaction) -> None:
    pointer = outcome.pointer.model_dump(exclude_unset=True) | place
    active = storage.read(outcome.snapshot.active.path, ActiveRuntime)
    if any(active.content.get(name) != value for name, value in pointer.items()):
        transaction.keep_for_undo([active.path])
        active.write(ActiveRuntime.model_validate(pointer))


def _main_files(build: Distribution | None) -> dict[str, int]:
    """Few enough to look at on every import, and enough to tell this build from any other."""
    if build is None:
        return {}
    files = {}
    for line in build.record or ():
        is_main = line.name == "onnxruntime/__init__.py" or line.name.startswith("onnxruntime/capi/")
        if is_main and line.size is not None:
            files[line.name] = line.size
    return files


def _bytecode_of(incoming: Mapping[str, str]) -> dict[str, str]:
    """What the smoke test has compiled, so that the first program need not."""
    final_folders = {os.path.dirname(staged): os.path.dirname(path) for path, staged in incoming.items()}
    bytecode = {}
    for path in compiled_files(incoming.values()):
        cache, name = os.path.split(path)
        bytecode[os.path.join(final_folders[os.path.dirname(cache)], "__pycache__", name)] = path
    return bytecode


def _undo(snapshot: Snapshot, transaction: Transaction) -> None:
    transaction.undo()  # first, since the pointer may name a new overlay
    with suppress(OSError, SetupError):
        from_before = [overlay.name for overlay in snapshot.contents.overlays]
        whole = [overlay.name for overlay in overlays.read_overlays(snapshot.environment)]
        for overlay in overlays.removable(snapshot.environment, kept=from_before):
            if overlay.name in whole:
                overlays.remove(overlay)


def build_bridge(outcome: Outcome, transaction: Transaction) -> Overlay | None:
    """None if site-packages will have no build whose files a RECORD lists."""
    environment = outcome.snapshot.environment
    home = environment.home.stat()
    incoming: list[Distribution] = []
    for part in outcome.chosen.parts:
        if part.staged.site:
            packages = overlays.read_overlay(environment, part.staged.site).packages
            incoming += [package for package in packages if is_part_of_runtime(package.name)]
    kept_build = None
    if not any(package.name in RUNTIMES for package in incoming):
        kept_build = _whole_build_that_stays(outcome)
        if kept_build is None:
            return None

    folder = transaction.new_folder()
    for package in incoming:
        for link in _link_files(package, folder):
            share_like(link, home)
    if kept_build:
        _link_files(kept_build, folder)
    (folder / IN_USE).touch()
    share_like(folder / IN_USE, home)
    return overlays.read_overlay(environment, folder)


def _whole_build_that_stays(outcome: Outcome) -> Distribution | None:
    contents = outcome.snapshot.contents
    for build in contents.inventory.builds:
        if build not in outcome.remove and build.record and contents.is_intact([build]):
            return build
    return None


def _link_files(package: Distribution, folder: Path) -> list[Path]:
    links = []
    for line in package.record or ():
        link = folder / line.name
        if line.is_in_site and os.path.isfile(line.path) and not link.exists():  # two wheels can ship one file
            make_folder(link.parent)
            link_or_copy(os.path.realpath(line.path), link)
            links.append(link)
    return links
