"""Gives programs the chosen runtime, once its test has ended: swaps site-packages, and moves the pointer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .._plumbing.files import write_atomically
from .._plumbing.system import uninterrupted
from ..documents import storage
from ..documents.stored import ActiveRuntime
from ..environment import hook, overlays, processes
from ..environment.inventory import Distribution, Inventory
from ..environment.journal import Transaction
from ..environment.outgoing import files_to_remove
from ..environment.recovery import compiled_files
from ..errors import SetupError, file_errors
from ..messages import Event, Progress
from ..packages import RUNTIMES
from .stage import Staged
from .survey import Snapshot
from .trial import read_only
from .work import Work


@contextmanager
def activated(
    snapshot: Snapshot, work: Work, staged: Sequence[Staged], transaction: Transaction, progress: Progress
) -> Iterator[list[str]]:
    """Yields warnings. If the block fails, programs get what they had before.

    At every moment a program finds one whole runtime. So an overlay is switched on before site-packages changes, and
    off only after it has.
    """
    if not snapshot.is_writable:
        if work.moves_pointer:
            raise read_only(snapshot, "its overlay")
        yield []
        return
    environment, overlay = snapshot.environment, work.plan.overlay
    before = {path: hook.content_of(path) for path in reversed([*work.hook_files, snapshot.active.path])}
    try:
        with file_errors(environment.root):
            if staged[-1].overlay:
                overlay = overlays.adopt(environment, staged[-1].overlay)
            write_files(work.hook_files)
            if overlay and (work.remove or work.install):  # it covers whatever lies there during the swap
                _point(snapshot, work, overlay.build, overlay=overlay.name, covers=None)
            warnings = swap_site(snapshot, work.remove, staged, transaction, progress)
            if overlay:
                _point(snapshot, work, overlay.build, overlay=overlay.name)
            else:
                _point_at_site(snapshot, work, transaction)
            yield warnings
            transaction.commit()
    except BaseException:
        uninterrupted(lambda: _restore(snapshot, before))
        raise


def swap_site(
    snapshot: Snapshot,
    remove: Sequence[Distribution],
    staged: Sequence[Staged],
    transaction: Transaction,
    progress: Progress,
) -> list[str]:
    incoming = {path: file for each in staged for path, file in each.files.items()}
    if not (remove or incoming):
        return []
    inventory, environment = snapshot.contents.inventory, snapshot.environment
    replaces_runtime = os.path.join(inventory.folder, "__init__.py") in incoming
    leaving = files_to_remove(remove, inventory, environment, incoming, replaces_runtime=replaces_runtime)
    hook_files = set(map(str, hook.wanted_files(environment, helper=True, autoload=True)))
    leaving = [path for path in leaving if path not in hook_files]  # release 0.1.0's package lists some of them
    holders = processes.holding(leaving)
    for package in remove:
        progress(Event("detail", f"Removing {package}"))
    transaction.swap(leaving, incoming | _bytecode_of(incoming), environment.python.scheme.values())
    return [f"Restart {', '.join(holders)}: the old runtime is still loaded there."] if holders else []


def write_files(files: Mapping[Path, bytes | None]) -> None:
    """Each whole or not at all. None removes the file."""
    for path, content in files.items():
        if content is not None:
            write_atomically(path, content, durable=path.suffix == ".json")
        elif os.path.lexists(path):
            for file in [*compiled_files([str(path)]), str(path)]:
                os.unlink(file)
            with suppress(OSError):
                if path.parent.name == hook.PACKAGE:
                    with suppress(FileNotFoundError):
                        (path.parent / "__pycache__").rmdir()
                    path.parent.rmdir()


def _point_at_site(snapshot: Snapshot, work: Work, transaction: Transaction) -> None:
    build, spare = Inventory(snapshot.environment).gpu_build, work.spare
    if build and work.needs_spare and not spare:
        folder = transaction.new_folder()
        overlays.stage_spare(build, folder)
        spare = overlays.adopt(snapshot.environment, folder)
    listed_as = os.path.basename(build.info) if build else work.pointer.listed_as
    _point(snapshot, work, build if spare else None, spare=spare.name if spare else None, listed_as=listed_as)


def _point(snapshot: Snapshot, work: Work, build: Distribution | None, **places: str | None) -> None:
    pointer = work.pointer.model_dump(exclude_unset=True) | {"spare": None, "files": _main_files(build)} | places
    active = storage.read(snapshot.active.path, ActiveRuntime)
    if any(active.content.get(name) != value for name, value in pointer.items()):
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


def _restore(snapshot: Snapshot, files: dict[Path, bytes | None]) -> None:
    with suppress(OSError, SetupError):  # the next run mends what a full disk leaves
        write_files(hook.outdated(files))
        earlier = {overlay.folder for overlay in snapshot.contents.overlays}
        for overlay in overlays.read_overlays(snapshot.environment):
            if overlay.folder not in earlier:
                overlays.remove_unless_in_use(overlay.folder)
