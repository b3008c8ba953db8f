"""The runtimes that lie in `.imprint`, out of other installers' sight: overlays, and the spare of one in place.

Each is a folder that never changes once it has its name. `runtime.json` says which one programs get.
"""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._plumbing.files import link_or_copy, make_folder, move, share_like
from ..packages import RUNTIMES
from ..target.imprint_runtime.decision import IN_USE
from .inventory import Distribution
from .locate import Environment

FOLDER = "overlays"


@dataclass(frozen=True)
class Overlay:
    folder: Path
    packages: tuple[Distribution, ...]

    @property
    def name(self) -> str:
        return f"{FOLDER}/{self.folder.name}"

    @property
    def build(self) -> Distribution | None:
        return next((package for package in self.packages if package.name in RUNTIMES), None)


def read_overlays(environment: Environment) -> list[Overlay]:
    folders = sorted((environment.home / FOLDER).glob("*")) if environment.exists else []
    return [read_overlay(environment, folder) for folder in folders if (folder / IN_USE).is_file()]


def read_overlay(environment: Environment, folder: Path) -> Overlay:
    infos = sorted(folder.glob("*.dist-info"))
    return Overlay(folder, tuple(Distribution(environment, str(folder), info.name, inside=True) for info in infos))


def adopt(environment: Environment, staged: Path) -> Overlay:
    """Gives a finished folder its name. No program gets it until `runtime.json` says so."""
    (staged / IN_USE).touch()
    home = environment.home.stat()
    for parent, folders, files in os.walk(staged):
        for name in folders + files:
            share_like(os.path.join(parent, name), home)
    folder = environment.home / FOLDER / os.urandom(4).hex()
    make_folder(folder.parent)
    move(staged, folder)
    return read_overlay(environment, folder)


def stage_spare(build: Distribution, folder: Path) -> None:
    """Poetry writes into a file, and so into its hard links. So only what the CPU build does not have is linked."""
    for line in build.record or ():
        if line.is_in_site and not line.name.endswith(".pyc"):
            (folder / line.name).parent.mkdir(parents=True, exist_ok=True)
            is_gpu_only = "providers_cuda" in line.name or "providers_tensorrt" in line.name
            (link_or_copy if is_gpu_only else shutil.copy2)(line.path, folder / line.name)


def remove_unless_in_use(folder: Path) -> bool:
    """Says whether it is gone. A program that has imported it keeps it until that program ends."""
    try:
        if sys.platform == "win32":
            (folder / IN_USE).unlink(missing_ok=True)  # refused while a program has it open
        else:
            import fcntl

            with suppress(FileNotFoundError), (folder / IN_USE).open("rb+") as marker:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Both under the lock: a program that was waiting for it then finds no runtime, and looks again.
                with suppress(FileNotFoundError):
                    (folder / "onnxruntime" / "__init__.py").unlink()
                (folder / IN_USE).unlink()
    except OSError:
        return False
    shutil.rmtree(folder, ignore_errors=True)
    return True


def remove_all_but(environment: Environment, kept: str | None) -> list[Path]:
    """Returns those that programs still use."""
    others = [folder for folder in (environment.home / FOLDER).glob("*") if f"{FOLDER}/{folder.name}" != kept]
    return [folder for folder in others if not remove_unless_in_use(folder)]
