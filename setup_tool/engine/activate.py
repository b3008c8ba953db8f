"""Gives programs the chosen runtime, once its test has ended: swaps site-packages, and moves the pointer.

At every moment a program finds one whole runtime. So the steps have an order, which undoing follows backwards:

1. The hook is written, since only through it do programs follow the pointer.
2. The pointer names an overlay or a bridge, which covers site-packages and has all that is changing there.
3. Site-packages changes.
4. The caller writes the records, with the verdict that programs will go by.
5. The pointer takes its final form, and files of the hook that are no longer wanted are removed.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .._plumbing.files import compiled_files, link_or_copy, write_atomically
from .._plumbing.system import uninterrupted
from ..documents import storage
from ..documents.stored import ActiveRuntime, SwapUnderWay
from ..environment import hook, overlays, processes
from ..environment.in_use import then_waiting_for_readers
from ..environment.inventory import Distribution, Inventory
from ..environment.journal import Transaction
from ..environment.outgoing import files_to_remove, stale_binaries
from ..environment.overlays import Overlay
from ..errors import SetupError, file_errors
from ..messages import Event, Progress
from ..packages import RUNTIMES, is_part_of_runtime
from .bridge import build_bridge
from .stage import Staged
from .survey import Snapshot
from .trial import read_only
from .work import Work


@contextmanager
def activated(
    snapshot: Snapshot, work: Work, staged: Sequence[Staged], transaction: Transaction, progress: Progress
) -> Iterator[list[str]]:
    """Yields warnings; the block is step 4. If the block fails, programs get what they had before."""
    if not snapshot.is_writable:
        if work.moves_pointer:
            raise read_only(snapshot, "its overlay")
        yield []
        return
    environment, overlay = snapshot.environment, work.plan.overlay
    try:
        with file_errors(environment.root):
            overlays.sign(environment)
            if staged[-1].overlay:
                overlay = overlays.adopt(environment, staged[-1].overlay)
            write_files({path: data for path, data in work.hook_files.items() if data is not None}, transaction)
            warnings = swap_site(snapshot, work, staged, overlay, transaction, progress)
            place = _in_overlay(overlay) if overlay else _in_site(snapshot, work, transaction)
            yield warnings
            _point(snapshot, work, place, transaction)
            write_files({path: None for path, data in work.hook_files.items() if data is None}, transaction)
            transaction.commit()
    except BaseException:
        uninterrupted(lambda: _undo(snapshot, transaction))
        raise


def swap_site(
    snapshot: Snapshot,
    work: Work,
    staged: Sequence[Staged],
    overlay: Overlay | None,
    transaction: Transaction,
    progress: Progress,
) -> list[str]:
    """Steps 2 and 3. `overlay` is the one that programs are to get, if any. Returns warnings."""
    incoming = {path: file for each in staged for path, file in each.files.items()}
    if not (work.remove or incoming):
        return []
    inventory, environment = snapshot.contents.inventory, snapshot.environment
    replaces_runtime = os.path.join(inventory.folder, "__init__.py") in incoming
    leaving = files_to_remove(work.remove, inventory, environment, incoming, replaces_runtime=replaces_runtime)
    hook_files = set(map(str, hook.wanted_files(environment, helper=True, autoload=True)))
    leaving = [path for path in leaving if path not in hook_files]  # release 0.1.0's package lists some of them
    warnings = []
    for path in stale_binaries(inventory, {*leaving, *incoming}) if replaces_runtime else ():
        aside = f"{path}.{os.urandom(2).hex()}.old"
        incoming[aside] = str(transaction.new_folder() / "link")
        link_or_copy(path, incoming[aside])
        leaving.append(path)
        warnings.append(f"{path} belongs to no package and was in the way. It is kept as {os.path.basename(aside)}.")

    if overlay is None and _needs_bridge(snapshot, work):
        overlay = build_bridge(snapshot, work, staged, transaction)
    if overlay:
        infos = {os.path.dirname(path) for path in [*leaving, *incoming] if os.path.basename(path) == "RECORD"}
        changing = sorted(os.path.relpath(info, environment.home.parent) for info in infos)
        swap = SwapUnderWay(changing=changing, verdict=work.verdict).model_dump()
        meanwhile = _in_overlay(overlay) | {"listed_as": None, "covers": None, "swap": swap}
        with then_waiting_for_readers(snapshot.active.path):
            _point(snapshot, work, meanwhile, transaction)

    holders = processes.holding(leaving)
    for package in work.remove:
        progress(Event("detail", f"Removing {package}"))
    transaction.swap(leaving, incoming | _bytecode_of(incoming), environment.python.scheme.values())
    if holders:
        warnings.append(f"Restart {', '.join(holders)}: the old runtime is still loaded there.")
    return warnings


def write_files(files: Mapping[Path, bytes | None], transaction: Transaction) -> None:
    """In order, and each whole or not at all. None removes the file."""
    transaction.keep_for_undo(files)
    for path, content in files.items():
        if content is not None:
            write_atomically(path, content, durable=False)
        elif os.path.lexists(path):
            for file in [*compiled_files([str(path)]), str(path)]:
                os.unlink(file)
            with suppress(OSError):
                if path.parent.name == hook.PACKAGE:
                    with suppress(FileNotFoundError):
                        (path.parent / "__pycache__").rmdir()
                    path.parent.rmdir()


def _needs_bridge(snapshot: Snapshot, work: Work) -> bool:
    """Not where programs have no runtime to lose, or no hook to lead them to it."""
    names = [pin.name for pin in work.install] + [package.name for package in work.remove]
    has_runtime = snapshot.decision.root is not None
    return has_runtime and hook.starts(snapshot.environment) and any(map(is_part_of_runtime, names))


def _in_overlay(overlay: Overlay) -> dict[str, object]:
    """The pointer's fields for a runtime in this overlay."""
    return {"overlay": overlay.name, "spare": None, "files": _main_files(overlay.build)}


def _in_site(snapshot: Snapshot, work: Work, transaction: Transaction) -> dict[str, object]:
    """The pointer's fields for the runtime in site-packages. Makes its spare, if it needs one."""
    build, spare = Inventory(snapshot.environment).gpu_build, work.spare
    if build and work.needs_spare and not spare:
        folder = transaction.new_folder()
        overlays.stage_spare(build, folder)
        spare = overlays.adopt(snapshot.environment, folder)
    listed_as = os.path.basename(build.info) if build else work.pointer.listed_as
    if spare is None:
        return {"listed_as": listed_as, "spare": None, "files": {}}
    return {"listed_as": listed_as, "spare": spare.name, "files": _main_files(build)}


def _point(snapshot: Snapshot, work: Work, place: dict[str, object], transaction: Transaction) -> None:
    pointer = work.pointer.model_dump(exclude_unset=True) | place
    active = storage.read(snapshot.active.path, ActiveRuntime)
    if any(active.content.get(name) != value for name, value in pointer.items()):
        transaction.keep_for_undo([active.path])
        active.write(ActiveRuntime.model_validate(pointer))


def _main_files(build: Distribution | None) -> dict[str, int]:
    """Few enough to look at on every import, and enough to tell this build from any other."""
    files = {}
    for line in (build.record or ()) if build else ():
        is_main = line.name == f"{RUNTIMES[0]}/__init__.py" or line.name.startswith(f"{RUNTIMES[0]}/capi/")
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
        new = {overlay.folder for overlay in overlays.read_overlays(snapshot.environment)}
        new -= {overlay.folder for overlay in snapshot.contents.overlays}
        for overlay in overlays.removable(snapshot.environment):
            if overlay.folder in new:
                overlays.remove(overlay)
