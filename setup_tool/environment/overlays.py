"""The runtimes that lie in `.imprint`, out of other installers' sight: overlays, and the spare of one in place.

Each is a folder that never changes once it has its name. `runtime.json` says which one programs get.

`overlays` may be a link to a folder that holds the user's files too, or another environment's overlays. So a name or
a place proves nothing: what is deleted is what a RECORD of ours lists.
"""

import base64
import hashlib
import os
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from .._plumbing.deletion import delete_listed, listed_files, prune
from .._plumbing.files import compiled_files, files_under, link_or_copy, make_folder, move_folder
from ..packages import INSTALLER, RUNTIMES
from ..target.imprint_runtime.decision import IN_USE, is_same_folder
from ..target.imprint_runtime.folders import text_of
from .fit import make_fit
from .in_use import withdraw
from .inventory import Distribution
from .locate import Environment

FOLDER = "overlays"

_MADE_FOR = f"{INSTALLER} made this overlay for "  # the marker's text, before the path of `.imprint`
_OUR_INSTALLER_FILE = base64.urlsafe_b64encode(hashlib.sha256(f"{INSTALLER}\n".encode()).digest()).decode().rstrip("=")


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
    (staged / IN_USE).write_text(_MADE_FOR + os.path.realpath(environment.home), "utf-8", "replace")
    make_fit(staged, folder.parent, environment.home)
    # Onto another file system it goes file by file, and a run that is killed leaves the proof of whose they are.
    move_folder(staged, folder, first=[staged / IN_USE, *staged.glob("*.dist-info/RECORD")])
    return read_overlay(environment, folder)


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
        if overlay.name not in kept and not folder.is_symlink() and _is_ours(overlay, environment):
            found.append(overlay)
    return found


def files_of(overlay: Overlay) -> list[str]:
    """Those that we wrote, and their bytecode. Each RECORD comes after all the others."""
    names, records = [IN_USE], []
    for package in filter(_has_our_record, overlay.packages):
        names += [line.name for line in package.record or () if not line.name.endswith(".dist-info/RECORD")]
        records.append(os.path.join(package.info, "RECORD"))
    paths = listed_files(overlay.folder, names)
    return listed_files(overlay.folder, [*compiled_files(paths), *paths, *records])


def remove_unless_in_use(overlay: Overlay) -> bool:
    """Says whether our files are gone. A program that has imported it keeps it until that program ends."""
    if not withdraw(overlay.folder):
        return False
    try:
        delete_listed(overlay.folder, files_of(overlay))
    except OSError:  # the next run tries again
        return False
    if not files_under(overlay.folder):
        prune([parent for parent, _, _ in os.walk(overlay.folder)], keep=[str(overlay.folder.parent)])
    return True


def _folders(environment: Environment) -> list[Path]:
    if not environment.exists:
        return []
    folders = []
    for folder in sorted((environment.home / FOLDER).glob("*")):
        is_named_as_ours = re.fullmatch("[0-9a-f]{8}", folder.name) and os.access(folder, os.R_OK | os.X_OK)
        if is_named_as_ours and folder.is_dir() and not _is_another_environments(folder, environment.home):
            folders.append(folder)
    return folders


def _made_for(folder: Path) -> str | None:
    """None for an overlay of release 0.2.0, whose marker is empty."""
    marker = text_of(str(folder), IN_USE) if os.path.isfile(folder / IN_USE) else ""
    return marker.removeprefix(_MADE_FOR) if marker.startswith(_MADE_FOR) and "\0" not in marker else None


def _is_another_environments(folder: Path, home: Path) -> bool:
    """One that was moved or copied with its environment still names the old place, but no longer lies there."""
    maker = _made_for(folder)
    if maker is None or is_same_folder(maker, str(home)):
        return False
    return is_same_folder(os.path.join(maker, FOLDER), str(folder.parent))


def _is_ours(overlay: Overlay, environment: Environment) -> bool:
    if _made_for(overlay.folder) or any(map(_has_our_record, overlay.packages)):
        return True
    is_behind_a_link = environment.home.is_symlink() or overlay.folder.parent.is_symlink()
    return not is_behind_a_link and not files_under(overlay.folder)  # the empty folders that a kill leaves


def _has_our_record(package: Distribution) -> bool:
    """RECORD has the hash of INSTALLER, and so is proof by itself, also once that file is deleted."""
    for line in package.record or ():
        if line.name.endswith(".dist-info/INSTALLER"):
            return line.hash == f"sha256={_OUR_INSTALLER_FILE}"
    return False
