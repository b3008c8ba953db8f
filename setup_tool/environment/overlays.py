"""The packages that lie in `.imprint`, out of other installers' sight: overlays, a plugin's too, and the spare.

Each is a folder that never changes once it has its name. `runtime.json` says which one programs get.

`overlays` may be a link to a folder that holds the user's files too, or another environment's overlays. So a name or
a place proves nothing: what is deleted is what a RECORD of ours lists.
"""

import base64
import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .._plumbing import reads
from .._plumbing.files import (
    compiled_files,
    delete_listed,
    files_under,
    is_link,
    link_or_copy,
    listed_files,
    make_folder,
    move_folder,
    prune,
)
from ..packages import INSTALLER, RUNTIMES
from ..user_python.imprint_runtime import records
from ..user_python.imprint_runtime.decision import IN_USE, plugin_folders
from ..user_python.imprint_runtime.folders import text_of
from .integrity import make_fit
from .inventory import Distribution
from .locate import Environment

FOLDER = "overlays"

_MADE_FOR = f"{INSTALLER} made this overlay for "  # the marker's text, before the path and the inode of `.imprint`
_OUR_INSTALLER_FILE = base64.urlsafe_b64encode(hashlib.sha256(f"{INSTALLER}\n".encode()).digest()).decode().rstrip("=")
_LONGEST_WAIT = 3.0  # seconds; enough for a program to import the runtime and start a session


@dataclass(frozen=True)
class Overlay:
    folder: Path
    packages: tuple[Distribution, ...]

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def build(self) -> Distribution | None:
        return next((package for package in self.packages if package.name in RUNTIMES), None)


def read_overlays(environment: Environment) -> list[Overlay]:
    return [read_overlay(environment, folder) for folder in _folders(environment) if os.path.isfile(folder / IN_USE)]


def read_overlay(environment: Environment, folder: Path) -> Overlay:
    infos = sorted(folder.glob("*.dist-info"))
    return Overlay(folder, tuple(Distribution(environment, str(folder), info.name, inside=True) for info in infos))


def adopt(environment: Environment, staged: Path) -> Overlay:
    """Gives a finished folder its name. No program gets it until `runtime.json` says so."""
    folder = environment.home / FOLDER / os.urandom(4).hex()
    make_folder(folder.parent)
    _sign(staged, environment.home)
    make_fit(staged, folder.parent, environment.home)
    # Onto another file system it goes file by file, and a run that is killed leaves the proof of whose they are.
    move_folder(staged, folder, first=[staged / IN_USE, *staged.glob("*.dist-info/RECORD")])
    return read_overlay(environment, folder)


def sign(environment: Environment) -> None:
    """Puts the environment's present identity into its overlays' markers, before the pointer stops naming them."""
    for overlay in read_overlays(environment):
        if _made_for(overlay.folder) != _identity(environment.home) and _has_our_packages(overlay):
            with suppress(OSError):
                _sign(overlay.folder, environment.home)


def stage_spare(build: Distribution, folder: Path) -> None:
    """Poetry writes into a file, and so into its hard links. So only what the CPU build does not have is linked."""
    for line in build.record or ():
        if line.is_in_site and not line.name.endswith(".pyc"):
            (folder / line.name).parent.mkdir(parents=True, exist_ok=True)
            is_gpu_only = "providers_cuda" in line.name or "providers_tensorrt" in line.name
            (link_or_copy if is_gpu_only else shutil.copy2)(line.path, folder / line.name)


def removable(environment: Environment, kept: Collection[str | None] = ()) -> list[Overlay]:
    """The overlays, whole or half deleted, that we can show to be ours. `kept` names those to leave out."""
    found = []
    for folder in _folders(environment):
        overlay = read_overlay(environment, folder)
        if overlay.name not in kept and not is_link(folder) and _is_ours(overlay, environment):
            found.append(overlay)
    return found


def files_of(overlay: Overlay) -> list[str]:
    """The files that we wrote, and their bytecode."""
    names = [IN_USE]
    for package in filter(_has_our_record, overlay.packages):
        names += [line.name for line in package.record or ()]
    paths = listed_files(overlay.folder, names)
    return listed_files(overlay.folder, [*paths, *compiled_files(paths)])


def remove(overlay: Overlay) -> str | None:
    """Returns why it stays, if it does. A program that has imported it keeps it until that program ends."""
    try:
        if not withdraw(overlay.folder):
            return f"A running program still uses {overlay.folder}."
        files = files_of(overlay)
        bytecode = [path for path in files if path.endswith(".pyc")]
        with suppress(OSError):  # a program that ran as another user has written some
            delete_listed(overlay.folder, bytecode)
        lists = [path for path in files if path.endswith(f".dist-info{os.sep}RECORD")]
        delete_listed(overlay.folder, sorted(set(files).difference(bytecode, lists)), lists)
    except OSError as error:
        return f"Cannot delete {error.filename}: {error.strerror}."
    if not files_under(overlay.folder):
        prune([parent for parent, _, _ in os.walk(overlay.folder)], keep=[str(overlay.folder.parent)])
    return None


def _folders(environment: Environment) -> list[Path]:
    if not environment.exists:
        return []
    folders = []
    reads.note(environment.home / FOLDER)
    for folder in sorted((environment.home / FOLDER).glob("*")):
        reads.note(folder, folder / IN_USE)
        is_named_as_ours = re.fullmatch("[0-9a-f]{8}", folder.name) and os.access(folder, os.R_OK | os.X_OK)
        if is_named_as_ours and folder.is_dir() and _is_this_environments(folder, environment.home):
            folders.append(folder)
    return folders


def _identity(home: Path) -> str:
    """The inode tells it from a new environment that has taken the path of one that was moved."""
    inode = home.stat().st_ino if os.path.isdir(home) else None
    return f"{os.path.realpath(home)}\n{inode}".encode(errors="replace").decode()


def _sign(folder: Path, home: Path) -> None:
    """Writes into the marker itself, and does not replace it: programs hold their locks on it."""
    (folder / IN_USE).write_text(_MADE_FOR + _identity(home), "utf-8")


def _made_for(folder: Path) -> str | None:
    """None for an overlay of release 0.2.0, whose marker is empty."""
    marker = text_of(str(folder), IN_USE) if os.path.isfile(folder / IN_USE) else ""
    return marker.removeprefix(_MADE_FOR) if marker.startswith(_MADE_FOR) and "\0" not in marker else None


def _is_this_environments(folder: Path, home: Path) -> bool:
    """Other environments can link `overlays` to the same folder. After a move, a marker names the old place."""
    maker = _made_for(folder)
    if maker == _identity(home):
        return True
    if not os.path.isfile(folder / IN_USE):  # half deleted, so no environment's programs can use it
        return True
    if maker:
        makers_home = Path(maker.rpartition("\n")[0])
        if maker == _identity(makers_home) and _is_one_folder(makers_home / FOLDER, folder.parent):
            return False
    if not is_link(folder.parent):
        return True
    pointer = records.active(str(home))
    return f"{FOLDER}/{folder.name}" in (pointer.get("overlay"), pointer.get("spare"), *plugin_folders(pointer))


def _is_one_folder(one: Path, other: Path) -> bool:
    """Whether both paths lead to one folder, through a link or a mount."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


def _is_ours(overlay: Overlay, environment: Environment) -> bool:
    if _made_for(overlay.folder) or _has_our_packages(overlay):
        return True
    is_behind_a_link = is_link(environment.home) or is_link(overlay.folder.parent)
    return not is_behind_a_link and not files_under(overlay.folder)  # the empty folders that a kill leaves


def _has_our_packages(overlay: Overlay) -> bool:
    return any(map(_has_our_record, overlay.packages))


def _has_our_record(package: Distribution) -> bool:
    """RECORD has the hash of INSTALLER, and so is proof by itself, also once that file is deleted."""
    for line in package.record or ():
        if line.name.endswith(".dist-info/INSTALLER"):
            return line.hash == f"sha256={_OUR_INSTALLER_FILE}"
    return False


def withdraw(overlay: Path) -> bool:
    """Deletes an overlay's marker, after which no program takes it. False while a program has imported it."""
    marker = overlay / IN_USE
    if sys.platform == "win32":
        try:
            marker.unlink(missing_ok=True)
        except PermissionError:  # a program has it open
            return False
        return True
    with suppress(FileNotFoundError), marker.open("rb+") as file:
        try:
            _lock(file)
        except OSError:  # or the file system has no locks, and then no one can tell
            return False
        marker.unlink()  # under the lock: a program that was waiting for it then finds no marker, and looks again
    return True


@contextmanager
def held(overlay: str | None) -> Iterator[None]:
    """Keeps other runs from deleting the overlay, as a program that has imported it does."""
    with ExitStack() as stack:
        with suppress(OSError):
            if overlay:
                marker = stack.enter_context(Path(overlay, IN_USE).open("rb"))
                if sys.platform != "win32":
                    import fcntl

                    fcntl.flock(marker, fcntl.LOCK_SH)
        yield


@contextmanager
def then_waiting_for_readers(pointer: Path) -> Iterator[None]:
    """The block replaces `runtime.json`. Programs that went by the old one then get a moment to finish.

    They may be halfway through importing from site-packages. One that runs for longer is told to restart.
    """
    with ExitStack() as stack:
        old = None
        if sys.platform != "win32" and os.path.isfile(pointer):  # Windows cannot replace a file that is open
            with suppress(OSError):
                old = stack.enter_context(pointer.open("rb+"))
        yield
        deadline = time.monotonic() + _LONGEST_WAIT
        while old and _is_locked_by_another(old) and time.monotonic() < deadline:
            time.sleep(0.02)


def _is_locked_by_another(file: BinaryIO) -> bool:
    try:
        _lock(file)
    except OSError as error:  # some network file systems have no locks
        return isinstance(error, BlockingIOError)
    return False


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
