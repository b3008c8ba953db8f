"""The packages that lie in `.imprint`, out of other installers' sight: the runtime's, a plugin's, or a spare copy.

An overlay is a folder that never changes once it has its name. `runtime.json` says which one programs get, and each
program that has imported one holds a lock on its marker.

`overlays` may be a link to a folder that holds the user's files too, or another environment's overlays. So a name or
a place proves nothing: what is deleted is what a RECORD of ours lists.
"""

import os
import re
import shutil
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._plumbing import files, reads
from .._plumbing.files import delete_listed, files_under, is_link, listed_files, make_folder
from ..packages import INSTALLER, RUNTIMES
from ..user_python.imprint_runtime import records
from ..user_python.imprint_runtime.decision import IN_USE, plugin_folders
from ..user_python.imprint_runtime.folders import text_of
from .integrity import make_fit
from .inventory import Distribution
from .journal import lock_or_error, withdraw
from .locate import Environment

FOLDER = "overlays"

_MADE_FOR = f"{INSTALLER} made this overlay for "  # the marker's text, before the path and the inode of `.imprint`
_OUR_INSTALLER_FILE = "sha256=p11Illjy3x51gf2end3C9Z0VJF9inVZQq4-RcqoDFI4"  # its hash in a RECORD
_LONGEST_WAIT = 3.0  # seconds; enough for a program to import the runtime and start a session


class Overlay(NamedTuple):
    folder: Path
    packages: tuple[Distribution, ...]

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def build(self) -> Distribution | None:
        return next((package for package in self.packages if package.name in RUNTIMES), None)


def read_overlay(environment: Environment, folder: Path) -> Overlay:
    infos = sorted(folder.glob("*.dist-info"))
    return Overlay(folder, tuple(Distribution(environment, str(folder), info.name, inside=True) for info in infos))


def read_overlays(environment: Environment) -> list[Overlay]:
    return [overlay for overlay in _whole_or_not(environment) if os.path.isfile(overlay.folder / IN_USE)]


def named_in(pointer: dict[str, Any]) -> list[str]:
    """The overlays that the content of `runtime.json` names."""
    return list(map(str, filter(None, [pointer.get("overlay"), pointer.get("spare"), *plugin_folders(pointer)])))


def assemble(packages: Iterable[Distribution], folder: Path, *, is_a_spare: bool = False) -> Path:
    """Makes an empty folder an overlay of packages that are installed or staged, with hard links to their files.

    Poetry writes into a file, and so into its hard links. So a spare has copies of what the CPU build has too.
    """
    (folder / IN_USE).touch()
    model = folder.stat()
    files.share_like(folder / IN_USE, model)
    for package in packages:
        for line in package.record or ():
            path = folder / line.name
            if line.is_in_site and os.path.isfile(line.path) and not path.exists():  # two wheels can ship one file
                make_folder(path.parent)
                if is_a_spare and not re.search("providers_(cuda|tensorrt)", line.name):
                    shutil.copy2(line.path, path)
                else:
                    files.link_or_copy(os.path.realpath(line.path), path)
                if package.in_overlay:  # staged, and as private as our umask has left it
                    files.share_like(path, model)
    return folder


def adopt(environment: Environment, staged: Path) -> Overlay:
    """Gives a finished folder its name. No program gets it until `runtime.json` says so."""
    folder = environment.home / FOLDER / os.urandom(4).hex()
    make_folder(folder.parent)
    (staged / IN_USE).write_text(_signature(environment.home), "utf-8")
    make_fit(staged, folder.parent, environment.home)
    # Onto another file system it goes file by file, and a run that is killed leaves the proof of whose they are.
    files.move_folder(staged, folder, first=[staged / IN_USE, *staged.glob("*.dist-info/RECORD")])
    return read_overlay(environment, folder)


def sign(environment: Environment) -> None:
    """Puts the environment's present identity into its overlays' markers, before the pointer stops naming them."""
    signature = _signature(environment.home)
    for overlay in read_overlays(environment):
        if _signature_of(overlay.folder) != signature and any(map(_has_our_record, overlay.packages)):
            with suppress(OSError):  # into the marker itself, and not a new file: programs hold their locks on it
                (overlay.folder / IN_USE).write_text(signature, "utf-8")


def removable(environment: Environment, kept: Collection[str] = ()) -> list[Overlay]:
    """The overlays, whole or half deleted, that we can show to be ours. `kept` names those to leave out."""
    is_behind_a_link = is_link(environment.home) or is_link(environment.home / FOLDER)
    found = []
    for overlay in _whole_or_not(environment):
        if overlay.name in kept or is_link(overlay.folder):
            continue
        has_proof = _signature_of(overlay.folder) or any(map(_has_our_record, overlay.packages))
        if has_proof or not (is_behind_a_link or files_under(overlay.folder)):  # a kill leaves empty folders
            found.append(overlay)
    return found


def files_of(overlay: Overlay) -> list[str]:
    """The files that we wrote, and their bytecode."""
    names = [IN_USE]
    for package in filter(_has_our_record, overlay.packages):
        names += [line.name for line in package.record or ()]
    paths = listed_files(overlay.folder, names)
    return listed_files(overlay.folder, [*paths, *files.compiled_files(paths)])


def remove(overlay: Overlay) -> str | None:
    """Returns why it stays, if it does. A program that has imported it keeps it until that program ends."""
    try:
        if not withdraw(overlay.folder):
            return f"A running program still uses {overlay.folder}."
        ours = files_of(overlay)
        bytecode = [path for path in ours if path.endswith(".pyc")]
        with suppress(OSError):  # a program that ran as another user has written some
            delete_listed(overlay.folder, bytecode)
        lists = [path for path in ours if path.endswith(f".dist-info{os.sep}RECORD")]
        delete_listed(overlay.folder, sorted(set(ours).difference(bytecode, lists)), lists)
    except OSError as error:
        return f"Cannot delete {error.filename}: {error.strerror}."
    if not files_under(overlay.folder):
        files.prune([parent for parent, _, _ in os.walk(overlay.folder)], keep=[str(overlay.folder.parent)])
    return None


def _whole_or_not(environment: Environment) -> list[Overlay]:
    """This environment's, also those that have lost their marker."""
    if not environment.exists:
        return []
    found = []
    reads.note(environment.home / FOLDER)
    for folder in sorted((environment.home / FOLDER).glob("*")):
        reads.note(folder, folder / IN_USE)
        is_named_as_ours = re.fullmatch("[0-9a-f]{8}", folder.name) and os.access(folder, os.R_OK | os.X_OK)
        if is_named_as_ours and folder.is_dir() and _is_this_environments(folder, environment.home):
            found.append(read_overlay(environment, folder))
    return found


def _is_this_environments(folder: Path, home: Path) -> bool:
    """Other environments can link `overlays` to the same folder. After a move, a marker names the old place."""
    signature = _signature_of(folder)
    if signature == _signature(home) or not os.path.isfile(folder / IN_USE):  # without it, no program can use it
        return True
    maker = Path(signature.removeprefix(_MADE_FOR).rpartition("\n")[0])
    with suppress(OSError):
        if signature == _signature(maker) and folder.parent.samefile(maker / FOLDER):  # by a link or a mount
            return False
    return not is_link(folder.parent) or f"{FOLDER}/{folder.name}" in named_in(records.active(str(home)))


def _signature(home: Path) -> str:
    """A marker's text. The inode tells it from a new environment that has taken the path of one that was moved."""
    inode = home.stat().st_ino if os.path.isdir(home) else None
    return f"{_MADE_FOR}{os.path.realpath(home)}\n{inode}".encode(errors="replace").decode()


def _signature_of(overlay: Path) -> str:
    """Empty for an overlay of release 0.2.0, as its marker is."""
    text = text_of(str(overlay), IN_USE) if os.path.isfile(overlay / IN_USE) else ""
    return text if text.startswith(_MADE_FOR) and "\0" not in text else ""


def _has_our_record(package: Distribution) -> bool:
    """RECORD has the hash of INSTALLER, and so is proof by itself, also once that file is deleted."""
    for line in package.record or ():
        if line.name.endswith(".dist-info/INSTALLER"):
            return line.hash == _OUR_INSTALLER_FILE
    return False


@contextmanager
def held(overlay: str | None) -> Iterator[None]:
    """Keeps other runs from deleting the overlay, as a program that has imported it does."""
    with ExitStack() as stack:
        with suppress(OSError):
            if overlay:
                lock_or_error(stack.enter_context(Path(overlay, IN_USE).open("rb")), shared=True)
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
        while old and isinstance(lock_or_error(old), BlockingIOError) and time.monotonic() < deadline:
            time.sleep(0.02)
